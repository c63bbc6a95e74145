"""`fit`: train one recipe, and score it on a held-out part."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from datamodules import SliceDataModule
from lightning_modules import Recipe
from slicewise.runs.config import ConfigSource, load_config
from slicewise.runs.job import Job
from slicewise.runs.model import Model, load
from slicewise.runs.overlap import Overlap, remember, save_seen
from slicewise.runs.results import (
    content_digest,
    finish_run,
    skipped_notes,
    split_table,
    validation_scores,
)
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.scoring import Scored, free_test_rows, split_blocks
from slicewise.runs.thresholds import negative_class_of, set_operating_point, threshold_notes
from slicewise.runs.tracking import Tracker
from slicewise_core import distributed
from slicewise_core.audit.audit import short_audit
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
    earlier = load(start, device="cpu", trust=trust) if start else None
    job = Job(load_config(config, source, settings))
    recipe = _recipe(job, earlier, goes_on=bool(ckpt_path))
    data, folder = job.data, RunFolder(out, "fit", overwrite, resume)

    with job.working_in(folder, start):
        split, record = data.split, job.record(recipe)
        negative_class_of(job)
        origin = content_digest(data.slices), digest(start.read_bytes()) if start else ""
        if not distributed.on_rank_zero(lambda: folder.begin(record, *origin)):
            return distributed.on_rank_zero(folder.metrics)
        with Tracker(job.tracking, record, folder.path, "fit") as tracker:
            latest = folder.progress / "latest.ckpt"
            trainer = job.trainers.fit(
                recipe, data, folder.path, latest, start if ckpt_path else None, tracker.loggers
            )
            set_operating_point(job, recipe, data)
            trainer.save_checkpoint(folder.staging / "model.ckpt", weights_only=True)
            features = data.features(recipe.extractors, split.test)

            def finish() -> dict[str, Any]:
                scored, metrics = None, {"accuracy": None, "balanced_accuracy": None}
                leaks: list[str] = []
                if len(split.test):
                    scored, leaks = _score(Model(recipe, job.device), data, features, earlier)
                    metrics = scored.metrics(recipe.classes, job.seed)
                    _log_test_accuracy(trainer, tracker, metrics["accuracy"])
                caveats = [*skipped_notes(data.slices), *_caveats(data, recipe, earlier, init_from)]
                details = {
                    "classes": recipe.classes,
                    "validation": validation_scores(recipe),
                    "split": split.summary,
                    "audit": short_audit(data.slices, data.grouping),
                    "notes": [*notes, *split.warnings, *leaks, *caveats],
                    "method": [
                        *split.routine_notes,
                        *threshold_notes(job, [recipe.operating_point]),
                    ],
                }
                seen = remember(data, recipe.refitted, earlier.seen if earlier else None)
                save_seen(folder.staging / "model.ckpt", recipe, seen)
                table = split_table(data, split_blocks(data), data.parts())
                write_csv(folder.staging / "split.csv", table)
                histories = {"": recipe.history}
                result = finish_run(
                    folder, tracker, metrics | details, scored, data.slices, histories
                )
                tracker.log_checkpoint(folder.path / "model.ckpt")
                return result

            return distributed.on_rank_zero(finish)


def _recipe(job: Job, earlier: Model | None, goes_on: bool) -> Recipe:
    """The config's recipe, with an earlier one's weights; or, if it names none, that one."""
    if earlier and goes_on and not job.given.get("model"):
        return job.with_optimizer(copy.deepcopy(earlier.recipe))
    recipe = job.new_model()
    try:
        if earlier and goes_on:
            recipe.load_state_dict(earlier.recipe.state_dict())
        elif earlier:
            recipe.start_from(earlier.recipe)
    except (RuntimeError, ValueError, KeyError) as error:
        raise SlicewiseError(
            "The checkpoint's weights do not fit this recipe. Use that run's config.yaml."
        ) from error
    return recipe


def _score(
    model: Model, data: SliceDataModule, features: Tensor, earlier: Model | None
) -> tuple[Scored, list[str]]:
    """Predict the test part, and say what it shares with this training or an earlier one."""
    rows, leak_free, notes = data.split.test, free_test_rows(data), []
    if earlier and earlier.seen:
        overlap = Overlap.find(earlier.seen, data, rows)
        notes = overlap.notes("the starting checkpoint's")
        leak_free = None if leak_free is None else leak_free & overlap.leak_free
    scored = Scored.of(model, data, rows, features, split_blocks(data), leak_free)
    return scored, [*notes, *scored.leak_notes()]


def _log_test_accuracy(trainer: Trainer, tracker: Tracker, accuracy: Any) -> None:
    """Tell the user's own loggers. The tracker decides for itself what W&B may know."""
    for each in trainer.loggers:
        if each not in tracker.loggers and accuracy is not None:
            each.log_metrics({"test_accuracy": accuracy}, trainer.global_step)
            each.save()


def _caveats(
    data: SliceDataModule, recipe: Recipe, earlier: Model | None, init_from: str | Path | None
) -> list[str]:
    notes = []
    if not len(data.split.val):
        notes.append("With no validation part, the probabilities are not calibrated.")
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
