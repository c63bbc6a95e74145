"""Scored predictions, and the files that are made of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from slicewise.runs.config import Config, to_yaml
from slicewise.runs.model import Model
from slicewise_core.data.slices import SliceSet
from slicewise_core.evaluation.metrics import OVERALL, evaluate, pool_subjects
from slicewise_core.evaluation.outcomes import probability_columns
from slicewise_core.files import write_csv, write_json, write_text
from slicewise_core.report.page import render
from slicewise_core.report.run import write_run_report

HISTORY_COLUMNS = ["stage", "epoch", "metric", "value"]


@dataclass
class Scored:
    """Predictions with their labels, indexed by the rows of a `SliceSet`."""

    predictions: pd.DataFrame
    members: dict[str, pd.DataFrame] = field(default_factory=dict)

    @classmethod
    def of(
        cls, model: Model, slices: SliceSet, rows: np.ndarray, features: Tensor, groups: np.ndarray
    ) -> Self:
        """Predict `rows`, given the features and groups of all the slices."""
        chosen = slices.subset(rows)
        truth = chosen.table[["label", "subject"]].assign(group=groups[rows])
        members = model.predict_members(chosen, features[rows])
        return cls(
            model.predict_slices(chosen, features[rows]).join(truth).set_axis(rows),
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


def write_results(
    folder: Path,
    *,
    title: str,
    metrics: dict[str, Any],
    scored: Scored | None,
    slices: SliceSet,
    history: pd.DataFrame,
    config: Config,
) -> None:
    """Write config.yaml, the predictions, report.html and metrics.json.

    `metrics` holds `classes`, `notes` and `audit` beside the scores. With no test part, `scored`
    is None and the files say so.
    """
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


def skipped_notes(slices: SliceSet) -> list[str]:
    return [f"Unreadable files left out: {len(slices.failures):,}."] if slices.failures else []
