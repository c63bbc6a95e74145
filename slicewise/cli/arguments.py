"""Arguments that several commands share."""

import re
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from slicewise.cli.main import COMMANDS
from slicewise.runs.config import Config, load_config, read_yaml
from slicewise_core.errors import SlicewiseError
from slicewise_core.settings import parse_value

# jsonargparse cannot reach into a list or an untyped class, and reads the class `yes` as true.
_SETTINGS = r"--(model(?!.*\.help$)(\.[^+]+)?|data\.(classes|sequences|class_map))"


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
        "--ckpt_path",
        type=str | None,
        required=required,
        help="A checkpoint, such as RUN/model.ckpt.",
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


def take_configs(args: list[str]) -> tuple[Config, list[str]]:
    """Merge every `--config` and the dotted settings as Python's are; also return the rest."""
    sources, rest, waiting = [], [], list(args)
    values: dict[str, Any] = {}
    while waiting:
        argument = waiting.pop(0)
        key, equals, value = argument.partition("=")
        if key not in ("--config", "-c") and not re.fullmatch(_SETTINGS, key):
            rest.append(argument)
            continue
        if not equals and not waiting:
            raise SlicewiseError(f"{key} needs a value.")
        value = value if equals else waiting.pop(0)
        if key in ("--config", "-c"):
            sources.append(value)
        elif key == "--model" and value.endswith((".yaml", ".yml")):
            values["model"] = read_yaml(Path(value))
        else:
            # `wandb agent` writes Python's None.
            values[key[2:]] = None if value == "None" else parse_value(value)
    return load_config(sources, settings=values), rest
