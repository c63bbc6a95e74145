"""The patients that a model's parts saw before this run, which must not count as new."""

from collections.abc import Sequence
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from datamodules import SliceDataModule
from lightning_modules.staged import Staged
from slicewise.runs.overlap import Overlap, Seen, load_seen
from slicewise.runs.scoring import free_test_rows
from slicewise_core.checkpoints import read_checkpoint
from slicewise_core.segmentation.saved import SavedSegmenter
from slicewise_core.splitting.overlap import free_of_leaks


class Saved(NamedTuple):
    """A checkpoint's model, of any kind, and the record of what it learned from."""

    recipe: Any
    seen: Seen | None

    @classmethod
    def open(cls, path: str | Path, trust: Sequence[str]) -> Self:
        """Open a checkpoint on the CPU, as `slicewise.load` does."""
        file = Path(path).expanduser()
        content = read_checkpoint(file)
        recipe = Staged.from_content(content, trust)
        return cls(recipe, content.get("seen") or load_seen(file, recipe))


class Inherited:
    """What the starting checkpoint, and any trained segmenter inside a recipe, learned from.

    Args:
        data: The run's source.
        recipe: The model, with its segmenters loaded.
        earlier: The checkpoint that it starts from.

    Attributes:
        records: Each record, by whose it is.
        unchecked: Sentences on the segmenters that have no record.
    """

    def __init__(self, data: SliceDataModule, recipe: Staged, earlier: Saved | None = None) -> None:
        self.data = data
        self.unchecked: list[str] = []
        self.records: dict[str, Seen] = {}
        if earlier and earlier.seen:
            self.records["the starting checkpoint's"] = earlier.seen
        segmenters = {s.path: s for s in recipe.modules() if isinstance(s, SavedSegmenter)}
        for path, segmenter in segmenters.items():
            whose = "the segmenter's" if len(segmenters) == 1 else f"the segmenter {path}'s"
            if seen := load_seen(path, segmenter.opened()):
                self.records[whose] = seen
            else:
                self.unchecked.append(
                    f"The segmenter {path} has no model.seen beside it, so it cannot be checked "
                    "whether it learned from the test patients. If it did, the score is too high."
                )

    @property
    def seen(self) -> Seen | None:
        """All the records as one."""
        if not self.records:
            return None
        from slicewise_core.splitting.record import merge

        return reduce(merge, self.records.values())

    @cached_property
    def _ties(self) -> dict[str, np.ndarray]:
        rows = np.arange(len(self.data.slices))
        records = self.records.items()
        return {whose: Overlap.find(seen, self.data, rows).ties for whose, seen in records}

    def _overlaps(self, rows: np.ndarray) -> dict[str, Overlap]:
        grouping = self.data.grouping
        return {
            whose: Overlap(ties[rows], free_of_leaks(grouping, rows, np.flatnonzero(ties != "")))
            for whose, ties in self._ties.items()
        }

    def are_new(self, rows: np.ndarray) -> np.ndarray:
        """Mark those of some rows that can be of no recorded patient."""
        marks = (each.leak_free for each in self._overlaps(rows).values())
        return reduce(np.logical_and, marks, np.ones(len(rows), bool))

    def leak_free(self, data: SliceDataModule) -> np.ndarray | None:
        """Do as `free_test_rows`, and also unmark the patients of the records."""
        free = free_test_rows(data)
        return None if free is None else free & self.are_new(data.split.test)

    def notes(self, rows: np.ndarray) -> list[str]:
        """Say how these rows are tied to the records."""
        found = (each.notes(whose) for whose, each in self._overlaps(rows).items())
        return [*(note for notes in found for note in notes), *self.unchecked]
