"""A run's report.html."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from slicewise_core.audit.probes import is_shortcut
from slicewise_core.evaluation.outcomes import Outcomes
from slicewise_core.evaluation.subjects import judged, pool_subjects
from slicewise_core.files import write_text
from slicewise_core.report.cautions import baselines, cautions, describe_pooling
from slicewise_core.report.exports import write_exports
from slicewise_core.report.page import render, thumbnail_uri
from slicewise_core.report.plots import coverage_plot, reliability_plot, roc_plot, training_plots
from slicewise_core.report.tables import by_inputs

MISTAKES_SHOWN = 12
_MISTAKES_PER_GROUP = 2

Thumbnails = Callable[[np.ndarray], np.ndarray]


def write_run_report(
    path: Path,
    *,
    title: str,
    metrics: dict[str, Any],
    predictions: pd.DataFrame,
    classes: Sequence[str],
    thumbnails: Thumbnails,
    notes: Sequence[str],
    findings: Sequence[str],
    history: pd.DataFrame,
    config: str,
    about: Mapping[str, str] | None = None,
    method: Sequence[str] = (),
    exports: Path | None = None,
) -> None:
    """Write one HTML file that needs no network and no script.

    Args:
        path: The file to write.
        title: The page's heading.
        metrics: What `evaluate` gave for `predictions`. It may also hold "audit", "members" (scores
            by name), and "as_given" (the metrics with the leak that `predictions` are free of).
        predictions: The scored predictions.
        classes: The model's classes.
        thumbnails: Maps row positions in `predictions` to (N, 1, H, W) uint8 pixels.
        notes: Warnings that qualify the score, shown above it after those of `cautions`.
        findings: Sentences from the data audit.
        history: The columns fold, stage, epoch, metric and value; it may be empty.
        config: The run's settings as YAML.
        about: What was scored, such as {"Model": ..., "Data": ...}, shown under the heading.
        method: Routine sentences, such as how the split was made, shown under the scores.
        exports: A folder in which to write `figures/*.svg` and `tables/*.csv` too.
    """
    outcomes = Outcomes.from_table(predictions, classes)
    plots = [
        roc_plot(outcomes, classes, metrics["per_class"]),
        reliability_plot(outcomes),
        coverage_plot(outcomes),
    ]
    subject_plots, training = [], training_plots(history)
    if (subjects := metrics.get("subjects", {})).get("roc_auc") is not None:
        table = judged(pool_subjects(predictions, classes, subjects.get("negative_class")))
        pooled = Outcomes.from_table(table, classes)
        heading = f"ROC curves by {'group' if subjects['n_inferred'] else 'subject'}"
        subject_plots = [roc_plot(pooled, classes, subjects["per_class"], heading)]
    page = render(
        "run.html",
        title=title,
        about=about or {},
        metrics=metrics,
        classes=classes,
        notes=list(dict.fromkeys([*cautions(metrics), *notes])),
        method=method,
        row=metrics.get("row", "slice"),
        pooling=describe_pooling(metrics),
        inputs=by_inputs(metrics),
        findings=findings,
        baselines=[(name, score, is_shortcut(score)) for name, score in baselines(metrics).items()],
        plots=plots,
        subject_plots=subject_plots,
        training=training,
        n_mistakes=int((~outcomes.correct).sum()),
        mistakes=_worst_mistakes(predictions, outcomes, thumbnails),
        config=config,
    )
    write_text(path, page)
    if exports is not None:
        write_exports(exports, metrics, [*plots, *subject_plots], training)


def write_unscored_report(
    path: Path, *, metrics: dict[str, Any], notes: Sequence[str], exports: Path, **page: Any
) -> None:
    """Write the page of a run that has no test part, or no test slice that is free of leaks.

    The arguments are those of `write_run_report` that need no predictions.
    """
    notes = [*cautions(metrics), *notes]
    write_text(path, render("unscored.html", metrics=metrics, notes=notes, **page))
    write_exports(exports, metrics)


def _worst_mistakes(
    predictions: pd.DataFrame, outcomes: Outcomes, thumbnails: Thumbnails
) -> list[dict[str, Any]]:
    wrong = np.flatnonzero(~outcomes.correct)
    if len(wrong) == 0:
        return []
    wrong = wrong[np.argsort(-outcomes.confidence[wrong], kind="stable")]
    # One patient's neighbouring slices would otherwise fill the gallery.
    repeats = pd.Series(wrong).groupby(outcomes.groups[wrong]).cumcount().to_numpy()
    chosen = np.argsort(repeats >= _MISTAKES_PER_GROUP, kind="stable")[:MISTAKES_SHOWN]
    rows = wrong[np.sort(chosen)]
    in_volume = predictions["path"].isin(predictions["path"][predictions["slice"] > 0])
    shown = predictions.iloc[rows].assign(
        confidence=outcomes.confidence[rows],
        in_volume=in_volume.to_numpy()[rows],
        uri=[thumbnail_uri(pixels) for pixels in thumbnails(rows)],
    )
    return [row.to_dict() for _, row in shown.iterrows()]
