"""The `sweep` command."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

import slicewise
from slicewise.cli.arguments import add_out
from slicewise.cli.lightning import SlicewiseCLI
from slicewise.cli.printing import print_run, print_table
from slicewise.runs.run_folder import default_folder
from slicewise_core.errors import SlicewiseError
from slicewise_core.report.page import decimal, percent
from slicewise_core.report.sweep import show
from slicewise_core.settings import parse_value

_TRIALS_SHOWN = 5
_SCORES: dict[str, tuple[str, Callable[[float], str]]] = {
    "balanced_accuracy": ("Validation: balanced", percent),
    "accuracy": ("Accuracy", percent),
    "log_loss": ("Log loss", decimal),
    "dice": ("Validation: mean Dice", decimal),
    "median_dice": ("Median Dice", decimal),
    "slice_dice": ("Dice per slice", decimal),
}
_URL = re.compile(r"\S*://\S+")


def _add_arguments(parser: ArgumentParser) -> None:
    parser.allow_abbrev = False  # A shortened option would slip past `_take_own`.
    parser.add_argument(
        "sweep",
        help="A shipped sweep's name or a YAML file. Fix a setting as in --model.alpha 0.8.",
    )
    parser.add_argument("--trials", type=int, default=20, help="In all, over every worker.")
    parser.add_argument("--workers", type=int, default=1, help="Processes on each device.")
    parser.add_argument("--storage", metavar="URL", help="A database that several machines share.")
    add_out(parser, "The sweep's folder; by default a new one in runs/.", required=False)
    parser.add_argument("--resume", action="store_true", help="Optional: the same command resumes.")


def _take_own(args: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Take the options that need the sweep's recipe, and the URL, which nothing may print."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config", "-c", action="append", default=[])
    parser.add_argument("--storage")
    for option in dict.fromkeys(argument.partition("=")[0] for argument in args):
        if re.fullmatch(r"--model(\..+)?", option):
            parser.add_argument(option, dest=option[2:])
    own, rest = parser.parse_known_args(args)
    return vars(own), rest


def _dotted(section: Any, key: str) -> dict[str, Any]:
    if not isinstance(section, dict) or "class_path" in section:
        return {key: section}
    nested = (_dotted(item, f"{key}.{name}") for name, item in section.items())
    return {name: item for each in nested for name, item in each.items()}


def sweep(args: list[str]) -> None:
    own, rest = _take_own(args)
    overlays, storage = own.pop("config"), own.pop("storage")
    try:
        cli = SlicewiseCLI("sweep", rest, _add_arguments, takes_model=False)
    except argparse.ArgumentError as error:  # It quotes a mistyped option's value.
        raise argparse.ArgumentError(None, _URL.sub("URL", str(error))) from None
    given = cli.config
    if given.resume and (given.overwrite or not given.out):
        raise SlicewiseError("--resume needs the --out of the sweep, and no --overwrite.")

    settings = {key: parse_value(text) for key, text in own.items()}
    for name, section in cli.sections(defaults=False).items():
        if any(argument.startswith(f"--{name}") for argument in rest):
            settings |= _dotted(section, name)
    out = Path(given.out or default_folder("sweep"))
    result = slicewise.sweep(
        given.sweep,
        out=out,
        trials=given.trials,
        config=overlays,
        settings=settings,
        workers=given.workers,
        storage=storage,
        overwrite=given.overwrite,
    )

    best = result.trials[result.trials["state"] == "complete"].head(_TRIALS_SHOWN)
    shown = {name: each for name, each in _SCORES.items() if name in best}
    rows = (
        (row["trial"], *(form(row[name]) for name, (_, form) in shown.items()))
        for _, row in best.iterrows()
    )
    print_table(("Trial", *(heading for heading, _ in shown.values())), rows)
    print_table(("Setting", "Winner"), ((key, show(item)) for key, item in result.settings.items()))
    print_run(result.metrics, out / "best")
    print(f"Sweep: {out / 'report.html'}\nUse it with: slicewise fit --config {out / 'best.yaml'}")
