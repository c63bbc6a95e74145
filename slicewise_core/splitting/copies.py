"""Finding images that were re-encoded, resized, flipped or brightened."""

from typing import NamedTuple

import numpy as np
import torch

from slicewise_core.splitting.fingerprints import agree, is_blank, textures
from slicewise_core.splitting.nearest import nearest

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


def find_copies(query: np.ndarray, reference: np.ndarray, device: torch.device) -> np.ndarray:
    """Return per query fingerprint the row of a copy or near-copy in `reference`, else -1.

    A blank slice is a copy of nothing.
    """
    row_of_print = {reference[row].tobytes(): row for row in np.flatnonzero(~is_blank(reference))}
    found = np.array([row_of_print.get(print_.tobytes(), -1) for print_ in query], dtype=np.int64)
    asked = np.flatnonzero((found < 0) & ~is_blank(query))
    distinct = np.fromiter(row_of_print.values(), dtype=np.int64)

    twins = find_twins(query[asked], reference[distinct], device)
    first, second = twins.pairs[twins.is_copy].T
    matched, closest = np.unique(first, return_index=True)
    found[asked[matched]] = distinct[second[closest]]
    return found


def find_twins(query: np.ndarray, reference: np.ndarray | None, device: torch.device) -> Twins:
    """Match fingerprints against `reference`, or against each other if that is `None`."""
    none = Twins(np.empty((0, 2), dtype=np.int64), np.empty(0, dtype=bool))
    if not len(query) or (reference is not None and not len(reference)):
        return none
    with torch.autocast(device.type, enabled=False):
        left = torch.tensor(query, device=device)
        right = left if reference is None else torch.tensor(reference, device=device)
        pairs = _candidates(left, right)
        if not len(pairs):
            return none
        levels = (_TWIN_CORRELATION, _COPY_CORRELATION)
        blocks = torch.tensor(pairs, device=device).split(_PAIRS_PER_BLOCK.get(device.type, 1024))
        verdicts = [agree(left[block[:, 0]], right[block[:, 1]], levels) for block in blocks]
    is_twin, is_copy = torch.cat(verdicts, dim=1).cpu().numpy()
    return Twins(pairs[is_twin], is_copy[is_twin])


def _candidates(left: torch.Tensor, right: torch.Tensor) -> np.ndarray:
    """Return the (C, 2) pairs that are worth a close look, closest first."""
    left_textures = textures(left)
    right_textures = left_textures if right is left else textures(right)
    found = nearest([left_textures], [right_textures], CROWD)
    distances, rows = (result.cpu().numpy() for result in found)
    is_candidate = distances < _CANDIDATE_DISTANCE
    if len(right) >= CROWD:
        is_candidate &= distances < distances[:, -1:] / 2
    pairs = np.stack([is_candidate.nonzero()[0], rows[is_candidate]], axis=1)
    pairs = pairs[np.argsort(distances[is_candidate], kind="stable")]
    if right is left:
        pairs = np.sort(pairs[pairs[:, 0] != pairs[:, 1]], axis=1)
        pairs = pairs[np.sort(np.unique(pairs, axis=0, return_index=True)[1])]
    return pairs
