"""Training, validation and test parts that keep each patient on one side."""

import numpy as np
import pandas as pd

from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.splitting.draft import Draft, Split, check_fraction
from slicewise_core.splitting.groups import Grouping
from slicewise_core.splitting.overlap import (
    shares_value,
)
from slicewise_core.splitting.stratify import stratified_parts

__all__ = ["Split", "folds", "holdout"]


def holdout(
    slices: SliceSet,
    grouping: Grouping,
    *,
    test_fraction: float,
    val_fraction: float,
    grouped: bool,
    seed: int,
) -> Split:
    """Split once. `val_fraction` is a share of what the test part leaves; 0 means no such part.

    A split column and split folders keep their test part, and only a part that is not given is
    drawn. Folders lose the training slices that are sure to leak. Where hardly any given test
    slice is free of leaks, some patients' training slices are dropped, so that theirs are.
    """
    check_fraction("test_fraction", test_fraction)
    draft = Draft(slices, grouping, val_fraction, grouped, seed)
    given = slices.table["split"].to_numpy(dtype=object)

    if slices.split_origin == "column":
        draft.method = "column"
        draft.notes.append("The manifest's split column is obeyed.")
        draft.parts[given != ""] = given[given != ""]
        blank = np.flatnonzero(given == "")
        if not len(draft.rows("test")):
            free = blank[~shares_value(draft.units, blank, np.flatnonzero(given != ""))]
            draft.draw("test", free, test_fraction)
            if not len(draft.rows("test")):
                draft.notes.append("It marks no slice as test, so there is no test part.")
        draft.settle_blanks(blank, "split")
        draft.free_some_test_rows()
        return draft.finish()

    if slices.split_origin == "folders":
        for part, fraction in (("test", test_fraction), ("val", val_fraction)):
            if fraction:
                draft.parts[given == part] = part
            elif (given == part).any():
                draft.notes.append(f"The {part} folder is trained on, as {part}_fraction is 0.")
        if len(draft.rows("test")):
            draft.method = "folders"
            draft.notes.append("The test part is the given test folder.")
        if grouped:
            draft.drop_leaks_into("test", draft.rows("train", "val"))
            draft.drop_leaks_into("val", draft.rows("train"))
            draft.free_some_test_rows()
        elif draft.method == "folders":
            draft.notes.append("As in the papers, no training slice is dropped for leaking.")

    if draft.method != "folders":
        draft.notes.append(draft.description())
        train = draft.rows("train")
        free = train[~shares_value(draft.units, train, draft.rows("val"))]
        draft.draw("test", free, test_fraction)
        if test_fraction and not len(draft.rows("test")):
            raise SlicewiseError(
                "No patient can be spared for a test part: a class needs at least two. Add "
                "patients, or set test_fraction to 0 to train without a score."
            )
    return draft.finish()


def folds(
    slices: SliceSet,
    grouping: Grouping,
    *,
    n_folds: int,
    val_fraction: float,
    grouped: bool,
    seed: int,
) -> dict[str, Split]:
    """Split for cross-validation, by fold name. A fold column is obeyed; a given split is not."""
    given = slices.table["fold"].to_numpy(dtype=object)
    has_column = bool((given != "").any())
    if has_column:
        fold_of_row = given
        names = sorted(set(given) - {""}, key=lambda name: (len(name), name))
        if len(names) < 2:
            raise SlicewiseError(
                f"The fold column names only fold {names[0]!r}. Name two or more, or remove it."
            )
        notes = ["The manifest's fold column is obeyed."]
    else:
        whole = Draft(slices, grouping, val_fraction, grouped, seed, n_folds)
        _check_fold_count(whole.labels, whole.units, n_folds, "patient" if grouped else "slice")
        fold_of_row = stratified_parts(whole.labels, whole.units, [1] * n_folds, whole.rng).astype(
            str
        )
        names = [str(number) for number in range(n_folds)]
        notes = [whole.description()]
        if slices.split_origin != "none":
            notes.append("Cross-validation pools all slices and ignores the given split.")

    splits = {}
    for name in names:
        draft = Draft(slices, grouping, val_fraction, grouped, seed, len(names))
        draft.notes += notes
        draft.parts[fold_of_row == name] = "test"
        if has_column:
            draft.method = "column"
            draft.settle_blanks(np.flatnonzero(given == ""), "fold")
        splits[name] = draft.finish(f" of fold {name}")
    return splits


def _check_fold_count(labels: np.ndarray, units: np.ndarray, n_folds: int, unit: str) -> None:
    if n_folds < 2:
        raise SlicewiseError(f"Cross-validation needs at least 2 folds, not {n_folds}.")
    per_class = pd.Series(units).groupby(labels).nunique()
    if (fewest := per_class.min()) < n_folds:
        if not per_class.idxmin():
            raise SlicewiseError(f"{n_folds} folds need as many {unit}s, and there are {fewest}.")
        fewer = f"Use at most {fewest} folds, add" if fewest > 1 else "Add"
        raise SlicewiseError(
            f"Class {per_class.idxmin()!r} has {fewest} {unit}{'s' * int(fewest > 1)}, fewer than "
            f"the {n_folds} folds. {fewer} {unit}s, or leave the class out."
        )
