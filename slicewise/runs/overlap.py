"""What a model has seen, kept in a file beside its checkpoint so that a later test can tell."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from datamodules import SliceDataModule
from lightning_modules.staged import Staged
from slicewise_core.checkpoints import load_tensors, save_tensors
from slicewise_core.segmentation.saved import SavedSegmenter
from slicewise_core.splitting.overlap import free_of_leaks

Seen = dict[str, Any]

CANNOT_CHECK = (
    "The checkpoint has no model.seen beside it, so it cannot be checked whether these patients "
    "were in its training data."
)
_TIES = {
    "copy": "{count:,} of these {total:,} slices, or copies of them, were in {whose} "
    "training data.",
    "subject": "{count:,} of these {total:,} slices are new, but their subject ID was in {whose} "
    "training data.",
    "patient": "{count:,} of these {total:,} slices are new, but their pixels suggest a patient of "
    "{whose} training data.",
}


def remember(data: SliceDataModule, refitted: bool, earlier: Seen | None) -> Seen:
    """Record the slices of this run, and those of the weights that it started from."""
    from slicewise_core.splitting import (
        record,
    )  # OpenCV is slow to import, and `predict` needs none.

    rows = np.concatenate([data.split.train, data.split.val])
    fitted = np.isin(rows, data.split.train) | refitted
    seen = record.remember(data.slices, data.grouping, rows, fitted)
    return record.merge(earlier, seen) if earlier else seen


class Overlap(NamedTuple):
    """How some rows are tied to a model's training data.

    Attributes:
        ties: For each row "copy", "subject", "patient" or "".
        leak_free: Whether the row can stand for a new patient.
    """

    ties: np.ndarray
    leak_free: np.ndarray

    @classmethod
    def find(
        cls, seen: Seen, data: SliceDataModule, rows: np.ndarray, count_validation: bool = True
    ) -> Self:
        """Look for the recorded patients among `rows`, by their IDs and by their pixels."""
        from slicewise_core.splitting.record import recognise

        ties = recognise(
            seen, data.slices, data.grouping, data.device, count_validation=count_validation
        )
        return cls(ties[rows], free_of_leaks(data.grouping, rows, np.flatnonzero(ties != "")))

    def notes(self, whose: str) -> list[str]:
        """Count each kind of tie in a sentence."""
        counts = Counter(self.ties)
        return [
            sentence.format(count=counts[kind], total=len(self.ties), whose=whose)
            for kind, sentence in _TIES.items()
            if counts[kind]
        ]


def save_seen(checkpoint: Path, recipe: Staged, seen: Seen) -> None:
    """Write the record beside a checkpoint, which itself holds no picture of a patient."""
    save_tensors(checkpoint.with_suffix(".seen"), {"data_digest": recipe.data_digest, "seen": seen})


def load_seen(checkpoint: Path, recipe: Staged | SavedSegmenter) -> Seen | None:
    """Find the record of a checkpoint's own training data, beside it or in the folder above.

    `ModelCheckpoint` writes into a subfolder of the run.
    """
    near = (folder / "model.seen" for folder in checkpoint.absolute().parents[:2])
    for file in (checkpoint.with_suffix(".seen"), *near):
        if (
            file.is_file()
            and (content := load_tensors(file)).get("data_digest") == recipe.data_digest
        ):
            return content["seen"]
    return None


def nothing_found(seen: Seen, subjects: pd.Series) -> str:
    """Say how far the search for training patients could go."""
    if (subjects != "").all() and all(seen.get("subjects", [""])):
        return "No patient that the model learned from was found here, by ID or by pixels."
    return (
        "No patient that the model learned from was found here. Without IDs on both sides, that "
        "rests on pixels, which can miss a patient's distant slices and other planes."
    )
