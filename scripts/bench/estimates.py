"""Each shipped recipe's kernel launches, host syncs and peak memory, estimated without a GPU."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback
from torch._subclasses import FakeTensorMode  # Where torch's manual has it.

from bench.meter import Tally, metering
from lightning_modules.stages import FitStage
from slicewise.runs.config import load_config, shipped
from slicewise.runs.job import Job
from slicewise.workflows.doctor.checks import add_masks, with_random_weights
from slicewise_core.data.options import ReadOptions
from slicewise_core.data.phantoms import write_phantoms
from slicewise_core.data.slices import SliceSet
from slicewise_core.devices import GPU_BATCH_BYTES
from slicewise_core.features.base import Extractor
from slicewise_core.features.extraction import extract_batch
from slicewise_core.specs import describe

HEADER = (
    "\nEstimates for a GPU, from counts on the CPU.\n\n"
    "| Recipe | Path | Rows | Launches | Syncs | Peak MB |\n|---|---|--:|--:|--:|--:|"
)
_ALL_FOR_TRAINING = {"test_fraction": 0, "val_fraction": 0}  # So that batches are full.
_TRAINER = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "limit_train_batches": 3,
    "enable_progress_bar": False,
}


class _Steps(Callback):
    """Keeps each stage's last step, whose optimiser is warm, with the peak of all its steps."""

    def __init__(self, tally: Tally) -> None:
        self.tally, self.stages = tally, dict[str, tuple[int, Tally]]()

    def on_train_epoch_start(self, *_: Any) -> None:
        self.tally.peak = 0

    def on_train_batch_start(self, *_: Any) -> None:
        self.tally.launches = self.tally.syncs = 0

    def on_train_batch_end(self, trainer: Any, model: Any, loss: Any, batch: Any, _: int) -> None:
        if not isinstance(model.stage, FitStage):
            self.stages[model.stage.title] = len(batch[0]), replace(self.tally)


def _row(recipe: str, path: str, rows: int, tally: Tally) -> str:
    numbers = rows, tally.launches, tally.syncs, tally.peak // 10**6
    return f"| `{recipe}` | {path} | {' | '.join(f'{number:,}' for number in numbers)} |"


def _batch(extractor: Extractor, source: Path | None) -> tuple[int, Tally]:
    """A batch of the size that a GPU gets. It is fake, unless the work depends on the data."""
    view, pixels = extractor.eval().view, GPU_BATCH_BYTES // extractor.bytes_per_pixel
    if not source:
        shape = (max(pixels // (side := view.size or 256) ** 2, 1), 1, side, side)
        with FakeTensorMode(allow_non_fake_inputs=True), metering() as tally:
            extract_batch(extractor, torch.empty(shape, dtype=torch.uint8))
        return shape[0], tally
    slices = SliceSet.open(source, options=ReadOptions(volumes=view.volumes), labelled=False)
    slices = slices.channel()
    shapes = [slices.grid(row).shape for row in range(len(slices))]
    commonest = max(set(shapes), key=shapes.count)  # A batch holds one shape.
    slices = slices.subset([row for row, shape in enumerate(shapes) if shape == commonest])
    batch = next(slices.batches(view, pixels))
    parts = batch.pixels, batch.masks, slices.spacing(view)[batch.rows]
    inputs = [torch.from_numpy(np.array(each)) if each is not None else None for each in parts]
    with metering() as tally:
        extract_batch(extractor, *inputs)  # type: ignore[arg-type]
    return len(batch.rows), tally


def lines(
    masks: Path | None, volumes: Path | None, folder: Path, recipes: Sequence[str]
) -> Iterator[str]:
    """A row for each distinct extractor's batch, and for a training step of each stage."""
    yield HEADER
    logging.disable(logging.WARNING)
    phantoms = write_phantoms(folder / "fits", subjects=16, slices=2, size=128)
    add_masks(phantoms)
    seen = set()
    for name in recipes or shipped():
        if "model" not in (config := with_random_weights(load_config(name))):
            continue
        job = Job(load_config([config, {"trainer": _TRAINER, "data": _ALL_FOR_TRAINING}], phantoms))
        model = job.new_model()
        for extractor in getattr(model, "extractors", ()):
            view, spec = extractor.view, json.dumps(describe(extractor))
            source = volumes if view.volumes else masks if view.masks else None
            if spec not in seen and (source or not (view.volumes or view.masks)):
                seen.add(spec)
                yield _row(
                    name, f"a batch of {type(extractor).__name__}", *_batch(extractor, source)
                )
        if not all(isinstance(stage, FitStage) for stage in model.make_stages()):
            _ = job.data.split  # Grouping is not what is counted.
            with metering() as tally:
                job.trainers.fit(model, job.data, folder, callbacks=[steps := _Steps(tally)])
            for stage, counts in steps.stages.items():
                yield _row(name, f"a step of {stage}", *counts)
