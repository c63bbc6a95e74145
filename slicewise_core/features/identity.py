"""What decides an extractor's values, as a key for the cache."""

import inspect
import json
import logging
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slicewise_core.data.cache import digest
from slicewise_core.features.base import Extractor
from slicewise_core.specs import describe

_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
)


def identity(extractor: Extractor, device: torch.device) -> str:
    """Digest an extractor's settings, version, precision, weights and code.

    Args:
        extractor: The extractor.
        device: Where it runs, which decides its precision.
    """
    settings = [describe(extractor), extractor.version, str(extractor.dtype_on(device))]
    parts: list[bytes | str] = [json.dumps([*settings, extractor.feature_names], sort_keys=True)]
    with suppress(OSError, TypeError):  # An edit counts even if the version was not raised.
        parts.append(Path(inspect.getfile(type(extractor))).read_bytes())
    classes = list(dict.fromkeys(type(module) for module in extractor.modules()))
    contents = [classes, extractor.get_params(), extractor.state_dict()]
    return digest(*parts, *_contents(contents, {}))


def _contents(value: Any, seen: dict[int, Any]) -> Iterator[bytes | memoryview | str]:
    """Spell a value out. The user's code counts as it is loaded, with all that it refers to.

    A notebook has no file to hash, and a module's file may have changed since it was imported.
    """
    if isinstance(value, str | bytes | int | float | None):
        yield repr(value)
    elif isinstance(value, Tensor):
        yield value.detach().cpu().reshape(-1).view(torch.uint8).numpy().data
    elif isinstance(value, np.ndarray):
        yield value.tobytes()
    elif id(value) not in seen:
        seen[id(value)] = value  # Kept, so that no later object gets its id.
        for part in _parts(value):
            yield from _contents(part, seen)


def _parts(value: Any) -> list[Any]:
    match value:
        case dict():
            return list(value.items())
        case list() | tuple():
            return list(value)
        case set() | frozenset():
            return sorted(map(repr, value))
        case CodeType():
            return [value.co_code, value.co_names, value.co_consts]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case partial():
            return [value.func, value.args, value.keywords]
        case logging.Logger():
            return []
        case ModuleType():
            return [value.__name__]
        case FunctionType() if _is_users(value):
            return _function_parts(value)
        case type() if _is_users(value):
            own = vars(value).items()
            members = {key: item for key, item in own if callable(item) or key[:2] != "__"}
            return [members, value.__bases__]
        case type() | FunctionType():
            return [value.__module__, value.__qualname__, getattr(value, "__wrapped__", None)]
    if isinstance(value, torch.nn.Module):
        return [type(value), repr(value), value.state_dict()]
    return [type(value), vars(value) if hasattr(value, "__dict__") else repr(value)]


def _function_parts(function: FunctionType) -> list[Any]:
    names = sorted(set(_names(function.__code__)))
    used = [function.__globals__.get(name) for name in names]
    modules = [each for each in used if isinstance(each, ModuleType) and _is_users(each)]
    used += [vars(module).get(name) for module in modules for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not set yet.
            used.append(cell.cell_contents)
    return [function.__code__, function.__defaults__, function.__kwdefaults__, used]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _is_users(value: type | FunctionType | ModuleType) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    if name in sys.builtin_module_names:
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name == "__main__" or not file.startswith(_LIBRARY_FOLDERS)
