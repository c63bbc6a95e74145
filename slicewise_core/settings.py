"""Reading settings as their author meant them, whether typed in YAML, a shell or Python."""

import inspect
import re
import types
from collections.abc import Sequence
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from slicewise_core.errors import SlicewiseError

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][\d_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)|\.nan",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    """Keeps `20:40`, `007` and `yes` as text, which YAML 1.1 reads as 1240, 7 and true."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [
            (f"tag:yaml.org,2002:{tag}", re.compile(f"({form})$")) for tag, form in _SCALARS.items()
        ]
    }


def parse_value(text: str) -> Any:
    """Read YAML, in which `1e-3` is a number and only `true` and `false` are switches."""
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise SlicewiseError(f"Bad YAML: {error}") from error


def as_declared(value: Any, parameter: inspect.Parameter) -> Any:
    """Bring a setting to its parameter's type, so that quotes make no difference.

    Args:
        value: The setting as given.
        parameter: Without an annotation, a default that is a switch stands for one.
    """
    declared = parameter.annotation
    if declared is parameter.empty and isinstance(parameter.default, bool):
        return _SWITCHES.get(value.lower(), value) if isinstance(value, str) else value
    is_union = get_origin(declared) in (Union, types.UnionType)
    choices = set(get_args(declared) if is_union else [declared]) - {type(None)}
    kinds = {get_origin(each) or each for each in choices}
    words = [word for each in choices if get_origin(each) is Literal for word in get_args(each)]
    if value is None and declared in (bool, int, float, str):
        raise ValueError(f"{parameter.name} has no value.")
    if kinds == {str} and isinstance(value, int | float):
        return str(value)
    if not isinstance(value, str) or str in kinds or value in words:
        return value
    if bool in kinds and value.lower() in _SWITCHES:
        return _SWITCHES[value.lower()]
    if not kinds & {bool, int, float, list, Sequence}:
        return value
    if isinstance(parsed := parse_value(value), str):
        raise ValueError(f"{parameter.name} cannot be {value!r}.")
    return parsed
