"""A split, and the steps by which one is made."""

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
    free_of_leaks,
    shares_subject,
    shares_value,
)
from slicewise_core.splitting.stratify import stratified_parts

# In a given test part: the share of each class that the score without the leak should rest on,
# and the share of a class's training slices that may be dropped to get there.
_FREE_SHARE, _MOST_DROPPED = 0.25, 0.5
_FEWEST_BLOCKS = 5  # per class: enough for three parts of unequal size
_RANDOM = (
    "This is a random split of slices, as in the papers. One patient can be on both sides, so "
    "the score does not tell how the model does on new patients."
)


@dataclass(frozen=True)
class Split:
    """The parts of a set, as sorted row positions.

    Attributes:
        train: What a model is fitted to.
        val: What its settings are chosen on.
        test: What it is scored on.
        dropped: In no part, since they would leak.
        notes: Plain sentences about the split.
        warnings: Those of `notes` that qualify a score.
        summary: Counts, JSON-able.
        leak_free: Those of `test` that share no patient, as far as IDs and pixels show, with
            `train` or `val`. It is all of `test` unless that was given, or drawn at random.
        units: For every row of the set, the name of what was kept whole: as a rule, its block.
    """

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    dropped: np.ndarray
    notes: list[str]
    warnings: list[str]
    summary: dict[str, Any]
    leak_free: np.ndarray
    units: np.ndarray

    @property
    def routine_notes(self) -> list[str]:
        return [note for note in self.notes if note not in self.warnings]


class Draft:
    """A split in the making. Every row starts in `train`; `units` are what must stay whole."""

    def __init__(
        self,
        slices: SliceSet,
        grouping: Grouping,
        val_fraction: float,
        grouped: bool,
        seed: int,
        n_folds: int = 0,
    ) -> None:
        check_fraction("val_fraction", val_fraction)
        self.slices, self.grouping = slices, grouping
        self.val_fraction, self.grouped = val_fraction, grouped
        self.labels = slices.table["label"].to_numpy(dtype=object)
        self.classes = sorted(set(self.labels))
        if len(self.classes) < 2 and any(self.classes):  # Masks are learned without labels.
            raise SlicewiseError(
                f"Every slice has the class {self.classes[0]!r}, and training needs two or more. "
                "Give the folder that holds the class folders, or name the right label column."
            )
        self.units = np.arange(len(slices))
        self.scarce: list[str] = []
        if grouped:
            self.units, self.scarce = _units(self.labels, grouping, max(n_folds, _FEWEST_BLOCKS))
        self.parts = np.full(len(slices), "train", dtype=object)
        self.rng = np.random.default_rng(seed)
        self.method = "grouped" if grouped else "random"
        self.notes: list[str] = []
        self.dropped = {"copies": 0, "subjects": 0, "unassigned": 0, "patients": 0}

    def description(self) -> str:
        """Say what a drawn split keeps whole, and no more than is known."""
        if not self.grouped:
            return _RANDOM
        unknown = int((self.slices.table["subject"] == "").sum())
        how = (
            "The split is stratified by class" if any(self.classes) else "The split uses no labels"
        )
        if not unknown:
            return f"{how}, and keeps each subject ID on one side."
        return (
            f"{how}. {unknown:,} of the {len(self.slices):,} slices "
            "have no subject ID, so it keeps copies, neighbouring slices and look-alikes together, "
            f"in {len(set(self.units)):,} blocks. Pixels can miss some slices of a patient: give "
            "IDs if you have them."
        )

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
        """Drop what is sure to leak, which an inferred patient is not."""
        held = self.rows(part)
        copied = shares_value(self.grouping.copies, rows, held)
        related = shares_subject(self.slices, self.grouping, rows, held) & ~copied
        self.drop(rows[copied], "copies", f"Copies and near-copies of {part} images")
        self.drop(rows[related], "subjects", f"Slices of subjects in the {part} folder")

    def free_some_test_rows(self) -> None:
        """Drop the training slices of some blocks, if too few test rows are free of leaks."""
        test, seen = self.rows("test"), self.rows("train", "val")
        if not self.grouped or not len(test):
            return
        classes = pd.factorize(self.labels)[0]

        def count(rows: np.ndarray) -> np.ndarray:
            return np.bincount(classes[rows], minlength=len(self.classes))

        is_free = free_of_leaks(self.grouping, test, seen)
        wanted = _FREE_SHARE * count(test) - count(test[is_free])
        spare = _MOST_DROPPED * count(seen)
        blocks = self.grouping.blocks
        leaking, learned = (
            pd.Series(rows).groupby(blocks[rows]) for rows in (test[~is_free], seen)
        )
        chosen = []
        for block in self.rng.permutation(sorted(leaking.groups)) if (wanted > 0).any() else []:
            gain, cost = (count(rows.get_group(block).to_numpy()) for rows in (leaking, learned))
            if gain[wanted > 0].any() and (cost <= spare).all():
                chosen.append(block)
                wanted, spare = wanted - gain, spare - cost
        if chosen:
            self.notes.append(
                "Too few test slices are from patients that training lacks, so some test patients "
                "are taken out of training."
            )
        what = "Slices of those patients and their look-alikes"
        self.drop(seen[pd.Index(blocks[seen]).isin(chosen)], "patients", what)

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
        warnings = []
        for part, name in (("test", "test"), ("val", "validation")):
            if len(rows[part]) and (missing := self._missing(rows[part])):
                warnings.append(f"The {name} part{where} has no slice of {missing}.")
        if self.val_fraction and not len(rows["val"]):
            warnings.append(f"There are too few patients for a validation part{where}.")

        if self.scarce:
            warnings.append(
                f"Too few patients of {', '.join(map(repr, self.scarce))} look unlike each other "
                "to fill every part, so look-alikes among them can be on both sides."
            )

        test, seen = rows["test"], self.rows("train", "val")
        leak_free = test[free_of_leaks(self.grouping, test, seen)]
        crossed = crossing(self.slices, self.grouping, test, seen)
        summary = {
            "method": self.method,
            "grouped": self.grouped,
            "slices": {part: len(held) for part, held in rows.items()},
            "groups": {part: len(set(self.grouping.groups[held])) for part, held in rows.items()},
            "blocks": {part: len(set(self.grouping.blocks[held])) for part, held in rows.items()},
            "dropped": self.dropped,
            "leak_free": len(leak_free),
            "crossing": crossed,
        }
        warnings += describe_crossing(crossed, len(test))
        notes = self.notes + warnings
        warnings = [note for note in notes if note == _RANDOM or note in warnings]
        return Split(
            **rows,
            notes=notes,
            warnings=warnings,
            summary=summary,
            leak_free=leak_free,
            units=self.units,
        )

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


def _units(labels: np.ndarray, grouping: Grouping, fewest: int) -> tuple[np.ndarray, list[str]]:
    """Return what stays whole, and the classes that have too few blocks, and so get groups."""
    table = pd.DataFrame({"blocks": grouping.blocks, "groups": grouping.groups})
    counts = table.groupby(labels).nunique()
    scarce = counts.index[counts["blocks"] < counts["groups"].clip(upper=fewest)].tolist()
    is_undone = table["blocks"].isin(table["blocks"][np.isin(labels, scarce)])
    return np.where(is_undone, grouping.groups, grouping.blocks), scarce


def check_fraction(name: str, fraction: float) -> None:
    if not 0 <= fraction < 1:
        raise SlicewiseError(f"{name} must be at least 0 and below 1, not {fraction}.")
