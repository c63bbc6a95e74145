"""Arguments that several commands share."""

import re
from typing import Any

from jsonargparse import ArgumentParser

from slicewise.cli.main import COMMANDS
from slicewise.runs.config import Config, load_config, parse_value
from slicewise_core.errors import SlicewiseError


def parser_options(command: str) -> dict[str, Any]:
    description = f"{COMMANDS[command][1]}."
    return {"prog": f"slicewise {command}", "description": description, "exit_on_error": False}


def new_parser(command: str) -> ArgumentParser:
    return ArgumentParser(**parser_options(command))


def add_out(parser: ArgumentParser, what: str, required: bool = True) -> None:
    parser.add_argument("--out", type=str | None, required=required, help=what)
    parser.add_argument("--overwrite", action="store_true", help="Replace earlier results there.")


def add_checkpoint(parser: ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--ckpt_path", type=str | None, required=required, help="A run's model.ckpt."
    )
    add_trust(parser)


def add_trust(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--trust",
        action="append",
        default=[],
        metavar="CLASS_PATH",
        help="A class of your own that the checkpoint may use; can be repeated.",
    )


def take_configs(args: list[str], settings: str) -> tuple[Config, list[str]]:
    """Merge every `--config`, and the options that match `settings`; also return the others."""
    sources, values, rest, waiting = [], {}, [], list(args)
    while waiting:
        argument = waiting.pop(0)
        key, equals, value = argument.partition("=")
        if key not in ("--config", "-c") and not re.fullmatch(f"--(?:{settings})", key):
            rest.append(argument)
            continue
        if not equals and not waiting:
            raise SlicewiseError(f"{key} needs a value.")
        value = value if equals else waiting.pop(0)
        if key in ("--config", "-c"):
            sources.append(value)
        else:
            values[key[2:]] = parse_value(value)
    return load_config(sources, settings=values), rest
