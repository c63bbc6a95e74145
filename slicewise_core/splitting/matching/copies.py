"""Finding images that were re-encoded, resized, flipped or brightened."""

from typing import NamedTuple

import numpy as np
import torch

from slicewise_core.splitting.fingerprints import agree, textures
from slicewise_core.splitting.matching.nearest import nearest

CROWD = 32  # more look-alikes than this are a template, not copies
_CANDIDATE_DISTANCE = 0.15
_COPY_CORRELATION = 0.99
_TWIN_CORRELATION = 0.975
_PAIRS_PER_BLOCK = {"cpu": 128, "cuda": 8192}


class Twins(NamedTuple):
    """(T, 2) pairs of rows that are too alike to come from two patients, closest first.

    A pair that is not a copy is a heavily degraded one, or the very next slice.
    """

    pairs: np.ndarray
    is_copy: np.ndarray


def find_twins(prints: np.ndarray, scans: np.ndarray, device: torch.device) -> Twins:
    """Match fingerprints against each other.

    Args:
        prints: (N, 1024) uint8, none of them blank.
        scans: Each row's volume, or "". Two slices of one volume are never copies.
        device: Where to compute.
    """
    none = Twins(np.empty((0, 2), dtype=np.int64), np.empty(0, dtype=bool))
    if not len(prints):
        return none
    with torch.autocast(device.type, enabled=False):
        images = torch.tensor(prints, device=device)
        pairs = _candidates(images)
        first, second = scans[pairs.T]
        pairs = pairs[(first != second) | (first == "")]
        if not len(pairs):
            return none
        levels = (_TWIN_CORRELATION, _COPY_CORRELATION)
        blocks = torch.tensor(pairs, device=device).split(_PAIRS_PER_BLOCK.get(device.type, 1024))
        verdicts = [agree(images[block[:, 0]], images[block[:, 1]], levels) for block in blocks]
    is_twin, is_copy = torch.cat(verdicts, dim=1).cpu().numpy()
    return Twins(pairs[is_twin], is_copy[is_twin])


def _candidates(prints: torch.Tensor) -> np.ndarray:
    """Return the (C, 2) pairs that are worth a close look, closest first."""
    distances, rows = (result.cpu().numpy() for result in nearest([textures(prints)], CROWD))
    is_candidate = distances < _CANDIDATE_DISTANCE
    if len(prints) >= CROWD:
        is_candidate &= distances < distances[:, -1:] / 2
    pairs = np.stack([is_candidate.nonzero()[0], rows[is_candidate]], axis=1)
    pairs = pairs[np.argsort(distances[is_candidate], kind="stable")]
    pairs = np.sort(pairs[pairs[:, 0] != pairs[:, 1]], axis=1)
    return pairs[np.sort(np.unique(pairs, axis=0, return_index=True)[1])]
