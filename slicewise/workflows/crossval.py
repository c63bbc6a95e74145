"""`crossval`: predict every slice with a model that never saw it."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_modules import Recipe
from slicewise.runs.config import ConfigSource, load_config
from slicewise.runs.job import Job
from slicewise.runs.model import Model
from slicewise.runs.results import content_digest, finish_run, skipped_notes, split_table
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.scoring import Scored, free_test_rows, split_blocks
from slicewise.runs.thresholds import negative_class_of, set_operating_point, threshold_notes
from slicewise.runs.tracking import Tracker
from slicewise_core import distributed
from slicewise_core.audit.audit import short_audit
from slicewise_core.checkpoints import load_tensors, save_tensors
from slicewise_core.evaluation.metrics import OVERALL
from slicewise_core.files import write_csv
from slicewise_core.splitting.overlap import describe_crossing
from slicewise_core.splitting.splits import Split

logger = logging.getLogger(__name__)

_TIMED_SLICES = 32
_MOST_PROVEN, _MOST_INFERRED = 0.01, 0.25  # Shares of the tested slices.


@dataclass
class Fold:
    """All that a finished fold leaves behind."""

    scored: Scored
    history: list[tuple[str, int, str, float]]
    fit_seconds: float
    slices_per_second: float

    def save(self, path: Path) -> None:
        save_tensors(path, vars(self) | {"scored": self.scored.to_plain()})

    @classmethod
    def load(cls, path: Path) -> Self:
        content = load_tensors(path)
        return cls(**content | {"scored": Scored.from_plain(content["scored"])})


def crossval(
    config: ConfigSource,
    source: str | Path | None = None,
    *,
    out: str | Path,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> dict[str, Any]:
    """Predict every slice out of fold, write the run folder, and return its metrics.

    Args:
        config: A recipe's name, a YAML file or its content; or a list of them.
        source: A folder or a manifest.
        out: The run folder.
        settings: Dotted keys and their values, such as `{"data.folds": 10}`.
        overwrite: Replace a run that is in `out`.
        resume: Go on with the run that is in `out`.
    """
    job = Job(load_config(config, source, settings))
    recipe, folder = job.new_model(), RunFolder(out, "crossval", overwrite, resume)
    with job.working_in(folder):
        return run_folds(job, recipe, folder)


def run_folds(
    job: Job, recipe: Recipe, folder: RunFolder, group: str | None = None
) -> dict[str, Any]:
    """Cross-validate a started job. With several processes, each takes folds of its own."""
    data = job.data
    splits, record = data.fold_splits(), job.record(recipe)
    negative_class_of(job)
    if not distributed.on_rank_zero(lambda: folder.begin(record, content_digest(data.slices))):
        return distributed.on_rank_zero(folder.metrics)
    job.extract_frozen_features(recipe)

    with Tracker(job.tracking, record, folder.path, "crossval", group) as tracker:
        mine = list(enumerate(splits))[distributed.rank() :: distributed.world_size()]

        def run_mine() -> dict[str, Fold]:
            return {
                name: _run_fold(job, name, splits[name], folder, n, tracker) for n, name in mine
            }

        finished = {
            name: fold for part in distributed.gather(run_mine) for name, fold in part.items()
        }
        folds = {name: finished[name] for name in splits}
        return distributed.on_rank_zero(lambda: _finish(job, splits, folds, folder, tracker))


def _run_fold(
    job: Job, name: str, split: Split, folder: RunFolder, number: int, parent: Tracker
) -> Fold:
    result, latest = (folder.progress / str(number) / file for file in ("fold.ckpt", "latest.ckpt"))
    if not result.exists():
        logger.info("Fold %s", name)
        data, recipe = job.data.with_split(split), job.new_model()
        with parent.child(f"fold-{name}", parent.config) as tracker:
            started, root = time.perf_counter(), folder.path / f"fold-{number}"
            job.trainers.fit(recipe, data, root, latest, loggers=tracker.loggers)
            seconds = time.perf_counter() - started
            set_operating_point(job, recipe, data)
            model, rows = Model(recipe, job.device), split.test
            features = data.features(recipe.extractors, rows)
            scored = Scored.of(
                model, data, rows, features, split_blocks(data), free_test_rows(data)
            )
            if tracker.loggers:
                metrics = scored.metrics(recipe.classes, job.seed)
                tracker.log_results(metrics, scored.headline, data.slices)

        uncached = replace(data.slices.subset(split.test[:_TIMED_SLICES]), cache=None)
        started = time.perf_counter()
        model.predict_slices(uncached)
        speed = len(uncached) / (time.perf_counter() - started)
        Fold(scored, recipe.history, seconds, speed).save(result)
        latest.unlink(missing_ok=True)
    return Fold.load(result)


def _finish(
    job: Job,
    splits: dict[str, Split],
    folds: dict[str, Fold],
    folder: RunFolder,
    tracker: Tracker,
) -> dict[str, Any]:
    data, every = job.data, list(splits.values())
    scored = Scored.pooled({name: fold.scored for name, fold in folds.items()})
    metrics, leak_notes = scored.metrics(data.class_names, job.seed), scored.leak_notes()
    if "as_given" in metrics and metrics["accuracy"] is not None and _mostly_sound(every):
        scored.predictions.pop("leak_free")
        leak_notes = [
            f"On the {metrics['n_slices']:,} slices that look like none in another fold, accuracy "
            f"is {metrics['accuracy']:.1%} ({metrics['balanced_accuracy']:.1%} balanced)."
        ]
        strict = {key: metrics[key] for key in (*OVERALL, "n_slices", "intervals")}
        metrics = scored.metrics(data.class_names, job.seed) | {"without_look_alikes": strict}
    metrics |= {
        "fit_seconds": float(np.median([fold.fit_seconds for fold in folds.values()])),
        "slices_per_second": float(np.median([fold.slices_per_second for fold in folds.values()])),
        "split": {name: split.summary for name, split in splits.items()},
        "audit": short_audit(data.slices, data.grouping),
        "notes": [*_warnings(every), *leak_notes, *skipped_notes(data.slices)],
        "method": [
            *dict.fromkeys(note for split in every for note in split.routine_notes),
            *threshold_notes(job, [fold.scored.point for fold in folds.values()]),
        ],
    }
    fold_of_row = scored.predictions["fold"].reindex(range(len(data.slices)), fill_value="")
    parts = np.where(fold_of_row == "", "train", "test")
    blocks = split_blocks(data.with_split(every[0]))
    table = split_table(data, blocks, parts).assign(fold=fold_of_row)
    write_csv(folder.staging / "split.csv", table)
    histories = {name: fold.history for name, fold in folds.items()}
    return finish_run(folder, tracker, metrics, scored, data.slices, histories)


def _crossing(splits: list[Split]) -> tuple[dict[str, int], int]:
    """What crosses the folds, summed over them, and the number of slices that they test."""
    crossings = [split.summary["crossing"] for split in splits]
    total = {kind: sum(crossed[kind] for crossed in crossings) for kind in crossings[0]}
    return total, sum(len(split.test) for split in splits)


def _mostly_sound(splits: list[Split]) -> bool:
    """Whether given folds keep their own score as the headline.

    They are there to compare with others' results, and on mere likeness a stricter score would
    drop half of most public sets.
    """
    crossed, tested = _crossing(splits)
    proven = crossed["copies"] + crossed["subjects"]
    return proven <= _MOST_PROVEN * tested and crossed["inferred"] <= _MOST_INFERRED * tested


def _warnings(splits: list[Split]) -> list[str]:
    """Each warning once, with what crosses the folds summed over them."""
    notes = [
        note
        for split in splits
        for note in split.warnings
        if note not in describe_crossing(*_crossing([split]))
    ]
    return [*dict.fromkeys(notes), *describe_crossing(*_crossing(splits))]
