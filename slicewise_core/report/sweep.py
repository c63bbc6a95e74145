"""The result of `slicewise sweep`, as a page."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from slicewise_core.files import write_text
from slicewise_core.report.page import render
from slicewise_core.report.plots import COLOURS, GREY, Plot, drawing

_TRIAL, _WINNER = COLOURS[:2]


def show(value: Any) -> str:
    """A setting's value, short enough for a table."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def write_sweep_report(
    path: Path,
    *,
    title: str,
    trials: pd.DataFrame,
    metric: str,
    lower_is_better: bool,
    log_scales: Mapping[str, bool],
    winner: dict[str, Any],
    notes: Sequence[str],
    scores: Sequence[str] = ("balanced_accuracy", "accuracy", "log_loss"),
) -> None:
    """Write one HTML file, which links to the winner's `best/report.html` beside it.

    Args:
        path: The file to write.
        title: The sweep's name.
        trials: A row per trial, the winner first, with the columns trial, state, seconds,
            error, and one for each score and each parameter.
        metric: The column that ranks them.
        lower_is_better: Whether it is a loss.
        log_scales: Each parameter's name, and whether it was searched on a log scale.
        winner: The content of the winner's metrics.json.
        notes: Sentences that qualify the scores, shown above them.
        scores: The columns of validation scores.
    """
    complete = trials[trials["state"] == "complete"]
    shown = trials.assign(**{key: trials[key].map(show) for key in log_scales})
    page = render(
        "sweep.html",
        title=title,
        notes=notes,
        metric=metric,
        scores=scores,
        parameters=list(log_scales),
        rows=shown.to_dict("records"),
        counts=trials["state"].value_counts().to_dict(),
        winner=winner,
        plots=[
            _progress(complete, metric, lower_is_better),
            *(_effect(complete, metric, key, log) for key, log in log_scales.items()),
        ],
    )
    write_text(path, page)


def _dots(axes: Axes, places: Any, scores: pd.Series) -> None:
    """A dot per trial; the first is the winner's."""
    axes.scatter(places[1:], scores.iloc[1:], s=18, color=_TRIAL, alpha=0.7, linewidths=0)
    axes.scatter(places[:1], scores.iloc[:1], s=45, color=_WINNER, marker="D", linewidths=0)
    if "accuracy" in str(scores.name):
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _axis_title(metric: str) -> str:
    return f"Validation {metric.replace('_', ' ')}"


def _progress(trials: pd.DataFrame, metric: str, lower_is_better: bool) -> Plot:
    plot = Plot("Progress", "Pruned and failed trials are left out.")
    plot.legend = [(_TRIAL, "Trial"), (_WINNER, "Winner"), (GREY, "Best so far")]
    in_order = trials.set_index("trial")[metric].sort_index()
    record = in_order.cummin() if lower_is_better else in_order.cummax()
    with drawing(plot, "Trial", _axis_title(metric), height=2.4) as axes:
        axes.step(record.index, record, where="post", color=GREY, zorder=1)
        _dots(axes, trials["trial"].to_numpy(), trials[metric])
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return plot


def _effect(trials: pd.DataFrame, metric: str, key: str, log: bool) -> Plot:
    plot, values = Plot(key), trials[key].tolist()
    with drawing(plot, "", _axis_title(metric), height=2.4) as axes:
        if all(type(value) in (int, float) for value in values):
            _dots(axes, np.array(values), trials[metric])
            if log and max(values) >= 10 * min(values) > 0:
                axes.set_xscale("log")
                axes.xaxis.set_minor_formatter(NullFormatter())
            return plot
        places, names = pd.factorize(pd.Series(map(show, values)), sort=True)
        _dots(axes, places, trials[metric])
        # Matplotlib is given only names that are short and plain; the page sets the others.
        labels = [f"#{number}" for number in range(1, len(names) + 1)]
        if all(re.fullmatch(r"[\w.-]{1,8}", name, re.ASCII) for name in names):
            labels = list(names)
        else:
            plot.caption = "; ".join(map(": ".join, zip(labels, names, strict=True)))
        axes.set_xticks(range(len(names)), labels)
        axes.set_xlim(-0.5, len(names) - 0.5)
    return plot
