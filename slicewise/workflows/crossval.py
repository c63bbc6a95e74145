"""`crossval`: predict every slice with a model that never saw it."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_modules.staged import Staged
from slicewise.runs.config import ConfigSource, load_config
from slicewise.runs.inherited import Inherited
from slicewise.runs.job import Job
from slicewise.runs.overlap import remember, save_seen
from slicewise.runs.results import content_digest, skipped_notes, split_table
from slicewise.runs.run_folder import FILES, RunFolder
from slicewise.runs.scoring import Scored, split_blocks
from slicewise.runs.tasks import Task, task_of
from slicewise.runs.tracking import Tracker
from slicewise_core import distributed
from slicewise_core.checkpoints import load_tensors, save_tensors
from slicewise_core.data.slices import SliceSet
from slicewise_core.files import write_csv
from slicewise_core.splitting.overlap import describe_crossing
from slicewise_core.splitting.splits import Split

logger = logging.getLogger(__name__)

_TIMED_SLICES = 32
_MOST_PROVEN, _MOST_INFERRED = 0.01, 0.25  # Shares of the tested slices.


@dataclass
class Fold:
    """All that a finished fold leaves behind. `model` is its checkpoint's content, if kept."""

    scored: Scored
    history: list[tuple[str, int, str, float]]
    fit_seconds: float
    slices_per_second: float | None
    model: dict[str, Any] | None = None

    def save(self, path: Path) -> None:
        save_tensors(path, vars(self) | {"scored": self.scored.to_plain()})

    @classmethod
    def load(cls, path: Path, scored: type[Scored]) -> Self:
        content = load_tensors(path)
        return cls(**content | {"scored": scored.from_plain(content["scored"])})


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

    The folder's `model.ckpt` is the ensemble of the folds' models.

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
    folder.files = FILES["fit"]
    with job.working_in(folder):
        return run_folds(job, recipe, folder)


def run_folds(
    job: Job, recipe: Staged, folder: RunFolder, group: str | None = None
) -> dict[str, Any]:
    """Cross-validate a started job. With several processes, each takes folds of its own.

    Args:
        job: The job.
        recipe: Its recipe, untrained.
        folder: Where the results go. If it takes a checkpoint, it gets the folds' ensemble; if
            not, the run is one of a comparison, and predictions are timed.
        group: The W&B group.
    """
    data, task = job.data, task_of(job, recipe)
    splits, record = data.fold_splits(), job.record(recipe)
    task.check()
    inherited = Inherited(data, recipe)
    if not distributed.on_rank_zero(lambda: folder.begin(record, content_digest(data.slices))):
        return distributed.on_rank_zero(folder.metrics)
    job.extract_frozen_features(recipe)

    with Tracker(job.tracking, record, folder.path, "crossval", group) as tracker:
        mine = list(enumerate(splits))[distributed.rank() :: distributed.world_size()]

        def run_mine() -> dict[str, Fold]:
            return {
                name: _run_fold(task, inherited, name, splits[name], folder, n, tracker)
                for n, name in mine
            }

        finished = {
            name: fold for part in distributed.gather(run_mine) for name, fold in part.items()
        }
        folds = {name: finished[name] for name in splits}

        def finish() -> dict[str, Any]:
            members = [_restored(job, fold.model) for fold in folds.values() if fold.model]
            if members:
                ensemble = task.ensemble(members, list(splits.values()))
                _save_ensemble(ensemble, inherited, splits, folder)
            metrics = _finish(task, inherited, splits, folds, folder, tracker)
            if members:
                tracker.log_checkpoint(folder.path / "model.ckpt")
            return metrics

        return distributed.on_rank_zero(finish)


