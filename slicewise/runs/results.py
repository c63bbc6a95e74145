"""Scored predictions, and the files that are made of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor
from torch.nn.functional import cross_entropy

from lightning_modules import Recipe
from slicewise.runs.config import Config, to_yaml
from slicewise.runs.model import Model
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.tracking import Tracker
from slicewise_core.data.cache import digest
from slicewise_core.data.slices import SliceSet
from slicewise_core.estimators.accuracy import balanced_accuracy
from slicewise_core.evaluation.metrics import OVERALL, evaluate, pool_subjects
from slicewise_core.evaluation.outcomes import probability_columns
from slicewise_core.files import write_csv, write_json, write_text
from slicewise_core.report.page import render
from slicewise_core.report.run import write_run_report


@dataclass
class Scored:
    """Predictions with their labels, indexed by the rows of a `SliceSet`."""

    predictions: pd.DataFrame
    members: dict[str, pd.DataFrame] = field(default_factory=dict)

    @classmethod
    def of(
        cls, model: Model, slices: SliceSet, rows: np.ndarray, features: Tensor, groups: np.ndarray
    ) -> Self:
        """Predict `rows`, given their features and the groups of all the slices."""
        chosen = slices.subset(rows)
        truth = chosen.table[["label", "subject"]].assign(group=groups[rows])
        members = model.predict_members(chosen, features)
        return cls(
            model.predict_slices(chosen, features).join(truth).set_axis(rows),
            {name: table.join(truth).set_axis(rows) for name, table in members.items()},
        )

    @classmethod
    def pooled(cls, folds: dict[str, Self]) -> Self:
        members = next(iter(folds.values())).members
        return cls(
            pd.concat(
                each.predictions.assign(fold=name) for name, each in folds.items()
            ).sort_index(),
            {name: pd.concat(each.members[name] for each in folds.values()) for name in members},
        )

    def metrics(self, classes: Sequence[str], seed: int) -> dict[str, Any]:
        metrics = evaluate(self.predictions.reset_index(drop=True), classes, seed)
        for name, table in self.members.items():
            scores = evaluate(table.sort_index().reset_index(drop=True), classes, seed)
            kept = {key: scores[key] for key in (*OVERALL, "per_class", "intervals")}
            metrics.setdefault("members", {})[name] = kept
        return metrics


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
        metrics: The scores, with `classes`, `notes` and `audit`.
        scored: The predictions, or `None` with no test part.
        slices: The slices that the predictions' index counts.
        histories: Each fold's `Recipe.history`, or a lone model's under "".
    """
    metrics = metrics | {"run": folder.origin}
    rows = [(fold, *row) for fold, history in histories.items() for row in history]
    history = pd.DataFrame(rows, columns=["fold", "stage", "epoch", "metric", "value"])
    title = folder.path.absolute().name
    _write(folder.staging, title, metrics, scored, slices, history, tracker.config)
    folder.publish()
    tracker.log_results(metrics, scored and scored.predictions, slices)
    return metrics


def _write(
    folder: Path,
    title: str,
    metrics: dict[str, Any],
    scored: Scored | None,
    slices: SliceSet,
    history: pd.DataFrame,
    config: Config,
) -> None:
    classes, notes, findings = metrics["classes"], metrics["notes"], metrics["audit"]["findings"]
    write_text(folder / "config.yaml", to_yaml(config))
    if scored is None:
        columns = ["path", "slice", "prediction", *probability_columns(classes), "label"]
        write_csv(folder / "predictions.csv", pd.DataFrame(columns=columns))
        page = render("unscored.html", title=title, notes=notes, findings=findings)
        write_text(folder / "report.html", page)
    else:
        rows = scored.predictions.index.to_numpy()
        predictions = scored.predictions.reset_index(drop=True)
        write_csv(folder / "predictions.csv", predictions)
        if "subjects" in metrics:
            write_csv(folder / "subjects.csv", pool_subjects(predictions, classes))
        write_run_report(
            folder / "report.html",
            title=title,
            metrics=metrics,
            predictions=predictions,
            classes=classes,
            thumbnails=lambda places: slices.pixels(rows[places]),
            notes=notes,
            findings=findings,
            history=history,
            config=to_yaml(config),
        )
    write_json(folder / "metrics.json", metrics)


def split_table(
    slices: SliceSet, groups: np.ndarray, parts: np.ndarray | pd.Series
) -> pd.DataFrame:
    """The content of split.csv."""
    table = slices.table[["path", "label"]].assign(group=groups, split=parts)
    return table.join(slices.table["slice"]) if slices.table["is_volume"].any() else table


def validation_scores(recipe: Recipe) -> dict[str, float]:
    """Return what settings are chosen by: scores on the validation part, before any refit on it."""
    if not recipe.held_out:
        return {}
    scores, labels = recipe.held_out["scores"].cpu(), recipe.held_out["labels"].cpu()
    truth, predicted = labels.numpy(), scores.argmax(1).numpy()
    return {
        "accuracy": float((truth == predicted).mean()),
        "balanced_accuracy": balanced_accuracy(truth, predicted),
        "log_loss": float(cross_entropy(scores / recipe.temperature, labels)),
    }


def content_digest(slices: SliceSet) -> str:
    """Digest all that a source says of its slices, their pixels included."""
    return digest(slices.table[["key", "label", "subject", "split", "fold"]].to_csv(index=False))


def skipped_notes(slices: SliceSet) -> list[str]:
    return [f"Unreadable files left out: {len(slices.failures):,}."] if slices.failures else []
