"""Commands that train."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd
from jsonargparse import ArgumentParser

import slicewise
from slicewise.cli.arguments import add_checkpoint, add_out
from slicewise.cli.lightning import SlicewiseCLI
from slicewise.cli.printing import print_run, print_table, with_interval
from slicewise.runs.run_folder import default_folder
from slicewise_core import distributed
from slicewise_core.errors import SlicewiseError
from slicewise_core.report.page import decimal, percent, thousands


def _add_run_folder(parser: ArgumentParser) -> None:
    add_out(parser, "The folder for the results; by default a new one in runs/.", required=False)
    parser.add_argument("--resume", action="store_true", help="Go on with the run in --out.")


def _run_folder(cli: SlicewiseCLI, command: str) -> dict:
    given = cli.config
    if given.resume and not given.out:
        raise SlicewiseError("--resume needs the --out of the run to go on with.")
    out = given.out or default_folder(command)
    return {"out": out, "overwrite": given.overwrite, "resume": given.resume}


def fit(args: list[str]) -> None:
    def add_arguments(parser: ArgumentParser) -> None:
        _add_run_folder(parser)
        add_checkpoint(parser, required=False)
        parser.add_argument(
            "--init_from", type=str | None, help="A checkpoint whose weights to start anew from."
        )

    cli = SlicewiseCLI("fit", args, add_arguments)
    folder = _run_folder(cli, "fit")
    start = {name: cli.config[name] for name in ("ckpt_path", "init_from", "trust")}
    metrics = slicewise.fit(cli.sections(), **start, **folder)
    print_run(metrics, folder["out"])


def crossval(args: list[str]) -> None:
    cli = SlicewiseCLI("crossval", args, _add_run_folder)
    folder = _run_folder(cli, "crossval")
    print_run(slicewise.crossval(cli.sections(), **folder), folder["out"])


def compare(args: list[str]) -> int:
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument(
            "recipes",
            nargs="+",
            help="Recipes' names or YAML files, or the folders of finished runs.",
        )
        _add_run_folder(parser)

    cli = SlicewiseCLI("compare", args, add_arguments, takes_model=False)
    folder = _run_folder(cli, "compare")
    config = [cli.sections(), {"model": cli.given_model}]
    board = slicewise.compare(cli.config.recipes, config=config, **folder)
    failed = board[board["error"] != ""]
    if distributed.rank():
        return 0
    for note in board.attrs["notes"]:
        print(note)
    _print_board(board.drop(failed.index))
    for row in failed.itertuples():
        print(f"{row.recipe} failed: {row.error}")
    print(f"Leaderboard: {Path(folder['out'], 'leaderboard.html')}")
    return int(len(failed) > 0)


def _print_board(board: pd.DataFrame) -> None:
    def p_value(value: float) -> str:
        return "<0.001" if value < 0.001 else decimal(value)

    formats: dict[str, tuple[str, Callable[[float], str]]] = {
        "p_value": ("p", p_value),
        "balanced_accuracy": ("Balanced", percent),
        "roc_auc": ("AUC", decimal),
        "auc_p_value": ("p of AUC", p_value),
        "as_given_accuracy": ("Accuracy as given", percent),
        "fit_seconds": ("Fit, s", lambda seconds: decimal(seconds, 1)),
        "slices_per_second": ("Slices/s", thousands),
    }
    filled = board.dropna(axis="columns", how="all")
    shown = {name: each for name, each in formats.items() if name in filled}
    rows = (
        (
            row["recipe"],
            with_interval(row["accuracy"], _limits(row)),
            *(show(row[name]) for name, (_, show) in shown.items()),
        )
        for _, row in board.iterrows()
    )
    print_table(("Recipe", "Accuracy (95% interval)", *(each[0] for each in shown.values())), rows)


def _limits(row: pd.Series) -> list[float]:
    return row[["accuracy_low", "accuracy_high"]].dropna().tolist()
