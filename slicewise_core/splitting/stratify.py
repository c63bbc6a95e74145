"""Assigning whole groups to parts so that each part gets its share of every class."""

from collections.abc import Sequence

import numpy as np
import pandas as pd


def stratified_parts(
    labels: np.ndarray, groups: np.ndarray, shares: Sequence[float], rng: np.random.Generator
) -> np.ndarray:
    """Return each row's part, as an index into `shares`.

    Every part gets every class that has enough groups; where a class has too few, the earlier
    parts get it. Groups are taken by name, so the order of the rows does not matter.
    """
    group_of_row, names = pd.factorize(groups, sort=True)
    class_of_row, classes = pd.factorize(labels, sort=True)
    counts = np.zeros((len(names), len(classes)))
    np.add.at(counts, (group_of_row, class_of_row), 1)
    weights = counts / counts.sum(axis=0)

    # Heavy groups go first, so that light ones can even out the parts. The jitter lets the seed
    # move the heavy ones too.
    order = np.argsort(-weights.sum(axis=1) * rng.uniform(0.25, 1, len(names)), kind="stable")
    filled = np.zeros((len(shares), len(classes)))
    scarcity = 1 / np.asarray(shares)
    part_of_group = np.empty(len(names), dtype=np.int64)
    for group in order:
        weight = weights[group]
        part = ((filled + weight / 2) @ weight * scarcity).argmin()  # Sainte-Laguë's rule
        filled[part] += weight
        part_of_group[group] = part

    _fill_gaps(part_of_group, counts, len(shares), order[::-1])
    return part_of_group[group_of_row]


def _fill_gaps(
    part_of_group: np.ndarray, counts: np.ndarray, parts: int, preference: np.ndarray
) -> None:
    """Move a group to each part that lacks a class, unless that opens a gap that matters more."""
    holds = counts > 0
    for part in range(parts):
        for label in range(counts.shape[1]):
            if holds[part_of_group == part, label].any():
                continue
            holders = np.stack([holds[part_of_group == p].sum(axis=0) for p in range(parts)])
            is_spare = ~(holds & (holders[part_of_group] == 1)).any(axis=1)
            for movable in (is_spare, part_of_group > part):
                candidates = preference[(movable & holds[:, label])[preference]]
                if len(candidates):
                    part_of_group[candidates[0]] = part
                    break
