"""Linking volumes that show one head in one position, such as the sequences of a study.

Contrast differs between sequences, but the edges run the same way in the same places.
"""

import numpy as np
import pandas as pd
import torch
from kornia.filters import gaussian_blur2d, spatial_gradient
from torch import Tensor
from torch.nn import functional

from slicewise_core.splitting.fingerprints import SIDE, interior, silhouettes
from slicewise_core.splitting.matching.nearest import nearest_outside

_CANDIDATES = 64
_STRANGER_RANK = 10
# Registered heads resemble each other, so a match must beat the strangers' by this factor.
_MARGIN, _LEAST, _ENOUGH = 1.8, 0.32, 0.6
_ROWS_PER_BLOCK = 256


def find_same_heads(
    pictures: np.ndarray, prints: np.ndarray, scans: np.ndarray, device: torch.device
) -> np.ndarray:
    """Return (links, 2) rows: one from a volume, one from another that matches half its slices.

    Args:
        pictures: (N, H, H) uint8, some slices of each volume.
        prints: Their fingerprints.
        scans: Each picture's volume.
        device: Where to compute.
    """
    owners = pd.factorize(scans)[0]
    if owners.max(initial=0) == 0:
        return np.empty((0, 2), dtype=np.int64)
    with torch.autocast(device.type, enabled=False):
        blocks = torch.tensor(pictures, device=device).split(_ROWS_PER_BLOCK)
        edges = torch.cat([_fine_edges(block) for block in blocks])
        edges *= interior(silhouettes(prints, device))[:, None]  # Strangers can share a brain mask.
        edges = functional.normalize(edges.flatten(1), dim=1)
        found = nearest_outside(edges, torch.tensor(owners, device=device), _CANDIDATES)
    likeness, others = (result.cpu().numpy() for result in found)
    rows = np.arange(len(pictures)).repeat(others.shape[1])
    pairs = pd.DataFrame({"row": rows, "other": others.ravel(), "likeness": likeness.ravel()})
    pairs = pairs.assign(scan=owners[rows], other_scan=owners[others.ravel()])
    pairs = pairs[np.isfinite(pairs["likeness"])].drop_duplicates(["row", "other_scan"])
    pairs = pairs.groupby("row").head(min(_STRANGER_RANK, owners.max() // 2 + 2))
    stranger = pairs.groupby("row")["likeness"].transform("min")
    pairs = pairs[pairs["likeness"] >= (_MARGIN * stranger).clip(_LEAST, _ENOUGH)]

    votes = pairs.groupby(["scan", "other_scan"])["row"].transform("size")
    pairs = pairs.assign(share=votes / np.bincount(owners)[pairs["scan"]])
    links = pairs[pairs["share"] >= 0.5].drop_duplicates(["scan", "other_scan"])
    return links.sort_values("share", ascending=False, kind="stable")[["row", "other"]].to_numpy()


def edge_directions(images: Tensor, faint: float) -> Tensor:
    """Turn float (B, 1, H, W) images into (B, 2, H, W) directions of their edges.

    The angle is doubled, so it does not matter which side of an edge is the brighter. Edges
    whose squared slope is under `faint` fade out.
    """
    across, down = spatial_gradient(images).unbind(dim=2)
    doubled = torch.cat([across.square() - down.square(), 2 * across * down], dim=1)
    return doubled / (across.square() + down.square() + faint)


def _fine_edges(pictures: Tensor) -> Tensor:
    """The edges' directions, less their smooth part, which all heads share."""
    images = pictures[:, None].float()
    directions = edge_directions(images / (images.std(dim=(2, 3), keepdim=True) + 1e-3), 1e-3)
    fine = directions - gaussian_blur2d(directions, 9, (1.5, 1.5))
    return functional.adaptive_avg_pool2d(fine, SIDE)
