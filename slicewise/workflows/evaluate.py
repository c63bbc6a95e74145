"""`validate` and `test`: score a checkpoint on labelled scans."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from datamodules.slices import check_classes_are_known
from slicewise.runs.config import ConfigSource, load_config
from slicewise.runs.inference import open_checkpoint
from slicewise.runs.overlap import Overlap, Seen
from slicewise.runs.results import finish_run, skipped_notes
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.scoring import Scored
from slicewise.runs.thresholds import keep_aim
from slicewise.runs.tracking import Tracker
from slicewise_core import distributed
from slicewise_core.audit.audit import short_audit

_CANNOT_CHECK = (
    "The checkpoint has no model.seen beside it, so it cannot be checked whether these patients "
    "were in its training data."
)


def evaluate(
    checkpoint: str | Path,
    source: str | Path | None = None,
    *,
    out: str | Path,
    part: Literal["val", "test"] = "test",
    config: ConfigSource = (),
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    trust: Sequence[str] = (),
) -> dict[str, Any]:
    """Score a checkpoint on labelled scans, write a run folder, and return its metrics.

    The scores leave out patients that the model learned from. If there are any, the scores on all
    slices are under `as_given`.

    Args:
        checkpoint: The model.
        source: A folder or a manifest.
        out: The folder for the results.
        part: The part of the source to score. A source that has no such part is scored whole.
        config: Settings of the data and the devices.
        settings: Dotted keys and their values.
        overwrite: Replace results that are in `out`.
        trust: Class paths of your own that the checkpoint may use.
    """
    model, job = open_checkpoint(checkpoint, load_config(config, source, settings), trust)
    data, folder = job.data, RunFolder(out, "test", overwrite)
    keep_aim(job, model.recipe)
    with job.working_in(folder, checkpoint):
        table = data.slices.table
        in_part = (table["split"] == part).to_numpy()
        rows = np.flatnonzero(in_part | ~in_part.any())
        check_classes_are_known(table["label"].iloc[rows], model.classes)
        grouping, features = data.grouping, data.features(model.recipe.extractors, rows)

        def finish() -> dict[str, Any]:
            overlap = Overlap.find(model.seen, data, rows, part == "test") if model.seen else None
            leak_free = overlap.leak_free if overlap else None
            scored = Scored.of(model, data, rows, features, grouping.blocks, leak_free)
            metrics = scored.metrics(model.classes, job.seed) | {"n_seen_in_training": None}
            notes, method = [_CANNOT_CHECK], []
            if in_part.any():
                method.append(f"Only the source's {part} part is scored.")
            if model.seen and overlap:
                scored.predictions["seen_in_training"] = seen = overlap.ties == "copy"
                metrics["n_seen_in_training"] = int(seen.sum())
                notes = [*overlap.notes("the checkpoint's"), *scored.leak_notes()]
                if not notes:
                    method.append(_nothing_found(model.seen, table["subject"].iloc[rows]))
                elif metrics["accuracy"] is not None:
                    metrics["unseen"] = {k: v for k, v in metrics.items() if k != "as_given"}
            record = job.record(model.recipe)
            metrics |= {
                "about": {
                    "Model": str(Path(checkpoint).expanduser().absolute()),
                    "Data": record["data"]["source"],
                },
                "audit": short_audit(data.slices, grouping),
                "notes": [*notes, *skipped_notes(data.slices)],
                "method": method,
            }
            folder.begin(record)
            with Tracker(job.tracking, record, folder.path, part) as tracker:
                histories = {"": model.recipe.history}
                return finish_run(folder, tracker, metrics, scored, data.slices, histories)

        return distributed.on_rank_zero(finish)


def _nothing_found(seen: Seen, subjects: pd.Series) -> str:
    """Say how far the search for training patients could go."""
    if (subjects != "").all() and all(seen.get("subjects", [""])):
        return "No patient that the model learned from was found here, by ID or by pixels."
    return (
        "No patient that the model learned from was found here. Without IDs on both sides, that "
        "rests on pixels, which can miss a patient's distant slices and other planes."
    )
