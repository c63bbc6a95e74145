"""Groups and blocks: the patients that IDs and pixels show, and what a split keeps whole."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from slicewise_core.data.cache import digest
from slicewise_core.data.slices import SliceSet
from slicewise_core.splitting.disjoint_sets import DisjointSets
from slicewise_core.splitting.fingerprints import fingerprints, is_blank

_VERSION = "groups-1"  # of cached results: raise it when they can change


@dataclass(frozen=True)
class Grouping:
    """Which slices must stay on one side of a split.

    Attributes:
        groups: (N,) names of patients. A group that holds a known subject bears its name.
        copies: (N,) integers, equal for the copies and near-copies of one image.
        fingerprints: (N, 1024) uint8 thumbnails.
        summary: Counts, JSON-able.
        blocks: (N,) names of what splits keep whole: a group, with the groups that look like it
            and have no ID. A block bears the name of one of its groups, a known one if it has one.
    """

    groups: np.ndarray
    copies: np.ndarray
    fingerprints: np.ndarray
    summary: dict[str, Any]
    blocks: np.ndarray


def assign_groups(slices: SliceSet, device: torch.device) -> Grouping:
    """Group the slices by patient. Labels and the order of rows play no part.

    Args:
        slices: Their `subject`, `scan` and `hint` are kept whole, and their pixels do the rest.
        device: Where to compute.
    """
    prints = fingerprints(slices, device)
    # Rows are sorted by content, which is what breaks every tie.
    columns = ["pixel_hash", "subject", "scan", "hint", "slice"]
    table = slices.table[columns].reset_index(drop=True).sort_values(columns)
    order = table.index.to_numpy()
    key = digest(_VERSION, table.to_csv(index=False), prints[order].tobytes())
    if slices.cache and (stored := slices.cache.get_many([key])):
        found = np.frombuffer(stored[key], np.int64)
    else:
        found = _find(slices, prints, order, device)
        if slices.cache:
            slices.cache.put_many({key: found.tobytes()})

    copies, groups, blocks = found[:-1].reshape(3, -1)
    hashes, subjects = (table[name].to_numpy(dtype=object) for name in ("pixel_hash", "subject"))
    names, block_names = (_name(roots, hashes, subjects) for roots in (groups, blocks))
    known = subjects != ""
    sizes, block_sizes = pd.Series(names).value_counts(), pd.Series(block_names).value_counts()
    subjects_per_group = pd.Series(subjects[known]).groupby(names[known]).nunique()
    summary = {
        "slices": len(slices),
        "groups": len(sizes),
        "largest_group": int(sizes.max()),
        "blocks": len(block_sizes),
        "largest_block": int(block_sizes.max()),
        "known_subjects": int(subjects_per_group.sum()),
        "merged_subjects": int(subjects_per_group[subjects_per_group > 1].sum()),
        "slices_without_subject": int((~known).sum()),
        "inferred_groups": len(sizes) - len(subjects_per_group),
        "distinct_images": len(np.unique(copies)),
        "blank_slices": int(is_blank(prints).sum()),
        "links_refused_for_size": int(found[-1]),
    }
    restore = np.argsort(order)
    return Grouping(names[restore], copies[restore], prints, summary, block_names[restore])


def _find(
    slices: SliceSet, prints: np.ndarray, order: np.ndarray, device: torch.device
) -> np.ndarray:
    """Return, end to end and in `order`: copies, groups, blocks, and the count of links cut."""
    # OpenCV and kornia are slow to import, and a warm run needs neither.
    from slicewise_core.splitting.blocks import FEWEST_SLICES, join_look_alikes
    from slicewise_core.splitting.evidence import Evidence, pixel_blocks
    from slicewise_core.splitting.linking import link
    from slicewise_core.splitting.matching.appearance import describe

    evidence = Evidence.of(slices, prints).take(order)
    copies, groups, refused = link(evidence, device)
    blocks = DisjointSets(groups)
    rows = np.flatnonzero(evidence.has_picture())
    rows = rows[~pd.Index(evidence.hashes[rows]).duplicated()]
    known = np.isin(groups[rows], groups[evidence.subjects != ""])
    if len(rows) >= FEWEST_SLICES and not known.all():
        as_stored = np.argsort(order[rows])  # so that each volume is read once
        measured = describe(pixel_blocks(slices, order[rows[as_stored]]), device)
        blocks.join(rows[join_look_alikes(measured[as_stored.argsort()], groups[rows], known)])
    return np.concatenate([copies, groups, blocks.roots(), [refused]])


def _name(roots: np.ndarray, hashes: np.ndarray, subjects: np.ndarray) -> np.ndarray:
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
