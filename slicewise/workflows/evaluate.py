"""`validate` and `test`: score a checkpoint on labelled scans."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from datamodules.slices import check_classes_are_known
from slicewise.runs.config import ConfigSource, load_config
from slicewise.runs.inference import open_checkpoint
from slicewise.runs.overlap import was_seen
from slicewise.runs.results import Scored, finish_run, skipped_notes
from slicewise.runs.run_folder import RunFolder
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
    with job.working_in(folder, checkpoint):
        table = data.slices.table
        in_part = (table["split"] == part).to_numpy()
        rows = np.flatnonzero(in_part | ~in_part.any())
        check_classes_are_known(table["label"].iloc[rows], model.classes)
        groups, features = data.grouping.groups, data.features(model.recipe.extractors, rows)

        def finish() -> dict[str, Any]:
            scored = Scored.of(model, data.slices, rows, features, groups)
            metrics = scored.metrics(model.classes, job.seed)
            notes = [f"Only the source's {part} part is scored."] if in_part.any() else []
            if model.seen:
                seen = was_seen(model.seen, data, count_validation=part == "test")
                # A slice is not new if another of its patient was trained on.
                related = np.isin(groups, groups[seen])[rows]
                scored.predictions["seen_in_training"] = seen = seen[rows]
                if related.any() and not related.all():
                    unseen = Scored(scored.predictions[~related])
                    metrics["unseen"] = unseen.metrics(model.classes, job.seed)
                notes += _overlap_notes(seen, related)
            metrics |= {
                "n_seen_in_training": int(seen.sum()) if model.seen else None,
                "audit": short_audit(data.slices, data.grouping),
                "notes": [*notes, *[_CANNOT_CHECK] * (not model.seen), *skipped_notes(data.slices)],
            }
            folder.begin(record := job.record(model.recipe))
            with Tracker(job.tracking, record, folder.path, part) as tracker:
                histories = {"": model.recipe.history}
                return finish_run(folder, tracker, metrics, scored, data.slices, histories)

        return distributed.on_rank_zero(finish)


def _overlap_notes(seen: np.ndarray, related: np.ndarray) -> list[str]:
    notes = []
    if seen.any():
        notes.append(
            f"{seen.sum():,} of these {len(seen):,} slices, or copies of them, were in the "
            "checkpoint's training data, so the score over all of them is too high."
        )
    if (others := (related & ~seen).sum()) > 0:
        notes.append(f"Other slices of patients who were in its training data: {others:,}.")
    return notes
