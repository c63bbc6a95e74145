"""`compare`: several recipes on the same folds."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from slicewise.runs.config import ConfigSource, load_config, locate
from slicewise.runs.job import Job
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.tracking import Tracker
from slicewise.workflows.crossval import run_folds
from slicewise_core import distributed
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.metrics import paired_test
from slicewise_core.files import write_csv
from slicewise_core.report.leaderboard import write_leaderboard

logger = logging.getLogger(__name__)

SCORES = ("accuracy", "balanced_accuracy")
COLUMNS = [
    "recipe",
    *(f"{score}{end}" for score in SCORES for end in ("", "_low", "_high")),
    *("p_value", "fit_seconds", "slices_per_second", "error"),
]


def compare(
    recipes: Sequence[str | Path],
    source: str | Path | None = None,
    *,
    out: str | Path,
    config: ConfigSource = (),
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> pd.DataFrame:
    """Cross-validate each recipe into `out/<name>`; write and return the leaderboard, best first.

    A recipe gives its model only: data, trainer and seed come from `config` and `settings`.
    One that fails gets a row with its `error`.
    """
    shared = load_config(config, source, settings)
    if shared.pop("model", None):
        raise SlicewiseError(
            "Each recipe brings its own model; change one in a YAML file of its own."
        )
    paths = _named(recipes)
    job, top = Job(shared), RunFolder(out, overwrite, resume)
    if job.trainers.leads:
        if (top.path / "leaderboard.csv").exists() and not (overwrite or resume):
            raise SlicewiseError(
                f"{out} holds a leaderboard. Choose another --out, or add --overwrite."
            )
        for name in paths:
            RunFolder(top.path / name, overwrite, resume).check()
    job.start(top)
    job.data.fold_splits()  # A fault in the data is no recipe's fault.

    with Tracker(job.tracking, shared, top.path, "compare") as tracker:
        rows, notes = [], []
        for name, path in paths.items():
            logger.info("Recipe %s", name)
            try:
                own = Job(shared | {"model": load_config(path).get("model")}, job.data)
                metrics = run_folds(
                    own, RunFolder(top.path / name, overwrite, resume), tracker.group
                )
                rows.append(_row(name, metrics))
                notes = metrics["notes"]
            except Exception as error:  # Whatever it was, the other recipes still run.
                logger.error(
                    "%s failed: %s", name, error, exc_info=not isinstance(error, SlicewiseError)
                )
                rows.append({"recipe": name, "error": str(error) or type(error).__name__})
        board = distributed.on_rank_zero(lambda: _write_board(rows, notes, top.path))
        tracker.log_table("leaderboard", board.drop(columns="error"))  # Errors can name files.
    return board


def _named(recipes: Sequence[str | Path]) -> dict[str, Path]:
    if not recipes:
        raise SlicewiseError("Name the recipes to compare; `slicewise recipes` lists them.")
    paths: dict[str, Path] = {}
    for path in map(locate, recipes):
        name = stem = path.absolute().parent.name if path.stem == "config" else path.stem
        while name in paths:
            name = f"{stem}-{len(paths) + 1}" if name == stem else f"{name}-again"
        paths[name] = path
    return paths


def _row(name: str, metrics: dict[str, Any]) -> dict[str, Any]:
    row = {key: metrics[key] for key in (*SCORES, "fit_seconds", "slices_per_second")}
    for score in SCORES:
        row[f"{score}_low"], row[f"{score}_high"] = metrics["intervals"][score] or (None, None)
    return row | {"recipe": name, "error": ""}


def _write_board(rows: list[dict[str, Any]], notes: list[str], out: Path) -> pd.DataFrame:
    board = pd.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys(COLUMNS[1:-1], float))
    board = board.sort_values(list(SCORES), ascending=False, ignore_index=True)
    tables = [
        pd.read_csv(out / name / "predictions.csv", dtype=str, keep_default_na=False)
        for name in board["recipe"][board["error"] == ""]
    ]
    for place, table in enumerate(tables[1:], 1):
        board.loc[place, "p_value"] = paired_test(tables[0], table)["p_value"]
    write_csv(out / "leaderboard.csv", board)
    write_leaderboard(out / "leaderboard.html", board, notes)
    return board
