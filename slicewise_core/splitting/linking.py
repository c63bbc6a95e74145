"""Joining slices into copies of one picture, and into patients."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from slicewise_core.splitting.disjoint_sets import DisjointSets
from slicewise_core.splitting.evidence import Evidence
from slicewise_core.splitting.fingerprints import is_blank
from slicewise_core.splitting.matching.alignment import likeness_under_flips
from slicewise_core.splitting.matching.augmented import find_augmented
from slicewise_core.splitting.matching.copies import CROWD, find_twins
from slicewise_core.splitting.matching.neighbours import find_neighbours
from slicewise_core.splitting.matching.volumes import find_same_heads

_MOST_VOLUMES = 64  # that likeness may join into one patient
_PICTURES_PER_KNOWN_VOLUME = 3
_COPY_LIKENESS, _TWIN_LIKENESS = 0.75, 0.9


class Links(NamedTuple):
    """Per row, the first row of its copies and of its group; and the links cut for size."""

    copies: np.ndarray
    groups: np.ndarray
    refused: int


def link(evidence: Evidence, device: torch.device) -> Links:
    """Find copies and patients. Only a copy or a hint joins two known subjects."""
    prints, subjects, scans = evidence.prints, evidence.subjects, evidence.scans
    blank, known, loose = is_blank(prints), subjects != "", scans == ""
    named = np.flatnonzero(known)
    # All scans have the same blank slices, so those are copies only within a subject, and an
    # empty one is nobody's.
    is_empty = np.ptp(prints, axis=1) == 0
    owners = np.where(known, subjects, scans)
    scope = np.where(is_empty, np.arange(len(prints)), -1), np.where(blank, owners, "")
    identical = first_equal(evidence.hashes, *scope)
    distinct = np.unique(identical[~blank])

    rows = _rows_to_align(evidence, identical)
    aligned = find_augmented(evidence.stacked_pictures(rows), scans[rows])
    sets = DisjointSets(identical)
    sets.join(rows[aligned.pairs[aligned.is_copy]])
    sets = DisjointSets(sets.roots())  # From here on, a picture's moved copies count as one.
    limit = _size_limit(len(np.unique(sets.roots()[~blank])))

    twins = find_twins(prints[distinct], scans[distinct], device)
    pairs = distinct[twins.pairs]
    likeness = np.array([_closer_look(*evidence.pictures[pair]) for pair in pairs])
    sets.join(pairs[twins.is_copy & (likeness >= _COPY_LIKENESS)], limit=max(limit, CROWD))
    copies = sets.roots()
    sets.join(pairs[~twins.is_copy & (likeness >= _TWIN_LIKENESS)], limit=max(limit, CROWD))
    for column in (subjects, scans, evidence.hints):
        tied = np.flatnonzero(column != "")
        sets.join(np.stack([tied, tied[first_equal(column[tied])]], axis=1))

    likely = rows[aligned.pairs[~aligned.is_copy]]
    if (loose & ~known & ~blank).any():
        images = np.unique(copies[~blank])  # one of each, so that copies take no neighbour's place
        likely = np.concatenate([images[find_neighbours(prints[images], device)], likely])
    sets.join(likely[loose[likely].any(axis=1)], limit=limit, apart=named)

    heads = DisjointSets(sets.roots())  # From here on, a volume counts as one.
    if (~loose & ~known).any():
        sampled = np.flatnonzero(~loose & evidence.has_picture())
        found = find_same_heads(
            evidence.stacked_pictures(sampled), prints[sampled], scans[sampled], device
        )
        moved = rows[aligned.pairs[~loose[rows][aligned.pairs].any(axis=1)]]
        heads.join(np.concatenate([sampled[found], moved]), limit=_MOST_VOLUMES, apart=named)
    return Links(copies, heads.roots(), sets.refused_for_size + heads.refused_for_size)


def first_equal(*columns: np.ndarray) -> np.ndarray:
    """Return for each row the first row that has the same value in all the columns."""
    rows = pd.Series(np.arange(len(columns[0])))
    return rows.groupby(list(columns)).transform("min").to_numpy(dtype=np.int64)


def _closer_look(first: np.ndarray | None, second: np.ndarray | None) -> float:
    """The likeness of two slices whose fingerprints match, which an outline alone can cause."""
    return 1.0 if first is None or second is None else likeness_under_flips(first, second)


def _rows_to_align(evidence: Evidence, identical: np.ndarray) -> np.ndarray:
    """One row of each picture. A volume with an ID needs only enough to be found as a copy."""
    rows = np.flatnonzero(evidence.has_picture())
    rows = rows[np.sort(np.unique(identical[rows], return_index=True)[1])]
    scans = evidence.scans[rows]
    brightness = pd.Series(evidence.prints[rows].mean(axis=1))
    place = brightness.groupby(scans).rank(method="first", ascending=False).to_numpy()
    is_known_volume = (scans != "") & (evidence.subjects[rows] != "")
    return rows[~is_known_volume | (place <= _PICTURES_PER_KNOWN_VOLUME)]


def _size_limit(images: int) -> int:
    """The most distinct images that a chain may gather: ample for one scan, never a whole set."""
    if images <= 64:
        return max(min(images // 2, 16), 1)
    return min(images // 4, max(images // 20, 256))
