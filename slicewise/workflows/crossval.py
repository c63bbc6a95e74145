"""`crossval`: predict every slice with a model that never saw it."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from slicewise.runs.config import Config, ConfigSource, load_config
from slicewise.runs.job import Job
from slicewise.runs.model import Model
from slicewise.runs.results import (
    HISTORY_COLUMNS,
    Scored,
    skipped_notes,
    split_table,
    write_results,
)
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.tracking import Tracker
from slicewise.workflows.fit import content_digest, read_metrics
from slicewise_core import distributed
from slicewise_core.audit.audit import short_audit
from slicewise_core.checkpoints import load_tensors, save_tensors
from slicewise_core.files import write_csv
from slicewise_core.splitting.overlap import describe_crossing
from slicewise_core.splitting.splits import Split

logger = logging.getLogger(__name__)

_TIMED_SLICES = 32


@dataclass
class Fold:
    """All that a finished fold leaves behind."""

    scored: Scored
    history: list[tuple[str, int, str, float]]
    fit_seconds: float
    slices_per_second: float

    def save(self, path: Path) -> None:
        tables = [self.scored.predictions, *self.scored.members.values()]
        plain = {"tables": [each.to_dict() for each in tables], "names": list(self.scored.members)}
        save_tensors(path, vars(self) | {"scored": plain})

    @classmethod
    def load(cls, path: Path) -> Self:
        content = load_tensors(path)
        predictions, *members = map(pd.DataFrame, content["scored"]["tables"])
        scored = Scored(predictions, dict(zip(content["scored"]["names"], members, strict=True)))
        return cls(**content | {"scored": scored})


def crossval(
    config: ConfigSource,
    source: str | Path | None = None,
    *,
    out: str | Path,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> dict[str, Any]:
    """Write out-of-fold predictions, metrics and a report. The arguments are those of `fit`."""
    job = Job(load_config(config, source, settings))
    job.new_model()
    folder = RunFolder(out, overwrite, resume, inputs=(job.data.source,))
    job.start(folder)
    return run_folds(job, folder)


def run_folds(job: Job, folder: RunFolder, group: str | None = None) -> dict[str, Any]:
    """Cross-validate a started job. With several processes, each takes folds of its own."""
    data, recipe = job.data, job.new_model()
    splits, record = data.fold_splits(), job.record(recipe)
    if not distributed.on_rank_zero(lambda: folder.begin(record, content_digest(data))):
        return distributed.on_rank_zero(lambda: read_metrics(folder.path))
    for extractor in recipe.frozen_extractors():
        extractor.load_initial_weights()
        data.features(extractor)

    with Tracker(job.tracking, record, folder.path, "crossval", group) as tracker:
        mine = list(enumerate(splits))[distributed.rank() :: distributed.world_size()]

        def run_mine() -> dict[str, Fold]:
            return {
                name: _run_fold(job, record, name, splits[name], folder.progress / str(n), tracker)
                for n, name in mine
            }

        finished = {
            name: fold for part in distributed.gather(run_mine) for name, fold in part.items()
        }
        folds = {name: finished[name] for name in splits}
        return distributed.on_rank_zero(
            lambda: _finish(job, record, splits, folds, folder, tracker)
        )


def _run_fold(
    job: Job, record: Config, name: str, split: Split, folder: Path, parent: Tracker
) -> Fold:
    result = folder / "fold.ckpt"
    if not result.exists():
        logger.info("Fold %s", name)
        data, recipe = job.data.with_split(split), job.new_model()
        with parent.child(f"fold-{name}", record) as tracker:
            started = time.perf_counter()
            recipe.learn(data, job.trainers.training(folder, tracker.loggers))
            seconds = time.perf_counter() - started
            model = Model(recipe, data.read, {}, job.device)
            features = recipe.features_of(data)
            scored = Scored.of(model, data.slices, split.test, features, data.grouping.groups)
            if tracker.loggers:
                tracker.log_results(scored.metrics(recipe.classes, job.seed), scored, data.slices)

        uncached = replace(data.slices.subset(split.test[:_TIMED_SLICES]), cache=None)
        started = time.perf_counter()
        model.predict_slices(uncached)
        speed = len(uncached) / (time.perf_counter() - started)
        Fold(scored, recipe.history, seconds, speed).save(result)
        for step in folder.glob("step-*.ckpt"):
            step.unlink()
    return Fold.load(result)


def _finish(
    job: Job,
    record: Config,
    splits: dict[str, Split],
    folds: dict[str, Fold],
    folder: RunFolder,
    tracker: Tracker,
) -> dict[str, Any]:
    data = job.data
    scored = Scored.pooled({name: fold.scored for name, fold in folds.items()})
    metrics = scored.metrics(data.class_names, job.seed) | {
        "fit_seconds": float(np.median([fold.fit_seconds for fold in folds.values()])),
        "slices_per_second": float(np.median([fold.slices_per_second for fold in folds.values()])),
        "split": {name: split.summary for name, split in splits.items()},
        "audit": short_audit(data.slices, data.grouping),
        "notes": [*_pooled_notes(list(splits.values())), *skipped_notes(data.slices)],
    }
    fold_of_row = scored.predictions["fold"].reindex(range(len(data.slices)), fill_value="")
    parts = np.where(fold_of_row == "", "train", "test")
    table = split_table(data.slices, data.grouping.groups, parts).assign(fold=fold_of_row)
    write_csv(folder.staging / "split.csv", table)
    history = [(name, *row) for name, fold in folds.items() for row in fold.history]
    write_results(
        folder.staging,
        title=folder.path.absolute().name,
        metrics=metrics,
        scored=scored,
        slices=data.slices,
        history=pd.DataFrame(history, columns=["fold", *HISTORY_COLUMNS]),
        config=record,
    )
    folder.publish()
    tracker.log_results(metrics, scored, data.slices)
    return metrics


def _pooled_notes(splits: list[Split]) -> list[str]:
    """Each note once, with what crosses the folds summed over them."""
    crossings = [split.summary["crossing"] for split in splits]
    notes = [
        note
        for split, crossed in zip(splits, crossings, strict=True)
        for note in split.notes
        if note not in describe_crossing(crossed, len(split.test))
    ]
    total = {kind: sum(crossed[kind] for crossed in crossings) for kind in crossings[0]}
    tested = sum(len(split.test) for split in splits)
    return [*dict.fromkeys(notes), *describe_crossing(total, tested)]
