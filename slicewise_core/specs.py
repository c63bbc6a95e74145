"""Objects as plain data: `{"class_path": ..., "init_args": ...}`, as configs write them."""

import dataclasses
import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from slicewise_core.errors import SlicewiseError
from slicewise_core.settings import as_declared

Spec = dict[str, Any]
T = TypeVar("T")

# The specs of built objects that cannot tell their own arguments, such as torch's losses.
_built_from: WeakKeyDictionary[Any, Spec] = WeakKeyDictionary()


class Configurable:
    """Remembers its constructor's arguments, so that a subclass need not store them."""

    _given: tuple[tuple[Any, ...], dict[str, Any]]
    _changed: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        vars(instance).update(_given=(args, kwargs), _changed={})
        return instance

    def get_params(self, deep: bool = False) -> dict[str, Any]:
        """Return every constructor argument, defaults included. The name is scikit-learn's."""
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
        return params | {name: value for name, value in self._changed.items() if name in params}

    def change_setting(self, name: str, value: Any) -> None:
        """Set an attribute, and describe the constructor argument of that name as changed."""
        self._changed[name] = value
        setattr(self, name, value)


def describe(value: Any) -> Any:
    """Turn a `Configurable` or an estimator, and all that it holds, into plain data.

    An object that cannot be written down, such as a loss that was made in Python, becomes `None`.
    """
    if hasattr(value, "get_params"):
        # A function, such as an estimator's default scoring, is left to its default.
        params = value.get_params(deep=False).items()
        settings = {name: item for name, item in params if not inspect.isfunction(item)}
        return {"class_path": public_path(type(value)), "init_args": describe(settings)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {key.name: describe(getattr(value, key.name)) for key in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {describe(key): describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [describe(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    return _built_from.get(value) if callable(value) else None


def public_path(cls: type) -> str:
    """Return the shortest path to `cls`, which is the least likely to change."""
    parts = cls.__module__.split(".")
    packages = (".".join(parts[:end]) for end in range(1, len(parts)))
    loaded = (name for name in packages if name in sys.modules)
    homes = (name for name in loaded if vars(sys.modules[name]).get(cls.__name__) is cls)
    return f"{next(homes, cls.__module__)}.{cls.__qualname__}"


def import_class(class_path: str) -> type:
    """Import the class at a dotted path."""
    try:
        return pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise SlicewiseError(f"Cannot import {class_path}: {error}") from error


def build(spec: Any, resolve: Callable[[str], type] = import_class) -> Any:
    """Make the objects that plain data describes.

    Args:
        spec: A spec, or lists and mappings that hold specs. Anything else stays as it is.
        resolve: Finds the class of a path, and may refuse it by raising.
    """
    if isinstance(spec, list):
        return [build(item, resolve) for item in spec]
    if not isinstance(spec, dict):
        return spec
    if "class_path" not in spec:
        return {key: build(item, resolve) for key, item in spec.items()}
    built: Any = construct(resolve(spec["class_path"]), build(arguments_of(spec), resolve))
    if callable(built) and not hasattr(built, "get_params"):
        _built_from[built] = spec
    return built


def arguments_of(spec: Spec) -> dict[str, Any]:
    """Return a spec's constructor arguments, from either of the keys that LightningCLI uses."""
    first, second = (spec.get(key) or {} for key in ("init_args", "dict_kwargs"))
    if not (isinstance(first, dict) and isinstance(second, dict)):
        raise SlicewiseError(f"The settings of {spec['class_path']} must be `name: value` pairs.")
    return first | second


class UnknownSetting(SlicewiseError):
    """A setting that a class does not have, as opposed to a bad value for one that it has."""


def construct(cls: type[T], arguments: dict[str, Any]) -> T:
    """Call a class with settings from a config, each brought to its declared type.

    Args:
        cls: The class.
        arguments: Its settings. A mapping may stand for a dataclass, and text for a number.
    """
    parameters = inspect.signature(cls.__init__).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if not takes_any and (unknown := set(arguments) - set(parameters)):
        raise UnknownSetting(f"{cls.__name__} has no setting {min(unknown)!r}.")
    try:
        typed = dict(arguments)
        for name in arguments.keys() & parameters.keys():
            kind = type(parameters[name].default)
            if dataclasses.is_dataclass(kind) and isinstance(arguments[name], dict):
                typed[name] = construct(kind, arguments[name])
            else:
                typed[name] = as_declared(arguments[name], parameters[name])
        return cls(**typed)
    except (TypeError, ValueError) as error:
        raise SlicewiseError(f"Bad settings for {cls.__name__}: {error}") from error
