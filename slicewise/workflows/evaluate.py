"""`validate`, `test` and `predict`: a checkpoint on scans."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from slicewise.runs.config import Config, ConfigSource, load_config
from slicewise.runs.job import Job
from slicewise.runs.model import Model, load
from slicewise.runs.overlap import was_seen
from slicewise.runs.results import HISTORY_COLUMNS, Scored, skipped_notes, write_results
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.targets import check_table_target
from slicewise.runs.tracking import Tracker
from slicewise_core import distributed
from slicewise_core.audit.audit import short_audit
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.subjects import pool_subjects
from slicewise_core.features.prefetch import Prefetch
from slicewise_core.files import write_table


def open_checkpoint(
    checkpoint: str | Path, config: Config, trust: Sequence[str]
) -> tuple[Model, Job]:
    """The model, and a job that reads files as the model does unless `config` says otherwise."""
    model = load(checkpoint, device="cpu", trust=trust)
    job = Job(load_config([{"data": {"read": asdict(model.read)}}, config]))
    model.device = job.device
    return model, job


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
    """Score a checkpoint on the source's `part`, or on all of it if it has no such part."""
    model, job = open_checkpoint(checkpoint, load_config(config, source, settings), trust)
    data, folder = job.data, RunFolder(out, overwrite, inputs=(job.data.source, checkpoint))
    job.start(folder)
    table = data.slices.table
    in_part = (table["split"] == part).to_numpy()
    rows = np.flatnonzero(in_part | ~in_part.any())
    if unknown := sorted(set(table["label"].iloc[rows]) - set(model.classes)):
        raise SlicewiseError(
            f"The model knows the classes {model.classes}, but not {unknown[0]!r}. Rename that "
            "class, or choose others with --data.classes."
        )
    slices, groups = data.slices.subset(rows), data.grouping.groups
    features, record = model.features(slices), job.record(model.recipe)

    def finish() -> dict[str, Any]:
        scored = Scored.of(model, slices, np.arange(len(rows)), features, groups[rows])
        seen = was_seen(model, data, count_validation=part == "test")
        # A slice is not new if another of its patient was trained on.
        related = np.isin(groups, groups[seen])[rows]
        scored.predictions["seen_in_training"] = seen = seen[rows]
        metrics = scored.metrics(model.classes, job.seed)
        if related.any() and not related.all():
            metrics["unseen"] = Scored(scored.predictions[~related]).metrics(
                model.classes, job.seed
            )
        notes = [f"Only the source's {part} part is scored."] if in_part.any() else []
        metrics |= {
            "n_seen_in_training": int(seen.sum()),
            "audit": short_audit(data.slices, data.grouping),
            "notes": [*notes, *_overlap_notes(seen, related), *skipped_notes(data.slices)],
        }
        folder.begin(record)
        write_results(
            folder.staging,
            title=folder.path.absolute().name,
            metrics=metrics,
            scored=scored,
            slices=slices,
            history=pd.DataFrame(model.recipe.history, columns=HISTORY_COLUMNS).assign(fold=""),
            config=record,
        )
        folder.publish()
        with Tracker(job.tracking, record, folder.path, part) as tracker:
            tracker.log_results(metrics, scored, slices)
        return metrics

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


def predict(
    checkpoint: str | Path,
    source: str | Path | None = None,
    *,
    out: str | Path,
    config: ConfigSource = (),
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    trust: Sequence[str] = (),
) -> pd.DataFrame:
    """Write and return one row per slice. An unreadable file gets a row with its `error`.

    Where subjects have several slices, `<out>.subjects.csv` gets one row for each.
    """
    model, job = open_checkpoint(checkpoint, load_config(config, source, settings), trust)
    target = Path(out).expanduser()
    per_subject = target.with_suffix(f".subjects{target.suffix}") if target.name else target
    if job.trainers.leads:
        for file in (target, per_subject):
            check_table_target(file, job.data.source, overwrite)
    # With several processes, each extracts its own share afterwards.
    early = model.recipe.extractors if job.trainers.processes == 1 else ()
    with Prefetch(early, job.device) as listener:
        slices = replace(job.data.source_options, skip_bad=True).open(False, listener)
    job.trainers.launch()
    table = model.predict_slices(slices)
    subjects = slices.table["subject"]
    if (subjects != "").any():
        table["subject"] = subjects
    if subjects[subjects != ""].duplicated().any():
        filled = table[~slices.table["blank"]]  # A volume's empty ends would outvote its middle.
        distributed.on_rank_zero(
            lambda: write_table(per_subject, pool_subjects(filled, model.classes))
        )
    if slices.failures:
        bad = pd.DataFrame(slices.failures, columns=["path", "error"]).assign(slice=0)
        table = pd.concat([table, bad], ignore_index=True)
    distributed.on_rank_zero(lambda: write_table(target, table))
    return table
