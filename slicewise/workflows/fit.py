"""`fit`: train one recipe, and score it on a held-out part."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from datamodules import SliceDataModule
from lightning_modules import Recipe
from slicewise.runs.config import ConfigSource, load_config
from slicewise.runs.job import Job
from slicewise.runs.model import Model, load
from slicewise.runs.overlap import remember, was_seen
from slicewise.runs.results import (
    HISTORY_COLUMNS,
    Scored,
    skipped_notes,
    split_table,
    write_results,
)
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.tracking import Tracker
from slicewise_core import distributed
from slicewise_core.audit.audit import short_audit
from slicewise_core.data.cache import digest
from slicewise_core.errors import SlicewiseError
from slicewise_core.estimators.validation import balanced_accuracy
from slicewise_core.files import write_csv


def fit(
    config: ConfigSource,
    source: str | Path | None = None,
    *,
    out: str | Path,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    init_from: str | Path | None = None,
    trust: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> dict[str, Any]:
    """Write a run folder, and return its metrics.

    Args:
        config: A recipe's name, a YAML file or its content; or a list of them.
        source: A folder or a manifest.
        out: The run folder.
        settings: Dotted keys and their values, such as `{"model.alpha": 0.8}`.
        overwrite: Replace a run that is in `out`.
        resume: Go on with the run that is in `out`.
        init_from: A checkpoint whose weights to start from.
        trust: Class paths of your own that this checkpoint may use.
        notes: Sentences to put above the score.
    """
    job = Job(load_config(config, source, settings))
    data, recipe = job.data, job.new_model()
    earlier = _start_from(recipe, init_from, trust) if init_from else None
    folder = RunFolder(out, overwrite, resume, inputs=(data.source, init_from))
    job.start(folder)
    split, record = data.split, job.record(recipe)
    if not distributed.on_rank_zero(lambda: folder.begin(record, content_digest(data))):
        return distributed.on_rank_zero(lambda: read_metrics(folder.path))

    with Tracker(job.tracking, record, folder.path, "fit") as tracker:
        recipe.learn(data, job.trainers.training(folder.progress, tracker.loggers))
        model = Model(recipe, data.read, remember(data, recipe.refitted, earlier), job.device)
        features = recipe.features_of(data)

        def finish() -> dict[str, Any]:
            scored, metrics = None, {"accuracy": None, "balanced_accuracy": None}
            if len(split.test):
                scored = Scored.of(model, data.slices, split.test, features, data.grouping.groups)
                metrics = scored.metrics(recipe.classes, job.seed)
            details = {
                "classes": recipe.classes,
                "validation": validation_scores(recipe, data),
                "split": split.summary,
                "audit": short_audit(data.slices, data.grouping),
                "notes": [
                    *notes,
                    *split.notes,
                    *skipped_notes(data.slices),
                    *_caveats(data, earlier),
                ],
            }
            model.save(folder.staging / "model.ckpt")
            table = split_table(data.slices, data.grouping.groups, data.parts())
            write_csv(folder.staging / "split.csv", table)
            write_results(
                folder.staging,
                title=folder.path.absolute().name,
                metrics=metrics | details,
                scored=scored,
                slices=data.slices,
                history=pd.DataFrame(recipe.history, columns=HISTORY_COLUMNS).assign(fold=""),
                config=record,
            )
            folder.publish()
            tracker.log_results(metrics | details, scored, data.slices)
            tracker.log_checkpoint(folder.path / "model.ckpt")
            return metrics | details

        return distributed.on_rank_zero(finish)


def content_digest(data: SliceDataModule) -> str:
    columns = ["key", "label", "subject", "split", "fold"]
    return digest(data.slices.table[columns].to_csv(index=False))


def read_metrics(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "metrics.json").read_text(encoding="utf-8"))


def validation_scores(recipe: Recipe, data: SliceDataModule) -> dict[str, float]:
    """What settings are chosen by: scores on the validation part, before any refit on it."""
    if not len(data.split.val):
        return {}
    scores, labels = recipe.held_out_scores.cpu(), data.labels[data.split.val]
    truth, predicted = labels.numpy(), scores.argmax(1).numpy()
    return {
        "accuracy": float((truth == predicted).mean()),
        "balanced_accuracy": balanced_accuracy(truth, predicted),
        "log_loss": float(torch.nn.functional.cross_entropy(scores / recipe.temperature, labels)),
    }


def _start_from(recipe: Recipe, checkpoint: str | Path, trust: Sequence[str]) -> Model:
    earlier = load(checkpoint, device="cpu", trust=trust)
    try:
        recipe.start_from(earlier.recipe)
    except (RuntimeError, ValueError) as error:
        raise SlicewiseError(
            f"The weights in {checkpoint} do not fit this recipe. Use that run's config.yaml."
        ) from error
    return earlier


def _caveats(data: SliceDataModule, earlier: Model | None) -> list[str]:
    notes = []
    if not len(data.split.val):
        notes.append("With no validation part, the probabilities are not calibrated.")
    if earlier and (leaked := was_seen(earlier, data)[data.split.test].sum()):
        notes.append(
            f"The weights that training started from had seen {leaked:,} of the "
            f"{len(data.split.test):,} test slices, which flatters the score."
        )
    return notes
