"""Cross-validating the recipes to compare, or finding their runs."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd

from slicewise.runs.config import ConfigSource, config_files, load_config, locate, shipped
from slicewise.runs.job import Job
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.thresholds import negative_class_of
from slicewise.runs.tracking import Tracker
from slicewise.workflows.compare.board import RUN_FILES, Run, write_board
from slicewise.workflows.crossval import run_folds
from slicewise_core import distributed
from slicewise_core.errors import SlicewiseError
from slicewise_core.specs import describe

logger = logging.getLogger(__name__)

_RECIPE_SECTIONS = ("model", "optimizer", "lr_scheduler")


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
    """Rank recipes on the same folds, or finished runs, and return the leaderboard, best first.

    Args:
        recipes: Recipes' names or YAML files. Each gives its model only, and gets a folder in
            `out`. One that fails gets a row with its `error`. Or else the folders of runs that
            were scored on the same slices.
        source: A folder or a manifest; runs need none.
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
    job, top = Job(shared), RunFolder(out, "compare", overwrite, resume)
    paths = _named(recipes, has_source=job.data.source is not None)
    if any(path.is_dir() for path in paths.values()):
        return _compare_runs(paths, job, top)
    folders = {name: RunFolder(top.path / name, "crossval", overwrite, resume) for name in paths}

    with job.working_in(top), ExitStack() as locks:
        inputs = [*paths.values(), *config_files(shared), *job.data.slices.files_read()]
        for name, folder in folders.items():
            folder.path = top.path / name
            if job.trainers.leads:
                locks.enter_context(folder.locked(inputs))
        job.data.fold_splits()  # A fault in the data is no recipe's fault.
        negative_class_of(job)
        with Tracker(job.tracking, describe(shared), top.path, "compare") as tracker:
            errors = {
                name: error
                for name, path in paths.items()
                if (error := _run_recipe(job, path, folders[name], tracker))
            }

            def rank() -> pd.DataFrame:
                runs = {name: Run.read(top.path / name) for name in paths if name not in errors}
                return write_board(runs, errors, top.path)

            board = distributed.on_rank_zero(rank)
            tracker.log_table("leaderboard", board.drop(columns="error"))  # Errors can name files.
    return board


def _compare_runs(paths: dict[str, Path], job: Job, top: RunFolder) -> pd.DataFrame:
    if recipes := [name for name, path in paths.items() if not path.is_dir()]:
        raise SlicewiseError(
            f"Give recipes or finished runs, not both. Run crossval for {recipes[0]} first, and "
            "then give its folder."
        )
    if job.data.source is not None:
        logger.warning("Runs are compared by their own predictions, so the source is not read.")
    runs = {name: Run.read(path) for name, path in paths.items()}
    inputs = [path / file for path in paths.values() for file in RUN_FILES]
    with top.locked([*inputs, *config_files(job.given)]):
        board = write_board(runs, {}, top.path)
        with Tracker(job.tracking, describe(job.given), top.path, "compare") as tracker:
            tracker.log_table("leaderboard", board.drop(columns="error"))
    return board


def _run_recipe(shared: Job, path: Path, folder: RunFolder, tracker: Tracker) -> str:
    """Cross-validate one recipe. Return its error, whatever goes wrong with it, or else ""."""
    logger.info("Recipe %s", folder.path.name)
    try:
        with distributed.sharing_errors():
            own = {key: item for key, item in load_config(path).items() if key in _RECIPE_SECTIONS}
            job = Job(shared.given | own, shared.data)
            if (recipe := job.new_model()).learns_masks:
                raise SlicewiseError("It outlines lesions, and `compare` ranks classifiers.")
            run_folds(job, recipe, folder, tracker.group)
    except Exception as error:
        known = isinstance(error, SlicewiseError)
        logger.error("%s failed: %s", folder.path.name, error, exc_info=not known)
        return str(error) or type(error).__name__
    return ""


def _named(recipes: Sequence[str | Path], has_source: bool) -> dict[str, Path]:
    """Find each recipe's file or run's folder. With a source, a shipped name is the recipe."""
    if not recipes:
        raise SlicewiseError("Name the recipes to compare; `slicewise recipes` lists them.")
    paths: dict[str, Path] = {}
    for given in recipes:
        path = Path(given).expanduser()
        if path.is_dir() and not (has_source and given in shipped()):
            stem = path.resolve().name
        else:
            path = locate(given)
            stem = path.absolute().parent.name if path.stem == "config" else path.stem
        name = stem
        while name in paths:
            name = f"{stem}-{len(paths) + 1}" if name == stem else f"{name}-again"
        paths[name] = path
    return paths
