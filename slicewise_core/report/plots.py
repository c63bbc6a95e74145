"""The run report's plots.

Names that come from users never reach matplotlib, which would read `$x$` as maths, hide `_x` and
lack most scripts' glyphs: titles and legends are returned as text, for the page to set.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from slicewise_core.evaluation.calibration import coverage_curve, reliability_bins
from slicewise_core.evaluation.outcomes import Outcomes
from slicewise_core.evaluation.ranking import FALSE_ALARMS, roc_curve
from slicewise_core.report.page import data_uri, decimal, figure_svg, percent

# The Okabe-Ito colours, which stay distinct to colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
GREY = "#b9c1cb"
_INK = "#586474"
_STYLE = {
    "font.size": 9,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "axes.edgecolor": GREY,
    "axes.labelcolor": _INK,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.color": "#edf0f3",
    "xtick.color": _INK,
    "ytick.color": _INK,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_UNIT_RANGE = (-0.03, 1.03)


@dataclass
class Plot:
    title: str
    caption: str = ""
    legend: list[tuple[str, str]] = field(default_factory=list)  # (colour, text)
    svg: str = ""
    width: float = 0  # in points, as is the height
    height: float = 0

    @property
    def uri(self) -> str:
        return data_uri("image/svg+xml", io.BytesIO(self.svg.encode()))


@contextmanager
def drawing(plot: Plot, x_label: str, y_label: str, height: float = 3.0) -> Iterator[Axes]:
    """Yield axes whose picture becomes `plot.svg`. Fixed margins spare a slow layout pass."""
    with matplotlib.style.context(_STYLE, after_reset=True):
        figure = Figure(figsize=(3.4, height))
        axes = figure.add_axes((0.18, 0.42 / height, 0.78, 1 - 0.52 / height))
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.locator_params(nbins=5, steps=[1, 2, 2.5, 5, 10])
        yield axes
        plot.svg = figure_svg(figure)
        plot.width, plot.height = (72 * figure.get_size_inches()).round(1).tolist()


def _in_percent(axes: Axes) -> None:
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _diagonal(axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1)
    axes.set(xlim=_UNIT_RANGE, ylim=_UNIT_RANGE)
    _in_percent(axes)


def roc_plot(
    outcomes: Outcomes, classes: Sequence[str], per_class: dict[str, Any], title: str = "ROC curves"
) -> Plot:
    """Each class against the rest. Where colours run out, the weakest classes get them."""
    plot = Plot(title, "Each class against the rest. The dashed line is chance.")
    areas = {k: per_class[name]["roc_auc"] for k, name in enumerate(classes)}
    drawn = [k for k, area in areas.items() if area is not None]
    coloured = sorted(sorted(drawn, key=areas.__getitem__)[: len(COLOURS)])
    colours = dict(zip(coloured, COLOURS, strict=False))
    plot.legend = [(colours[k], f"{classes[k]} (AUC {decimal(areas[k])})") for k in coloured]
    if len(drawn) > len(coloured):
        plot.legend.append((GREY, f"{len(drawn) - len(coloured)} more, with higher AUC"))
    if len(outcomes.rows_by_fold) > 1:
        plot.caption += " Each curve is the mean of the folds' curves."
    if not drawn:
        plot.caption = "There are no curves, because no model scored slices of two classes."
    with drawing(plot, "False alarms (1 − specificity)", "Recall") as axes:
        _diagonal(axes)
        for k in drawn:
            style = {"color": colours[k], "zorder": 3} if k in colours else {"color": GREY}
            axes.plot([0, *FALSE_ALARMS], [0, *roc_curve(outcomes, k)], linewidth=1.3, **style)
    return plot


def reliability_plot(outcomes: Outcomes) -> Plot:
    plot = Plot(
        "Reliability diagram",
        "Slices binned by confidence; larger dots hold more. "
        "Below the dashed line the model is too sure.",
    )
    bins = reliability_bins(outcomes.confidence, outcomes.correct)
    with drawing(plot, "Confidence", "Accuracy") as axes:
        _diagonal(axes)
        axes.plot(bins.confidence, bins.accuracy, color=COLOURS[0], linewidth=1, alpha=0.4)
        areas = 6 + 130 * bins.size / bins.size.max()
        axes.scatter(bins.confidence, bins.accuracy, areas, color=COLOURS[0], clip_on=False)
    return plot


def coverage_plot(outcomes: Outcomes) -> Plot:
    kept, accuracy = coverage_curve(outcomes.confidence, outcomes.correct)
    example = np.abs(kept - 0.8).argmin()
    plot = Plot(
        "Accuracy against the share kept",
        f"With the least sure slices set aside, the {kept[example]:.0%} that remain "
        f"score {percent(accuracy[example])}.",
    )
    if kept[example] == 1:
        plot.caption = "Too many slices are equally sure to set the least sure aside."
    shown = kept >= 0.05  # a handful of slices would set the scale with noise
    with drawing(plot, "Share of slices kept", "Accuracy") as axes:
        axes.plot(kept[shown], accuracy[shown], color=COLOURS[0])
        axes.plot(kept[example], accuracy[example], "o", color=COLOURS[0])
        span = max(1 - accuracy[shown].min(), 0.04)
        axes.set(xlim=_UNIT_RANGE, ylim=(1 - 1.1 * span, 1 + 0.04 * span))
        axes.locator_params(axis="y", steps=[1, 2, 5, 10])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return plot


def training_plots(history: pd.DataFrame) -> list[Plot]:
    """One plot per stage and quantity, in which `val_loss` joins `loss` and each fold is a line."""
    if history.empty:
        return []
    history = history.reset_index(drop=True)
    quantities = history["metric"].str.replace(r"^(train|val)[_/]|[_/]epoch$", "", regex=True)
    return [
        _training_plot(f"{stage}: {quantity}".replace("_", " "), curves)
        for (stage, quantity), curves in history.groupby(["stage", quantities], sort=False)
    ]


def _training_plot(title: str, curves: pd.DataFrame) -> Plot:
    several_folds = curves["fold"].nunique() > 1
    plot = Plot(title, "One line per fold." if several_folds else "")
    with drawing(plot, "Epoch", "", height=2.1) as axes:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        for metric, lines in curves.groupby("metric", sort=False):
            validation = str(metric).startswith(("val_", "val/"))
            colour = COLOURS[validation]
            plot.legend.append((colour, "validation" if validation else "training"))
            for _, line in lines.groupby("fold", dropna=False):
                axes.plot(
                    line["epoch"].to_numpy(),
                    line["value"].to_numpy(),
                    color=colour,
                    linewidth=0.9 if several_folds else 1.5,
                    marker="." if len(line) < 10 else "",
                )
    return plot
