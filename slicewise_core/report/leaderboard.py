"""The leaderboard of `slicewise compare`, as a page."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from slicewise_core.files import write_text
from slicewise_core.report.page import render
from slicewise_core.report.tables import score_columns

SIGNIFICANCE = 0.05
SCORES = ("accuracy", "balanced_accuracy", "roc_auc")


def leaderboard_scores(metrics: dict[str, Any]) -> dict[str, Any]:
    """A run's columns on the board: each of `SCORES` with its limits, and again as `subject_*`."""
    subjects = metrics.get("subjects", {})
    by_subject = score_columns(subjects, subjects.get("intervals", {}), SCORES)
    return {
        **score_columns(metrics, metrics["intervals"], SCORES),
        **{f"subject_{name}": value for name, value in by_subject.items()},
    }


def write_leaderboard(
    path: Path, board: pd.DataFrame, notes: Sequence[str], method: Sequence[str] = ()
) -> None:
    """Write one HTML file, in which each recipe links to its report.

    Args:
        path: The file to write.
        board: A row per recipe, best first, with the columns recipe, those of `leaderboard_scores`,
            p_value and auc_p_value (against the leader), fit_seconds, slices_per_second and error
            (blank unless the recipe failed). A column `folder` says where each run lies, if not
            in `<recipe>` beside `path`. Scores that no recipe has are not shown.
        notes: Warnings that qualify the scores, shown above them.
        method: Routine sentences, such as how the split was made, shown below them.
    """
    failed = board["error"].fillna("") != ""
    scored = board[~failed]
    # The bars share one axis, which spans the intervals in whole steps of 5%.
    ends = scored[["accuracy", "accuracy_low", "accuracy_high"]].to_numpy(dtype=np.float64)
    left = min(np.floor(np.nanmin(ends, initial=1) * 20), 19) / 20
    right = max(np.ceil(np.nanmax(ends, initial=0) * 20) / 20, left + 0.05)
    folders = [
        os.path.relpath(row.get("folder") or path.parent / row["recipe"], path.parent)
        for row in scored.to_dict("records")
    ]
    links = [quote(Path(folder, "report.html").as_posix(), errors="replace") for folder in folders]
    page = render(
        "leaderboard.html",
        title="Leaderboard",
        notes=notes,
        method=method,
        filled=set(scored.dropna(axis="columns", how="all")),
        rows=scored.assign(link=links).replace({np.nan: None}).to_dict("records"),
        failures=board[failed].to_dict("records"),
        left=left,
        right=right,
        significance=SIGNIFICANCE,
    )
    write_text(path, page)
