"""Linking slices that lie next to each other in one patient's scan."""

import numpy as np
import torch

from slicewise_core.data.fingerprints import textures
from slicewise_core.data.nearest import nearest

_STRANGER_RANK = 16


def find_neighbours(prints: np.ndarray, device: torch.device) -> np.ndarray:
    """Return (links, 2) rows of neighbouring slices, surest first. `prints` hold no copies."""
    if len(prints) < 4:
        return np.empty((0, 2), dtype=np.int64)
    with torch.autocast(device.type, enabled=False):
        detail = textures(torch.tensor(prints, device=device))
        found = nearest(detail, detail, min(_STRANGER_RANK, len(prints) // 2) + 1)
    distances, rows = (result[:, 1:].cpu().numpy() for result in found)
    first, second = np.repeat(np.arange(len(prints)), 2), rows[:, :2].ravel()
    ratio = distances[:, :2].ravel() / (
        np.minimum(distances[first, -1], distances[second, -1]) + 1e-6
    )
    linked = (rows[second, :2] == first[:, None]).any(axis=1) & (first < second) & (ratio < 0.8)
    return np.stack([first, second], axis=1)[linked][np.argsort(ratio[linked], kind="stable")]
