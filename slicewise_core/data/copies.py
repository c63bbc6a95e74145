"""Finding images that were re-encoded, resized, flipped or brightened."""

from typing import NamedTuple

import numpy as np
import torch

from slicewise_core.data.fingerprints import is_blank, mismatch, textures
from slicewise_core.data.nearest import nearest

COPY_MISMATCH = 0.01  # up to here, one image
_TWIN_MISMATCH = 0.025  # up to here, a rough copy or the very next slice: one patient either way
_CANDIDATE_DISTANCE = 0.15
_CROWD = 32
_PAIRS_PER_BLOCK = 8192


class Twins(NamedTuple):
    """Pairs of rows that are too alike to come from two patients."""

    first: np.ndarray
    second: np.ndarray
    mismatch: np.ndarray


def find_copies(query: np.ndarray, reference: np.ndarray, device: torch.device) -> np.ndarray:
    """Return per query fingerprint the row of a copy or near-copy in `reference`, else -1.

    A blank slice is a copy of nothing.
    """
    found = np.full(len(query), -1)
    asked, usable = np.flatnonzero(~is_blank(query)), np.flatnonzero(~is_blank(reference))
    identical = {reference[row].tobytes(): row for row in usable}
    usable = np.fromiter(identical.values(), dtype=np.int64)

    twins = find_twins(query[asked], reference[usable], device)
    closest_first = np.argsort(twins.mismatch, kind="stable")
    closest_first = closest_first[twins.mismatch[closest_first] <= COPY_MISMATCH]
    best = closest_first[np.unique(twins.first[closest_first], return_index=True)[1]]
    found[asked[twins.first[best]]] = usable[twins.second[best]]
    found[asked] = [identical.get(query[row].tobytes(), found[row]) for row in asked]
    return found


def find_twins(query: np.ndarray, reference: np.ndarray | None, device: torch.device) -> Twins:
    """Match fingerprints against `reference`, or against each other if that is `None`."""
    others = query if reference is None else reference
    if not len(query) or not len(others):
        return Twins(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))

    with torch.autocast(device.type, enabled=False):
        left, right = (torch.tensor(prints, device=device) for prints in (query, others))
        left_textures = textures(left)
        right_textures = left_textures if reference is None else textures(right)
        distances, rows = nearest(left_textures, right_textures, _CROWD)

        is_candidate = distances < _CANDIDATE_DISTANCE
        if len(others) >= _CROWD:
            # Where a whole crowd looks alike, as drawings do, likeness is no sign of copying.
            is_candidate &= distances <= distances[:, -1:] / 2
        first, place = is_candidate.nonzero(as_tuple=True)
        pairs = torch.stack([first, rows[first, place]], dim=1)
        if reference is None:
            pairs = pairs[pairs[:, 0] != pairs[:, 1]].sort(dim=1).values
        if not len(pairs):
            return find_twins(query[:0], None, device)
        pairs = pairs.unique(dim=0)
        blocks = pairs.split(_PAIRS_PER_BLOCK)
        scores = torch.cat([mismatch(left[block[:, 0]], right[block[:, 1]]) for block in blocks])

    is_twin = scores <= _TWIN_MISMATCH
    first_rows, second_rows = pairs[is_twin].T.cpu().numpy()
    return Twins(first_rows, second_rows, scores[is_twin].cpu().numpy())
