"""A run report's figures and tables as files of their own."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slicewise_core.files import write_csv, write_text
from slicewise_core.report.page import render
from slicewise_core.report.plots import Plot
from slicewise_core.report.tables import run_tables

EXPORT_FOLDERS = ("figures", "tables")


def write_exports(folder: Path, metrics: dict[str, Any], plots: Sequence[Plot]) -> None:
    """Write `figures/*.svg` and `tables/*.csv`. The page's plots are not drawn again."""
    figures, tables = (folder / name for name in EXPORT_FOLDERS)
    for plot in plots:
        name = re.sub(r"\W+", "_", plot.title.lower()).strip("_")
        _write_svg(figures / f"{name}.svg", "figure.svg", plot=plot)
    for unit, scores in (("slices", metrics), ("subjects", metrics.get("subjects", {}))):
        if "confusion" in scores:
            _write_svg(figures / f"{unit}_confusion.svg", "confusion.svg", scores=scores)
    for name, table in run_tables(metrics).items():
        write_csv(tables / f"{name}.csv", table)


def _write_svg(path: Path, template: str, **context: Any) -> None:
    # XML forbids most control characters, even escaped, and a class name may hold one.
    write_text(path, re.sub(r"[\x00-\x08\x0b-\x1f]", " ", render(template, **context)))
