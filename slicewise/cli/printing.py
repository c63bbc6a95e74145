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
    from slicewise_core import distributed

    if distributed.rank():
        return
    for note in metrics["notes"]:
        print(note)
    subjects = metrics.get("subjects", {})
    parts = {
        "slices": metrics,
        "unseen slices": metrics.get("unseen"),
        "groups" if subjects.get("n_inferred") else "subjects": subjects,
    }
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
    if rows:
        print_table(
            ("Scored on", "Accuracy (95% interval)", "Balanced accuracy", "Majority class"), rows
        )
    elif validation := metrics.get("validation"):
        print(f"No test part. Validation accuracy: {with_interval(validation['accuracy'], None)}")
    print(f"Report: {Path(out, 'report.html')}")
