"""Training, validation and test parts that keep each patient on one side."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.splitting.groups import Grouping
from slicewise_core.splitting.overlap import (
    crossing,
    describe_crossing,
    shares_subject,
    shares_value,
)
from slicewise_core.splitting.stratify import stratified_parts

_GROUPED = "The split is stratified by class and keeps each patient's slices and copies together."
_RANDOM = (
    "This is a random split of slices, as in the papers. One patient can be on both sides, so "
    "the score does not tell how the model does on new patients."
)


@dataclass(frozen=True)
class Split:
    """Sorted row positions of each part, plain sentences about them, and a JSON-able summary."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    dropped: np.ndarray
    notes: list[str]
    summary: dict[str, Any]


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

    A split column is obeyed. Split folders keep their parts, less the training slices that would
    leak into them. Only a part that is not given is drawn.
    """
    _check_fraction("test_fraction", test_fraction)
    draft = _Draft(slices, grouping, val_fraction, grouped, seed)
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
        elif draft.method == "folders":
            draft.notes.append("As in the papers, no training slice is dropped for leaking.")

    if draft.method != "folders":
        draft.notes.append(_GROUPED if grouped else _RANDOM)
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
        whole = _Draft(slices, grouping, val_fraction, grouped, seed)
        _check_fold_count(whole.labels, whole.units, n_folds, "patient" if grouped else "slice")
        fold_of_row = stratified_parts(whole.labels, whole.units, [1] * n_folds, whole.rng).astype(
            str
        )
        names = [str(number) for number in range(n_folds)]
        notes = [_GROUPED if grouped else _RANDOM]
        if slices.split_origin != "none":
            notes.append("Cross-validation pools all slices and ignores the given split.")

    splits = {}
    for name in names:
        draft = _Draft(slices, grouping, val_fraction, grouped, seed)
        draft.notes += notes
        draft.parts[fold_of_row == name] = "test"
        if has_column:
            draft.method = "column"
            draft.settle_blanks(np.flatnonzero(given == ""), "fold")
        splits[name] = draft.finish(f" of fold {name}")
    return splits


class _Draft:
    """A split in the making. Every row starts in `train`; `units` are what must stay whole."""

    def __init__(
        self, slices: SliceSet, grouping: Grouping, val_fraction: float, grouped: bool, seed: int
    ) -> None:
        _check_fraction("val_fraction", val_fraction)
        self.slices, self.grouping = slices, grouping
        self.val_fraction, self.grouped = val_fraction, grouped
        self.labels = slices.table["label"].to_numpy(dtype=object)
        self.classes = sorted(set(self.labels))
        if len(self.classes) < 2:
            raise SlicewiseError(
                f"Every slice has the class {self.classes[0]!r}, and training needs two or more. "
                "Give the folder that holds the class folders, or name the right label column."
            )
        self.units = grouping.groups if grouped else np.arange(len(slices))
        self.parts = np.full(len(slices), "train", dtype=object)
        self.rng = np.random.default_rng(seed)
        self.method = "grouped" if grouped else "random"
        self.notes: list[str] = []
        self.dropped = {"copies": 0, "subjects": 0, "unassigned": 0}

    def rows(self, *parts: str) -> np.ndarray:
        return np.flatnonzero(np.isin(self.parts, parts))

    def draw(self, part: str, rows: np.ndarray, fraction: float) -> None:
        if fraction and len(rows):
            parts = stratified_parts(
                self.labels[rows], self.units[rows], [1 - fraction, fraction], self.rng
            )
            self.parts[rows[parts == 1]] = part

    def drop(self, rows: np.ndarray, kind: str, what: str) -> None:
        if len(rows):
            self.parts[rows] = "dropped"
            self.dropped[kind] += len(rows)
            self.notes.append(f"{what} dropped from training: {len(rows):,}.")

    def drop_leaks_into(self, part: str, rows: np.ndarray) -> None:
        """Drop what is sure to leak. An inferred patient is a guess, so it is only reported."""
        held = self.rows(part)
        copied = shares_value(self.grouping.copies, rows, held)
        related = shares_subject(self.slices, self.grouping, rows, held) & ~copied
        self.drop(rows[copied], "copies", f"Copies and near-copies of {part} images")
        self.drop(rows[related], "subjects", f"Slices of subjects in the {part} folder")

    def settle_blanks(self, blank: np.ndarray, column: str) -> None:
        blank = blank[self.parts[blank] == "train"]
        leaking = shares_value(self.units, blank, self.rows("test", "val"))
        if not leaking.all():
            self.notes.append(f"Slices with a blank {column} trained on: {(~leaking).sum():,}.")
        what = f"Slices with a blank {column} that share a patient with a held-out slice,"
        self.drop(blank[leaking], "unassigned", what)

    def finish(self, where: str = "") -> Split:
        if not len(self.rows("val")):
            self.draw("val", self.rows("train"), self.val_fraction)
        rows = {part: self.rows(part) for part in ("train", "val", "test", "dropped")}
        self._check_training_classes(rows["train"], where)
        for part, name in (("test", "test"), ("val", "validation")):
            if len(rows[part]) and (missing := self._missing(rows[part])):
                self.notes.append(f"The {name} part{where} has no slice of {missing}.")
        if self.val_fraction and not len(rows["val"]):
            self.notes.append(f"There are too few patients for a validation part{where}.")

        crossed = crossing(self.slices, self.grouping, rows["test"], self.rows("train", "val"))
        summary = {
            "method": self.method,
            "grouped": self.grouped,
            "slices": {part: len(held) for part, held in rows.items()},
            "groups": {part: len(set(self.grouping.groups[held])) for part, held in rows.items()},
            "dropped": self.dropped,
            "crossing": crossed,
        }
        notes = self.notes + describe_crossing(crossed, len(rows["test"]))
        return Split(rows["train"], rows["val"], rows["test"], rows["dropped"], notes, summary)

    def _missing(self, rows: np.ndarray) -> str:
        return ", ".join(map(repr, sorted(set(self.classes) - set(self.labels[rows]))))

    def _check_training_classes(self, train: np.ndarray, where: str) -> None:
        if not (missing := self._missing(train)):
            return
        if self._missing(self.rows("train", "dropped")) != missing:
            raise SlicewiseError(
                f"No training slice of {missing} is left once those that share an image or a "
                f"subject with the held-out part{where} are dropped. Use crossval, which pools "
                "the slices and splits them by patient, or set grouped to false to keep the leak."
            )
        raise SlicewiseError(
            f"The training part{where} has no slice of {missing}. Check the spelling of the "
            "class, add training slices of it, or remove it."
        )


def _check_fraction(name: str, fraction: float) -> None:
    if not 0 <= fraction < 1:
        raise SlicewiseError(f"{name} must be at least 0 and below 1, not {fraction}.")


def _check_fold_count(labels: np.ndarray, units: np.ndarray, n_folds: int, unit: str) -> None:
    if n_folds < 2:
        raise SlicewiseError(f"Cross-validation needs at least 2 folds, not {n_folds}.")
    per_class = pd.Series(units).groupby(labels).nunique()
    if (fewest := per_class.min()) < n_folds:
        fewer = f"Use at most {fewest} folds, add" if fewest > 1 else "Add"
        raise SlicewiseError(
            f"Class {per_class.idxmin()!r} has {fewest} {unit}{'s' * int(fewest > 1)}, fewer than "
            f"the {n_folds} folds. {fewer} {unit}s, or leave the class out."
        )