def _run_fold(
    task: Task,
    inherited: Inherited,
    name: str,
    split: Split,
    folder: RunFolder,
    number: int,
    parent: Tracker,
) -> Fold:
    result, latest = (folder.progress / str(number) / file for file in ("fold.ckpt", "latest.ckpt"))
    if not result.exists():
        logger.info("Fold %s", name)
        job = task.job
        data, recipe = job.data.with_split(split), job.new_model()
        with parent.child(f"fold-{name}", parent.config) as tracker:
            started, root = time.perf_counter(), folder.path / f"fold-{number}"
            job.trainers.fit(recipe, data, root, latest, loggers=tracker.loggers)
            seconds = time.perf_counter() - started
            task.after_fit(recipe, data)
            task.prepare(recipe, data, split.test)
            blocks, leak_free = split_blocks(data), inherited.leak_free(data)
            scored = task.score(recipe, data, split.test, blocks, leak_free)
            if tracker.loggers:
                task.log(tracker, scored.metrics(recipe.classes, job.seed), scored)

        if "model.ckpt" in folder.files:
            speed, content = None, recipe.cpu().content()
        else:
            some = data.slices.subset(split.test[:_TIMED_SLICES])
            speed, content = _slices_per_second(task, recipe, some), None
        Fold(scored, recipe.history, seconds, speed, content).save(result)
        latest.unlink(missing_ok=True)
    return Fold.load(result, task.scored)


def _slices_per_second(task: Task, recipe: Staged, slices: SliceSet) -> float:
    started = time.perf_counter()
    task.predict(recipe, replace(slices, cache=None))
    return len(slices) / (time.perf_counter() - started)


def _restored(job: Job, content: dict[str, Any]) -> Staged:
    """A fold's model. It is built from the config, whose classes the user has already trusted."""
    model = job.new_model()
    model.on_load_checkpoint(content)
    model.load_state_dict(content["state_dict"])
    return model.eval()


def _save_ensemble(
    ensemble: Staged, inherited: Inherited, splits: dict[str, Split], folder: RunFolder
) -> None:
    """Stage the checkpoint, and beside it the record of all that any fold learned from."""
    every = list(splits.values())
    train = np.unique(np.concatenate([split.train for split in every]))
    val = np.setdiff1d(np.concatenate([split.val for split in every]), train)
    data = inherited.data.with_split(replace(every[0], train=train, val=val))
    save_tensors(path := folder.staging / "model.ckpt", ensemble.content())
    save_seen(path, ensemble, remember(data, ensemble.refitted, inherited.seen))


def _finish(
    task: Task,
    inherited: Inherited,
    splits: dict[str, Split],
    folds: dict[str, Fold],
    folder: RunFolder,
    tracker: Tracker,
) -> dict[str, Any]:
    job, data, every = task.job, task.job.data, list(splits.values())
    scored = task.scored.pooled({name: fold.scored for name, fold in folds.items()})
    metrics, leak_notes = scored.metrics(data.class_names, job.seed), scored.leak_notes()
    tested = scored.predictions.index.to_numpy()
    has_both = "as_given" in metrics and metrics[task.overall[0]] is not None
    if has_both and _mostly_sound(every) and inherited.are_new(tested).all():
        scored.predictions.pop("leak_free")
        leak_notes = [
            f"On the {metrics['n_slices']:,} slices that look like none in another fold, "
            f"{task.in_words(metrics)}."
        ]
        strict = {key: metrics[key] for key in (*task.overall, "n_slices", "intervals")}
        metrics = scored.metrics(data.class_names, job.seed) | {"without_look_alikes": strict}
    speeds = [fold.slices_per_second for fold in folds.values() if fold.slices_per_second]
    metrics |= {
        "fit_seconds": float(np.median([fold.fit_seconds for fold in folds.values()])),
        "slices_per_second": float(np.median(speeds)) if speeds else None,
        "split": {name: split.summary for name, split in splits.items()},
        **task.audit(),
        "notes": [
            *_warnings(every),
            *inherited.notes(tested),
            *leak_notes,
            *skipped_notes(data.slices),
        ],
        "method": [
            *dict.fromkeys(note for split in every for note in split.routine_notes),
            *task.method([fold.scored.point for fold in folds.values()]),
        ],
    }
    fold_of_row = scored.predictions["fold"].reindex(range(len(data.slices)), fill_value="")
    parts = np.where(fold_of_row == "", "train", "test")
    blocks = split_blocks(data.with_split(every[0]))
    table = split_table(data, blocks, parts).assign(fold=fold_of_row)
    write_csv(folder.staging / "split.csv", table)
    histories = {name: fold.history for name, fold in folds.items()}
    return task.finish(folder, tracker, metrics, scored, histories)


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
