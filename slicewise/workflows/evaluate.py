"""`validate` and `test`: score a checkpoint on labelled scans."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lightning_modules.callbacks.feeding import serve
from slicewise.runs.config import ConfigSource, load_config
from slicewise.runs.inference import job_for
from slicewise.runs.inherited import Saved
from slicewise.runs.overlap import CANNOT_CHECK, Overlap, nothing_found
from slicewise.runs.results import skipped_notes
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.tasks import task_of
from slicewise.runs.tracking import Tracker
from slicewise_core import distributed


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
    """Score a checkpoint on scans with labels or masks, write a run folder, and return its metrics.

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
    model = Saved.open(checkpoint, trust)
    job = job_for(model.recipe, load_config(config, source, settings))
    data, folder, task = job.data, RunFolder(out, "test", overwrite), task_of(job, model.recipe)
    serve(data, model.recipe)
    with job.working_in(folder, checkpoint):
        table = data.slices.table
        in_part = (table["split"] == part).to_numpy()
        rows = np.flatnonzero(in_part | ~in_part.any())
        task.check_test(model.recipe, rows)
        blocks = data.grouping.blocks
        task.prepare(model.recipe, data, rows)

        def finish() -> dict[str, Any]:
            overlap = Overlap.find(model.seen, data, rows, part == "test") if model.seen else None
            leak_free = overlap.leak_free if overlap else None
            scored = task.score(model.recipe, data, rows, blocks, leak_free)
            metrics = scored.metrics(model.recipe.classes, job.seed) | {"n_seen_in_training": None}
            notes, method = [CANNOT_CHECK], []
            if in_part.any():
                method.append(f"Only the source's {part} part is scored.")
            if model.seen and overlap:
                scored.predictions["seen_in_training"] = seen = overlap.ties == "copy"
                metrics["n_seen_in_training"] = int(seen.sum())
                notes = [*overlap.notes("the checkpoint's"), *scored.leak_notes()]
                if not notes:
                    method.append(nothing_found(model.seen, table["subject"].iloc[rows]))
                elif metrics[task.overall[0]] is not None:
                    metrics["unseen"] = {k: v for k, v in metrics.items() if k != "as_given"}
            record = job.record(model.recipe)
            metrics |= {
                "about": {
                    "Model": str(Path(checkpoint).expanduser().absolute()),
                    "Data": record["data"]["source"],
                },
                **task.audit(),
                "notes": [*notes, *skipped_notes(data.slices)],
                "method": method,
            }
            folder.begin(record)
            with Tracker(job.tracking, record, folder.path, part) as tracker:
                histories = {"": model.recipe.history}
                return task.finish(folder, tracker, metrics, scored, histories)

        return distributed.on_rank_zero(finish)
