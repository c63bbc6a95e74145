"""Objects as plain data: `{"class_path": ..., "init_args": ...}`, as configs write them."""

import dataclasses
import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, Self, TypeVar

from slicewise_core.errors import SlicewiseError

Spec = dict[str, Any]
T = TypeVar("T")


class Configurable:
    """Remembers its constructor's arguments, so that `describe` can write them down."""

    _given: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        instance.__dict__["_given"] = (args, kwargs)
        return instance

    def get_params(self, deep: bool = False) -> dict[str, Any]:
        """Every constructor argument, defaults included. The name is scikit-learn's."""
        args, kwargs = self._given
        signature = inspect.signature(type(self).__init__)
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        params: dict[str, Any] = {}
        for name, value in list(bound.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                params |= value
            elif kind is not inspect.Parameter.VAR_POSITIONAL:
                params[name] = value
        return params


def describe(value: Any) -> Any:
    """Turn a `Configurable` or an estimator, and all that it holds, into plain data."""
    if hasattr(value, "get_params"):
        # A function, such as an estimator's default scoring, cannot be written down.
        params = value.get_params(deep=False).items()
        settings = {name: item for name, item in params if not inspect.isfunction(item)}
        return {"class_path": _public_path(type(value)), "init_args": describe(settings)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return describe(dataclasses.asdict(value))
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    return str(value) if isinstance(value, PurePath) else value


def _public_path(cls: type) -> str:
    """The shortest path to `cls`, which is the least likely to change."""
    parts = cls.__module__.split(".")
    packages = (".".join(parts[:end]) for end in range(1, len(parts)))
    homes = (name for name in packages if vars(sys.modules[name]).get(cls.__name__) is cls)
    return f"{next(homes, cls.__module__)}.{cls.__qualname__}"


def import_class(class_path: str) -> type:
    try:
        return pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise SlicewiseError(f"Cannot import {class_path}: {error}") from error


def build(spec: Any, resolve: Callable[[str], type] = import_class) -> Any:
    """Make the objects that `spec` describes. `resolve` may refuse a class by raising."""
    if isinstance(spec, list):
        return [build(item, resolve) for item in spec]
    if not isinstance(spec, dict):
        return spec
    if "class_path" not in spec:
        return {key: build(item, resolve) for key, item in spec.items()}
    cls = resolve(spec["class_path"])
    arguments = build((spec.get("init_args") or {}) | (spec.get("dict_kwargs") or {}), resolve)
    return construct(cls, arguments)


def construct(cls: type[T], arguments: dict[str, Any]) -> T:
    """Call `cls`, with a dataclass made from each mapping that stands for one."""
    try:
        for name, parameter in inspect.signature(cls.__init__).parameters.items():
            kind, given = type(parameter.default), arguments.get(name)
            if dataclasses.is_dataclass(kind) and isinstance(given, dict):
                arguments = arguments | {name: kind(**given)}
        return cls(**arguments)
    except (TypeError, ValueError) as error:
        raise SlicewiseError(f"Bad settings for {cls.__name__}: {error}") from error
