"""Finds the command. Nothing heavy is imported until there is one to run."""

import difflib
import io
import logging
import re
import sys
from argparse import ArgumentError
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from slicewise.runs.signals import Stopped, stopping_on_sigterm
from slicewise_core.errors import SlicewiseError
from slicewise_core.memory import collect_garbage_seldom, reuse_freed_memory

# Each command's module in this package, and its line in the help.
COMMANDS = {
    "demo": ("tools", "Fit and predict on synthetic phantoms"),
    "fit": ("training", "Train a recipe, and score it on held-out patients"),
    "crossval": ("training", "Score a recipe on every patient, out of fold"),
    "compare": ("training", "Rank several recipes on the same folds"),
    "sweep": ("sweep", "Search a recipe's settings"),
    "validate": ("inference", "Score a checkpoint on the validation part, or on all scans"),
    "test": ("inference", "Score a checkpoint on the test part, or on all scans"),
    "predict": ("predict", "Give each patient a verdict, from a checkpoint or an ONNX file"),
    "explain": ("inference", "Show the slices that decided, and the features that matter"),
    "export": ("inference", "Write a checkpoint as ONNX"),
    "audit": ("scans", "Look for leaks and shortcuts in a data set"),
    "features": ("scans", "Write a recipe's features as a table"),
    "segment": ("scans", "Outline lesions, by threshold or with a trained unet"),
    "denoise": ("scans", "Compare four denoisers"),
    "fetch": ("tools", "Download a public data set"),
    "recipes": ("tools", "List the shipped configs"),
    "doctor": ("tools", "Check the devices, and the GPU against the CPU"),
    "cache": ("tools", "Show or clear the cache"),
}
_PACKAGES = ("slicewise", "slicewise_core", "lightning_modules")
_TYPE_TALK = r"Does not validate|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>"


def usage() -> str:
    commands = "\n".join(f"  {name:<10}{line}" for name, (_, line) in COMMANDS.items())
    return (
        "usage: slicewise COMMAND [options]\n\n"
        "Classifies patients from their brain MRI scans. A research tool, not a medical device.\n\n"
        f"{commands}\n\n"
        "Start with: slicewise fit --config fesae --data.source FOLDER --out RUN\n"
        "`slicewise COMMAND --help` lists a command's options."
    )


def main(args: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    name, *rest = list(sys.argv[1:] if args is None else args) or ["--help"]
    if name in ("-h", "--help", "help"):
        print(usage())
        return 0
    if name == "--version":
        print("slicewise", import_module("importlib.metadata").version("slicewise"))
        return 0
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "`slicewise --help` lists them."
        return _fail(f"There is no command {name!r}. {hint}", 2)

    collect_garbage_seldom()
    reuse_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows takes cp1252 only.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _logging_to_terminal(), stopping_on_sigterm():
            return getattr(import_module(f"slicewise.cli.{COMMANDS[name][0]}"), name)(rest) or 0
    except ArgumentError as error:
        return _fail(f"{_gist(error)}\n`slicewise {name} --help` lists the options.", 2)
    except (SlicewiseError, OSError) as error:
        return _fail(str(error), 1)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    except Stopped as stop:
        return stop.status


@contextmanager
def _logging_to_terminal() -> Iterator[None]:
    said: set[str] = set()

    def is_news(record: logging.LogRecord) -> bool:
        """Folds repeat each other's warnings."""
        repeated = record.levelno == logging.WARNING and record.getMessage() in said
        said.add(record.getMessage())
        return not repeated

    handler = logging.StreamHandler()
    handler.addFilter(is_news)
    loggers = [logging.getLogger(name) for name in _PACKAGES]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


def _gist(error: ArgumentError) -> str:
    """jsonargparse's message, without its account of every type that it tried."""
    lines = (line.strip(" -") for line in str(error).splitlines())
    kept = (line for line in lines if not re.match(_TYPE_TALK, line))
    return " ".join(dict.fromkeys(kept))


def _fail(message: str, status: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    return status
