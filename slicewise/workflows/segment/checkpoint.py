"""What `segment` takes from a checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from slicewise.runs.config import load_config
from slicewise.runs.inference import job_for
from slicewise.runs.inherited import Saved
from slicewise.runs.overlap import CANNOT_CHECK, Overlap, nothing_found
from slicewise.runs.tasks.segmentation import ScoredOutlines
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError


class Trained:
    """The checkpoint of a `unet`, ready for `segment`.

    Args:
        path: The checkpoint.
        data: The `data` settings that the user gave. The rest are those of the training.
        device: Where to compute.
        trust: Class paths of your own that the checkpoint may use.

    Attributes:
        source: Opens the scans as the model needs them.
        segmenter: Outlines them.
    """

    def __init__(
        self, path: str | Path, data: dict[str, Any], device: torch.device, trust: Sequence[str]
    ) -> None:
        recipe, self.seen = Saved.open(path, trust)
        if not recipe.learns_masks:
            raise SlicewiseError(
                f"{path} holds a classifier. Train a segmenter with `slicewise fit --config unet`."
            )
        config = load_config({"data": data, "trainer": {"accelerator": "cpu"}})
        self.data = job_for(recipe, config).data
        self.source, self.segmenter = self.data.source_options, recipe.segmenter.to(device)
        self.data.device = device

    def score(self, slices: SliceSet, table: pd.DataFrame) -> tuple[dict[str, Any], pd.DataFrame]:
        """Score the patients that the model did not learn from, as `slicewise test` does."""
        scored, notes, method = ScoredOutlines(table.assign(label="")), [CANNOT_CHECK], []
        if self.seen:
            self.data.slices = slices
            overlap = Overlap.find(self.seen, self.data, table.index.to_numpy())
            scored.predictions["leak_free"] = overlap.leak_free
            notes = [*overlap.notes("the checkpoint's"), *scored.leak_notes()]
            method = [] if notes else [nothing_found(self.seen, table["subject"])]
        return scored.metrics((), 0) | {"notes": notes, "method": method}, scored.headline
