"""`compare`: several recipes on the same folds."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd

from slicewise.runs.config import ConfigSource, config_files, load_config, locate
from slicewise.runs.job import Job
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.tracking import Tracker
from slicewise.workflows.crossval import run_folds
from slicewise_core import distributed
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.metrics import paired_test
from slicewise_core.files import write_csv
from slicewise_core.report.leaderboard import write_leaderboard
from slicewise_core.specs import describe

logger = logging.getLogger(__name__)

_RECIPE_SECTIONS = ("model", "optimizer", "lr_scheduler")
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
    """Cross-validate several recipes on the same folds, and return the leaderboard, best first.

    Args:
        recipes: Recipes' names or YAML files. Each gives its model only, and gets a folder in
            `out`. One that fails gets a row with its `error`.
        source: A folder or a manifest.
        out: The folder for the leaderboard.
        config: The data, trainer and seed that all recipes share.
        settings: Dotted keys and their values.
        overwrite: Replace runs that are in `out`.
        resume: Go on with the runs that are in `out`.
    """
    shared = load_config(config, source, settings)
    if shared.pop("model", None):
        raise SlicewiseError(
            "Each recipe brings its own model; change one in a YAML file of its own."
        )
    paths = _named(recipes)
    job, top = Job(shared), RunFolder(out, "compare", overwrite, resume)
    folders = {name: RunFolder(top.path / name, "crossval", overwrite, resume) for name in paths}

    with job.working_in(top), ExitStack() as locks:
        inputs = [*paths.values(), *config_files(shared), *job.data.slices.files_read()]
        for name, folder in folders.items():
            folder.path = top.path / name
            if job.trainers.leads:
                locks.enter_context(folder.locked(inputs))
        job.data.fold_splits()  # A fault in the data is no recipe's fault.
        with Tracker(job.tracking, describe(shared), top.path, "compare") as tracker:
            results = {
                name: _run_recipe(job, path, folders[name], tracker) for name, path in paths.items()
            }
            board = distributed.on_rank_zero(lambda: _write_board(results, top.path))
            tracker.log_table("leaderboard", board.drop(columns="error"))  # Errors can name files.
    return board


def _run_recipe(shared: Job, path: Path, folder: RunFolder, tracker: Tracker) -> dict[str, Any]:
    """One recipe's metrics or, whatever goes wrong with it, its `error`."""
    logger.info("Recipe %s", folder.path.name)
    try:
        with distributed.sharing_errors():
            own = {key: item for key, item in load_config(path).items() if key in _RECIPE_SECTIONS}
            job = Job(shared.given | own, shared.data)
            return run_folds(job, job.new_model(), folder, tracker.group)
    except Exception as error:
        known = isinstance(error, SlicewiseError)
        logger.error("%s failed: %s", folder.path.name, error, exc_info=not known)
        return {"error": str(error) or type(error).__name__}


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
    if "error" in metrics:
        return {"recipe": name, "error": metrics["error"]}
    row = {key: metrics[key] for key in (*SCORES, "fit_seconds", "slices_per_second")}
    for score in SCORES:
        row[f"{score}_low"], row[f"{score}_high"] = metrics["intervals"][score] or (None, None)
    return row | {"recipe": name, "error": ""}


def _write_board(results: dict[str, dict[str, Any]], out: Path) -> pd.DataFrame:
    rows = [_row(name, metrics) for name, metrics in results.items()]
    notes: list[str] = next((each["notes"] for each in results.values() if "notes" in each), [])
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
