"""What a test part shares with the slices that a model learns from."""

import numpy as np

from slicewise_core.data.slices import SliceSet
from slicewise_core.splitting.groups import Grouping

_STRAY_SHARE = 0.1
_RELATIONS = {
    "copies": "a copy or near-copy",
    "subjects": "a slice of the same subject",
    "inferred": "a slice that looks like the same patient's",
}


def shares_value(values: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Tell for each of `rows` whether one of `others` has the same value."""
    wanted = set(values[others].tolist())
    return np.array([value in wanted for value in values[rows].tolist()], dtype=bool)


def shares_subject(
    slices: SliceSet, grouping: Grouping, rows: np.ndarray, others: np.ndarray
) -> np.ndarray:
    """Tell for each of `rows` whether its subject is known to be among `others`.

    Two IDs that share an image count as one subject.
    """
    known = slices.table["subject"].ne("").to_numpy()
    return known[rows] & shares_value(grouping.groups, rows, others[known[others]])


def free_of_leaks(grouping: Grouping, test: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Mark the `test` rows that share no patient with the `seen` ones.

    Where patients cross often, the split took no care of them, and those that the pixels do not
    give away cross too. Then a row that shares a block is not free either.
    """
    crosses = shares_value(grouping.groups, test, seen)
    if crosses.sum() > _STRAY_SHARE * len(test):
        crosses = shares_value(grouping.blocks, test, seen)
    return ~crosses


def crossing(
    slices: SliceSet, grouping: Grouping, test: np.ndarray, seen: np.ndarray
) -> dict[str, int]:
    """Count the `test` slices that are tied to `seen` ones; `inferred` counts only the rest."""
    copies = shares_value(grouping.copies, test, seen)
    subjects = shares_subject(slices, grouping, test, seen)
    inferred = shares_value(grouping.groups, test, seen) & ~copies & ~subjects
    return {
        "copies": int(copies.sum()),
        "subjects": int(subjects.sum()),
        "inferred": int(inferred.sum()),
    }


def describe_crossing(counts: dict[str, int], test_slices: int) -> list[str]:
    return [
        f"The training data hold {relation} for {counts[kind]:,} of the {test_slices:,} test "
        "slices, which can inflate the score."
        for kind, relation in _RELATIONS.items()
        if counts[kind]
    ]
