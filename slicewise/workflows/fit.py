"""`fit`: train one recipe, and score it on a held-out part."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_modules import FoldEnsemble
from lightning_modules.callbacks.feeding import serve
from lightning_modules.staged import Staged
from slicewise.runs.config import ConfigSource, load_config
from slicewise.runs.inherited import Inherited, Saved
from slicewise.runs.job import Job
from slicewise.runs.overlap import remember, save_seen
from slicewise.runs.results import content_digest, skipped_notes, split_table
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.scoring import split_blocks
from slicewise.runs.tasks import task_of
from slicewise.runs.tracking import Tracker
from slicewise_core import distributed
from slicewise_core.data.cache import digest
from slicewise_core.errors import SlicewiseError
from slicewise_core.files import write_csv


def fit(
    config: ConfigSource = (),
    source: str | Path | None = None,
    *,
    out: str | Path,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    ckpt_path: str | Path | None = None,
    init_from: str | Path | None = None,
    trust: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> dict[str, Any]:
    """Train a recipe, write its run folder, and return its metrics.

    Args:
        config: A recipe's name, a YAML file or its content; or a list of them.
        source: A folder or a manifest.
        out: The run folder.
        settings: Dotted keys and their values, such as `{"model.alpha": 0.8}`.
        overwrite: Replace a run that is in `out`.
        resume: Go on with the run that is in `out`.
        ckpt_path: A checkpoint whose training to go on with, on the same data.
        init_from: A checkpoint whose weights to start from, on any data.
        trust: Class paths of your own that these checkpoints may use.
        notes: Sentences to put above the score.
    """
    if ckpt_path and init_from:
        raise SlicewiseError("Give --ckpt_path to go on, or --init_from to start anew, not both.")
    given = ckpt_path or init_from
    start = Path(given).expanduser() if given else None
    earlier = Saved.open(start, trust) if start else None
    job = Job(load_config(config, source, settings))
    recipe = _recipe(job, earlier, goes_on=bool(ckpt_path))
    data, folder = job.data, RunFolder(out, "fit", overwrite, resume)
    task = task_of(job, recipe)

    with job.working_in(folder, start):
        split, record = data.split, job.record(recipe)
        task.check()
        inherited = Inherited(data, recipe, earlier)
        origin = content_digest(data.slices), digest(start.read_bytes()) if start else ""
        if not distributed.on_rank_zero(lambda: folder.begin(record, *origin)):
            return distributed.on_rank_zero(folder.metrics)
        with Tracker(job.tracking, record, folder.path, "fit") as tracker:
            latest = folder.progress / "latest.ckpt"
            trainer = job.trainers.fit(
                recipe, data, folder.path, latest, start if ckpt_path else None, tracker.loggers
            )
            task.after_fit(recipe, data)
            trainer.save_checkpoint(folder.staging / "model.ckpt", weights_only=True)
            task.prepare(recipe, data, split.test)

            def finish() -> dict[str, Any]:
                scored, metrics = None, dict.fromkeys(task.overall[:2])
                leaks: list[str] = []
                if len(split.test):
                    blocks, leak_free = split_blocks(data), inherited.leak_free(data)
                    scored = task.score(recipe, data, split.test, blocks, leak_free)
                    metrics = scored.metrics(recipe.classes, job.seed)
                    leaks = [*inherited.notes(split.test), *scored.leak_notes()]
                    _log_test_score(trainer, tracker, task.overall[0], metrics[task.overall[0]])
                caveats = [*task.fit_notes(data), *_caveats(recipe, earlier, init_from)]
                details = {
                    "classes": recipe.classes,
                    "validation": task.validation(recipe, data),
                    "split": split.summary,
                    **task.audit(),
                    "notes": [
                        *notes,
                        *split.warnings,
                        *leaks,
                        *skipped_notes(data.slices),
                        *caveats,
                    ],
                    "method": [
                        *split.routine_notes,
                        *task.method([getattr(recipe, "operating_point", None)]),
                    ],
                }
                seen = remember(data, recipe.refitted, inherited.seen)
                save_seen(folder.staging / "model.ckpt", recipe, seen)
                table = split_table(data, split_blocks(data), data.parts())
                write_csv(folder.staging / "split.csv", table)
                histories = {"": recipe.history}
                result = task.finish(folder, tracker, metrics | details, scored, histories)
                tracker.log_checkpoint(folder.path / "model.ckpt")
                return result

            return distributed.on_rank_zero(finish)


def _recipe(job: Job, earlier: Saved | None, goes_on: bool) -> Staged:
    """The config's recipe, with an earlier one's weights; or, if it names none, that one."""
    if earlier and isinstance(earlier.recipe, FoldEnsemble):
        raise SlicewiseError(
            "The checkpoint holds the models of several folds, and cannot be trained further. "
            "Start from the checkpoint of a `fit`."
        )
    if earlier and goes_on and not job.given.get("model"):
        serve(job.data, earlier.recipe)
        return job.with_optimizer(copy.deepcopy(earlier.recipe))
    recipe = job.new_model()
    try:
        if earlier and goes_on:
            recipe.load_state_dict(earlier.recipe.state_dict())
        elif earlier:
            recipe.start_from(earlier.recipe)
    except (RuntimeError, ValueError, KeyError, AttributeError) as error:
        raise SlicewiseError(
            "The checkpoint's weights do not fit this recipe. Use that run's config.yaml."
        ) from error
    return recipe


def _log_test_score(trainer: Trainer, tracker: Tracker, name: str, score: Any) -> None:
    """Tell the user's own loggers. The tracker decides for itself what W&B may know."""
    for each in trainer.loggers:
        if each not in tracker.loggers and score is not None:
            each.log_metrics({f"test_{name}": score}, trainer.global_step)
            each.save()


def _caveats(recipe: Staged, earlier: Saved | None, init_from: str | Path | None) -> list[str]:
    notes: list[str] = []
    if not earlier:
        return notes
    if not init_from and earlier.recipe.progress:
        if recipe.history == earlier.recipe.history:
            notes.append(
                "The checkpoint's training had finished, so no epoch was added. Raise its last "
                "stage's epochs, or start anew from its weights with --init_from."
            )
    elif not earlier.seen:
        notes.append(
            "The checkpoint has no model.seen beside it, so it cannot be checked whether its "
            "weights had seen the test slices."
        )
    return notes
