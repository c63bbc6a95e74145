"""A run report's figures and tables as files of their own."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slicewise_core.files import write_csv, write_text
from slicewise_core.report.page import render
from slicewise_core.report.tables import run_tables

if TYPE_CHECKING:  # Every command lists exports, and few need matplotlib.
    from slicewise_core.report.plots import Plot

EXPORT_FOLDERS = ("figures", "tables")
_NAMES = re.compile(
    r"figures/(roc_curves(_by_subject|_by_group)?|reliability_diagram|accuracy_against_the_share_kept"
    r"|(slices|subjects)_confusion|training_\w+)\.svg"
    r"|tables/(scores|folds|members|inputs|operating_point|without_images"
    r"|(slices|subjects)_(by_class|confusion|pairwise_auc))\.csv"
)


def list_exports(folder: Path) -> list[str]:
    """List the files in a run's folder that bear a name which `write_exports` can give."""
    files = (file for name in EXPORT_FOLDERS for file in (folder / name).glob("*"))
    names = (file.relative_to(folder).as_posix() for file in files)
    return sorted(name for name in names if _NAMES.fullmatch(name.lower()))


def write_exports(
    folder: Path,
    metrics: dict[str, Any],
    plots: Sequence["Plot"] = (),
    training: Sequence["Plot"] = (),
) -> None:
    """Write `figures/*.svg` and `tables/*.csv`. The page's plots are not drawn again."""
    figures, tables = (folder / name for name in EXPORT_FOLDERS)
    for prefix, some in (("", plots), ("training_", training)):
        for plot in some:
            name = re.sub(r"\W+", "_", plot.title.lower()).strip("_")
            _write_svg(figures / f"{prefix}{name}.svg", "figure.svg", plot=plot)
    for unit, scores in (("slices", metrics), ("subjects", metrics.get("subjects", {}))):
        if "confusion" in scores:
            _write_svg(figures / f"{unit}_confusion.svg", "confusion.svg", scores=scores)
    for name, table in run_tables(metrics).items():
        write_csv(tables / f"{name}.csv", table)


def _write_svg(path: Path, template: str, **context: Any) -> None:
    # XML forbids most control characters, even escaped, and a class name may hold one.
    write_text(path, re.sub(r"[\x00-\x08\x0b-\x1f]", " ", render(template, **context)))
