"""The leaderboard of `slicewise compare`, as a page."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pandas as pd

from slicewise_core.files import write_text
from slicewise_core.report.page import render

SIGNIFICANCE = 0.05


def write_leaderboard(path: Path, board: pd.DataFrame, notes: Sequence[str]) -> None:
    """Write one HTML file, in which each recipe links to `<recipe>/report.html` beside it.

    Args:
        path: The file to write.
        board: A row per recipe, best first, with the columns recipe, accuracy and
            balanced_accuracy (each also with _low and _high), p_value (against the leader),
            fit_seconds, slices_per_second and error (blank unless the recipe failed).
        notes: Sentences that qualify the scores, shown above them.
    """
    failed = board["error"].fillna("") != ""
    scored = board[~failed]
    # The bars share one axis, which spans the intervals in whole steps of 5%.
    ends = scored[["accuracy", "accuracy_low", "accuracy_high"]].to_numpy(dtype=np.float64)
    left = min(np.floor(np.nanmin(ends, initial=1) * 20), 19) / 20
    right = max(np.ceil(np.nanmax(ends, initial=0) * 20) / 20, left + 0.05)
    links = [f"{quote(name, safe='', errors='replace')}/report.html" for name in scored["recipe"]]
    page = render(
        "leaderboard.html",
        title="Leaderboard",
        notes=notes,
        rows=scored.assign(link=links).replace({np.nan: None}).to_dict("records"),
        failures=board[failed].to_dict("records"),
        left=left,
        right=right,
        significance=SIGNIFICANCE,
    )
    write_text(path, page)
