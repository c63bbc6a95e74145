"""Results in the terminal. Users' text is printed as it is, never as markup."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def with_interval(value: float, interval: Sequence[float] | None) -> str:
    from slicewise_core.report.page import percent

    limits = f" ({percent(interval[0])} to {percent(interval[1])})" if interval else ""
    return percent(value) + limits


def print_run(metrics: dict[str, Any], out: str | Path) -> None:
    """Print a run's warnings, then its scores, then how they were made."""
    from slicewise_core import distributed
    from slicewise_core.report.cautions import cautions, describe_pooling

    if distributed.rank():
        return
    if "dice" in metrics:
        print_outline_scores(metrics)
        return print(f"Report: {Path(out, 'report.html')}")
    for line in (*cautions(metrics), *metrics["notes"]):
        print(line)
    for name, text in metrics.get("about", {}).items():
        print(f"{name}: {text}")
    subjects, as_given = metrics.get("subjects", {}), metrics.get("as_given")
    rows = f"{metrics.get('row', 'slice')}s"
    units = {rows: metrics, "groups" if subjects.get("n_inferred") else "subjects": subjects}
    clear = " without the leak" if as_given else ""
    parts = {f"{name}{clear}": part for name, part in units.items()}
    if metrics["accuracy"] is not None:
        _print_scores(parts | {f"{rows} as given": as_given})
        _print_inputs(metrics)
        _print_operating_point(units)
    elif as_given:
        leaky = with_interval(as_given["accuracy"], None)
        print(f"With the leak, accuracy is {leaky}. That need not hold on new patients.")
    elif validation := metrics.get("validation"):
        print(f"No test part. Validation accuracy: {with_interval(validation['accuracy'], None)}")
    for line in filter(
        None, (subjects.get("note"), describe_pooling(metrics), *metrics.get("method", ()))
    ):
        print(line)
    print(f"Report: {Path(out, 'report.html')}")


def print_outline_scores(metrics: dict[str, Any]) -> None:
    """Print the same of a set of outlines."""
    from slicewise_core.report.outlines import score_rows
    from slicewise_core.report.page import decimal

    for line in (*metrics["notes"], *map(": ".join, metrics.get("about", {}).items())):
        print(line)
    if "n_slices" in metrics:
        print_table(("Score", "Value (95% interval)", "Over"), score_rows(metrics))
    if as_given := metrics.get("as_given"):
        leaky = decimal(as_given["dice"])
        print(f"With the leak, the mean Dice is {leaky}. That need not hold on new patients.")
    elif "n_slices" not in metrics and (validation := metrics.get("validation")):
        print(f"No test part. Mean validation Dice: {decimal(validation.get('dice'))}")
    for line in metrics["method"]:
        print(line)


def _print_scores(parts: dict[str, Any]) -> None:
    rows = [
        (
            f"{part.get('n_subjects') or part['n_slices']:,} {name}",
            *(
                with_interval(part[key], part["intervals"][key])
                for key in ("accuracy", "balanced_accuracy")
            ),
            with_interval(part["majority"]["accuracy"], None),
        )
        for name, part in parts.items()
        if part and part["accuracy"] is not None
    ]
    headings = "Scored on", "Accuracy (95% interval)", "Balanced accuracy", "Majority class"
    print_table(headings, rows)


def _print_inputs(metrics: dict[str, Any]) -> None:
    from slicewise_core.report.page import decimal
    from slicewise_core.report.tables import by_inputs

    key = "balanced_accuracy"
    rows = [
        (name, with_interval(part[key], part["intervals"][key]), decimal(part["roc_auc"]))
        for name, part in by_inputs(metrics).items()
    ]
    if rows:
        print_table(("Inputs", "Balanced accuracy", "ROC AUC"), rows)


def _print_operating_point(units: dict[str, Any]) -> None:
    points = {name: part.get("operating_point") for name, part in units.items()}
    if not (point := next(iter(points.values()))):
        return
    print(
        f"At a threshold set on validation data for {100 * point['level']:g}% {point['target']}, "
        f"with {point['negative_class']!r} as negative:"
    )
    keys = "sensitivity", "specificity"
    rows = [
        (name, *(with_interval(each[key], each["intervals"][key]) for key in keys))
        for name, each in points.items()
        if each
    ]
    print_table(("Scored on", "Sensitivity", "Specificity"), rows)
