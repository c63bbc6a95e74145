"""Patient groups: from known subjects, from copies, and from neighbouring slices."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from slicewise_core.data.slices import SliceSet
from slicewise_core.splitting.copies import CROWD, find_copies, find_twins
from slicewise_core.splitting.disjoint_sets import DisjointSets
from slicewise_core.splitting.fingerprints import fingerprints, is_blank
from slicewise_core.splitting.neighbours import find_neighbours

__all__ = ["Grouping", "assign_groups", "find_copies", "fingerprints"]


@dataclass(frozen=True)
class Grouping:
    """Which slices must stay on one side of a split.

    Attributes:
        groups: (N,) names. A group that holds a known subject bears that subject's name.
        copies: (N,) integers, equal for the copies and near-copies of one image.
        fingerprints: (N, 1024) uint8 thumbnails.
        summary: Counts, JSON-able.
        blocks: (N,) names of what splits keep whole: one or more groups.
    """

    groups: np.ndarray
    copies: np.ndarray
    fingerprints: np.ndarray
    summary: dict[str, Any]
    blocks: np.ndarray


def assign_groups(slices: SliceSet, device: torch.device) -> Grouping:
    """Group the slices by patient. Labels, file names and the order of rows play no part."""
    subjects = slices.table["subject"].to_numpy(dtype=object)
    hashes = slices.table["pixel_hash"].to_numpy(dtype=object)
    ties = slices.table.reindex(columns=["scan", "hint"], fill_value="").to_numpy(dtype=object)
    prints = fingerprints(slices, device)
    blank, known = is_blank(prints), subjects != ""

    # From here on the rows are sorted by content, which is what breaks every tie.
    order = np.lexsort((subjects.astype(str), hashes.astype(str)))
    restore = np.argsort(order)
    copies, groups, refused = _link(
        prints[order], hashes[order], subjects[order], ties[order], device
    )
    names = _name_groups(groups, hashes[order], subjects[order])[restore]
    copies = copies[restore]

    sizes = pd.Series(names).value_counts()
    subjects_per_group = pd.Series(subjects[known]).groupby(names[known]).nunique()
    inferred = sizes.drop(subjects_per_group.index)
    summary = {
        "slices": len(slices),
        "groups": len(sizes),
        "largest_group": int(sizes.max()),
        "known_subjects": int(subjects_per_group.sum()),
        "merged_subjects": int(subjects_per_group[subjects_per_group > 1].sum()),
        "slices_without_subject": int((~known).sum()),
        "inferred_groups": len(inferred),
        "distinct_images": len(np.unique(copies)),
        "blank_slices": int(blank.sum()),
        "links_refused_for_size": refused,
    }
    return Grouping(names, copies, prints, summary, names)


def _link(
    prints: np.ndarray,
    hashes: np.ndarray,
    subjects: np.ndarray,
    ties: np.ndarray,
    device: torch.device,
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return each row's copy cluster, its group, and how many links were refused for size."""
    blank, known = is_blank(prints), subjects != ""
    # All scans have the same blank slices, so those are copies only within a subject, and an
    # empty one is nobody's.
    is_empty = np.ptp(prints, axis=1) == 0
    scope = np.where(is_empty, np.arange(len(prints)), -1), np.where(blank, subjects, "")
    identical = _first_equal(hashes, *scope)
    distinct = np.unique(identical[~blank])
    twins = find_twins(prints[distinct], None, device)
    pairs = distinct[twins.pairs]

    limit = _size_limit(len(distinct))
    sets = DisjointSets(identical)
    sets.join(pairs[twins.is_copy], limit=max(limit, CROWD))
    copies = sets.roots()
    sets.join(pairs[~twins.is_copy], limit=max(limit, CROWD))
    named = np.flatnonzero(known)
    for column in (subjects, *ties.T):
        rows = np.flatnonzero(column != "")
        sets.join(np.stack([rows, rows[_first_equal(column[rows])]], axis=1))
    if (~known & ~blank).any():
        images = np.unique(copies[~blank])  # one of each, so that copies take no neighbour's place
        sets.join(images[find_neighbours(prints[images], device)], limit=limit, apart=named)
    return copies, sets.roots(), sets.refused_for_size


def _size_limit(images: int) -> int:
    """The most distinct images that a chain may gather: ample for one scan, never a whole set."""
    if images <= 64:
        return max(min(images // 2, 16), 1)
    return min(images // 4, max(images // 20, 256))


def _first_equal(*columns: np.ndarray) -> np.ndarray:
    """Return for each row the first row that has the same value in all the columns."""
    rows = pd.Series(np.arange(len(columns[0])))
    return rows.groupby(list(columns)).transform("min").to_numpy(dtype=np.int64)


def _name_groups(roots: np.ndarray, hashes: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """Name a group for its first subject, or else for its first image, so that names are stable."""
    known = subjects != ""
    firsts = np.setdiff1d(roots, roots[known])
    stems = pd.Series([f"inferred-{digest[:12]}" for digest in hashes[firsts]], dtype=object)
    repeats = stems.groupby(stems).cumcount()
    names = {
        root: f"{stem}-{repeat}" if repeat else stem
        for root, stem, repeat in zip(firsts, stems, repeats, strict=True)
    }
    for subject, root in sorted(zip(subjects[known], roots[known], strict=True), reverse=True):
        names[root] = subject
    return np.array([names[root] for root in roots], dtype=object)
