"""A run's results, and the files that are made of them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch.nn.functional import cross_entropy

from datamodules import SliceDataModule
from lightning_modules import Recipe
from slicewise.runs.config import to_yaml
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.scoring import Scored
from slicewise.runs.tracking import Tracker
from slicewise_core.data.cache import digest
from slicewise_core.data.slices import SliceSet
from slicewise_core.estimators.accuracy import balanced_accuracy
from slicewise_core.evaluation.metrics import pool_subjects
from slicewise_core.evaluation.outcomes import probability_columns
from slicewise_core.files import write_csv, write_json, write_text
from slicewise_core.report.exports import list_exports
from slicewise_core.report.run import write_run_report, write_unscored_report


def finish_run(
    folder: RunFolder,
    tracker: Tracker,
    metrics: dict[str, Any],
    scored: Scored | None,
    slices: SliceSet,
    histories: Mapping[str, Sequence[tuple[str, int, str, float]]],
) -> dict[str, Any]:
    """Write a run's results, put them in place, log them, and return the metrics as written.

    Args:
        folder: The run's folder. What else the run writes is staged there already.
        tracker: Has the run's config, and gets its scores.
        metrics: The scores, with `classes`, `audit`, warnings as `notes`, routine sentences as
            `method`, and perhaps `about`.
        scored: The predictions, or `None` with no test part.
        slices: The slices that the predictions' index counts.
        histories: Each fold's `Recipe.history`, or a lone model's under "".
    """
    metrics = metrics | {"row": "volume" if slices.options.volumes else "slice"}
    staging, config = folder.staging, to_yaml(tracker.config)
    write_text(staging / "config.yaml", config)
    _write_predictions(staging, scored, metrics)
    page = {
        "title": folder.path.absolute().name,
        "metrics": metrics,
        "findings": metrics["audit"]["findings"],
        "exports": staging,
        **{name: metrics.get(name) for name in ("notes", "method", "about")},
    }
    if scored is None or (headline := scored.headline).empty:
        write_unscored_report(staging / "report.html", **page)
    else:
        rows = [(fold, *row) for fold, history in histories.items() for row in history]
        write_run_report(
            staging / "report.html",
            predictions=headline.reset_index(drop=True),
            classes=metrics["classes"],
            thumbnails=lambda places: slices.pixels(headline.index[places]),
            history=pd.DataFrame(rows, columns=["fold", "stage", "epoch", "metric", "value"]),
            config=config,
            **page,
        )
    metrics = metrics | {"run": folder.origin, "exports": list_exports(staging)}
    write_json(staging / "metrics.json", metrics)
    folder.publish()
    tracker.log_results(metrics, scored and scored.headline, slices)
    return metrics


def _write_predictions(folder: Path, scored: Scored | None, metrics: dict[str, Any]) -> None:
    classes = metrics["classes"]
    if scored is None:
        columns = ["path", "slice", "prediction", *probability_columns(classes), "label"]
        return write_csv(folder / "predictions.csv", pd.DataFrame(columns=columns))
    write_csv(folder / "predictions.csv", scored.predictions)
    if "subjects" in metrics.get("as_given", metrics):
        write_csv(
            folder / "subjects.csv",
            pool_subjects(scored.predictions, classes, scored.negative_class),
        )


def split_table(
    data: SliceDataModule, blocks: np.ndarray, parts: np.ndarray | pd.Series
) -> pd.DataFrame:
    """The content of split.csv."""
    rows = data.slices.table
    table = rows[["path", "label"]].assign(group=data.grouping.groups, split=parts)
    return (table.join(rows["slice"]) if rows["is_volume"].any() else table).assign(block=blocks)


def validation_scores(recipe: Recipe) -> dict[str, float]:
    """Return what settings are chosen by: scores on the validation part, before any refit on it."""
    if not recipe.held_out:
        return {}
    scores, labels = (
        recipe.held_out["scores"].cpu() / recipe.temperature,
        recipe.held_out["labels"].cpu(),
    )
    if recipe.fusion:
        scores = recipe.held_out["probabilities"].log()
    truth, predicted = labels.numpy(), scores.argmax(1).numpy()
    return {
        "accuracy": float((truth == predicted).mean()),
        "balanced_accuracy": balanced_accuracy(truth, predicted),
        "log_loss": float(cross_entropy(scores, labels)),
    }


def content_digest(slices: SliceSet) -> str:
    """Digest all that a source says of its slices, their pixels included."""
    return digest(slices.table[["key", "label", "subject", "split", "fold"]].to_csv(index=False))


def skipped_notes(slices: SliceSet) -> list[str]:
    return [f"Unreadable files left out: {len(slices.failures):,}."] if slices.failures else []
