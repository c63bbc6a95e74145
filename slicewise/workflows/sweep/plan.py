"""A sweep's YAML file: a recipe, and the settings to search, in W&B's syntax."""

import copy
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from optuna import Trial

from slicewise.runs.config import (
    Config,
    ConfigSource,
    load_config,
    locate,
    read_yaml,
    set_option,
    shipped,
)
from slicewise.runs.tasks.classification import Classification
from slicewise_core.errors import SlicewiseError

GOALS: dict[str, Literal["minimize", "maximize"]] = {
    "balanced_accuracy": "maximize",
    "accuracy": "maximize",
    "log_loss": "minimize",
    "dice": "maximize",
    "median_dice": "maximize",
    "slice_dice": "maximize",
}
METHODS = ("bayes", "random", "grid")
_ENTRIES = ("config", "parameters", "method", "metric", "name", "description")
_RANGES = ("uniform", "int_uniform", "q_uniform", "log_uniform_values", "q_log_uniform_values")
_LARGEST_GRID = 10_000
# Choosing among many trials takes more validation slices than calibrating one model does.
_DEFAULTS = {"data": {"val_fraction": 0.2}}


@dataclass(frozen=True)
class Parameter:
    """A list of `choices`, or a range whose values are multiples of `q` if that is given."""

    choices: tuple[str, ...] = ()  # As JSON, since Optuna stores no lists or mappings.
    low: float = 0
    high: float = 0
    log: bool = False
    q: float | None = None

    @classmethod
    def parse(cls, spec: Any) -> Self:
        if not isinstance(spec, dict):
            raise ValueError("give it `values`, or `min` and `max`")
        given, kind = set(spec) - {"distribution"}, spec.get("distribution")
        if given in ({"value"}, {"values"}) and kind in (None, "constant", "categorical"):
            values = spec.get("values", [spec.get("value")])
            if not isinstance(values, list) or not values:
                raise ValueError("`values` must be a list that is not empty")
            return cls(tuple(dict.fromkeys(json.dumps(each, default=str) for each in values)))
        if given - {"q"} != {"min", "max"}:
            raise ValueError("give it either `values`, or `min` and `max`")

        low, high, q = spec["min"], spec["max"], spec.get("q", 1)
        if not all(type(each) in (int, float) and math.isfinite(each) for each in (low, high, q)):
            raise ValueError("`min`, `max` and `q` must be numbers")
        kind = kind or ("int_uniform" if type(low) is type(high) is int else "uniform")
        if kind not in _RANGES:
            raise ValueError(f"the distribution of a range is one of {', '.join(_RANGES)}")
        if "q" in spec and not kind.startswith("q_"):
            raise ValueError("`q` needs the distribution q_uniform or q_log_uniform_values")
        if low > high or q <= 0 or ("log" in kind and low <= 0):
            raise ValueError("`min` cannot pass `max`; `q`, and a log scale's `min`, are above 0")
        return cls((), low, high, "log" in kind, q if kind.startswith(("q_", "int_")) else None)

    def suggest(self, trial: Trial, key: str) -> Any:
        if self.choices:
            return json.loads(str(trial.suggest_categorical(key, self.choices)))
        if self.q and not self.log:
            ends = round(self.low / self.q), round(self.high / self.q)
            return self._rounded(trial.suggest_int(key, *ends) * self.q)
        return self._rounded(trial.suggest_float(key, self.low, self.high, log=self.log))

    def example(self) -> Any:
        return json.loads(self.choices[0]) if self.choices else self._rounded(self.low)

    def _rounded(self, value: float) -> float:
        return round(round(value / self.q) * self.q, 12) if self.q else value


@dataclass(frozen=True)
class Plan:
    """What to search: `parameters`, by dotted key, on top of `config`.

    Trials are ranked by `metric`, and the other `scores` are shown beside it.
    """

    name: str
    config: Config
    parameters: dict[str, Parameter]
    method: str
    metric: str
    scores: tuple[str, ...] = Classification.ranked_by

    @classmethod
    def read(
        cls,
        sweep: str | Path,
        overlays: ConfigSource,
        source: str | Path | None,
        settings: Mapping[str, Any],
    ) -> Self:
        """A key that `settings` sets is fixed at that value, and is not searched."""
        path = locate(sweep, "sweeps")
        content = read_yaml(path)
        if unknown := [entry for entry in content if entry not in _ENTRIES]:
            raise SlicewiseError(
                f"{path} has the entry {unknown[0]!r}; a sweep has {', '.join(_ENTRIES)}."
            )
        recipes = [_beside(path, each) for each in _listed(content.get("config") or [])]
        config = load_config([_DEFAULTS, *recipes, *_listed(overlays)], source, settings)
        parameters = {
            key: parameter
            for key, parameter in _parameters(content.get("parameters"), path).items()
            if not any(_covers(fixed, key) for fixed in settings)
        }
        if not parameters:
            raise SlicewiseError("Your options fix every parameter; there is nothing to search.")
        method = content.get("method", "bayes")
        if method not in METHODS:
            raise SlicewiseError(f"A sweep's method is one of {', '.join(METHODS)}.")
        plan = cls(path.stem, config, parameters, method, _metric(content.get("metric")))
        if method == "grid" and not 0 < plan.combinations <= _LARGEST_GRID:
            raise SlicewiseError(
                f"A grid needs `values` for every parameter, and at most {_LARGEST_GRID:,} "
                "combinations. Use the method bayes or random."
            )
        return plan

    def ranked_by(self, scores: tuple[str, ...]) -> Self:
        """Take the scores that the recipe has. The first ranks a sweep that names no metric."""
        if self.metric not in ("", *scores):
            raise SlicewiseError(f"This recipe's trials are ranked by one of {', '.join(scores)}.")
        return replace(self, metric=self.metric or scores[0], scores=scores)

    @property
    def combinations(self) -> int:
        return math.prod(len(parameter.choices) for parameter in self.parameters.values())

    def config_with(self, settings: Mapping[str, Any]) -> Config:
        config = copy.deepcopy(self.config)
        for key, value in settings.items():
            set_option(config, key, value)
        return config


def _listed(sources: Any) -> list[Any]:
    return list(sources) if isinstance(sources, list | tuple) else [sources]


def _beside(sweep: Path, recipe: Any) -> Any:
    """A recipe's file is named relative to the sweep's."""
    if isinstance(recipe, dict) or str(recipe) in shipped():
        return recipe
    return sweep.parent / Path(str(recipe)).expanduser()


def _covers(fixed: str, key: str) -> bool:
    fixed, key = (f"{each}.".replace(".init_args.", ".") for each in (fixed, key))
    return key.startswith(fixed)


def _parameters(specs: Any, path: Path, prefix: str = "") -> dict[str, Parameter]:
    if not isinstance(specs, dict) or not specs:
        raise SlicewiseError(f"{path} needs `parameters`: the config keys to search.")
    found: dict[str, Any] = {}
    for name, spec in specs.items():
        key = f"{prefix}{name}"
        if isinstance(spec, dict) and set(spec) == {"parameters"}:
            found |= _parameters(spec["parameters"], path, f"{key}.")
            continue
        _check_key(key)
        try:
            found[key] = Parameter.parse(spec)
        except ValueError as error:
            raise SlicewiseError(f"Bad parameter {key} in {path}: {error}.") from error
    return found


def _check_key(key: str) -> None:
    if any(_covers(f"trainer.{name}", key) for name in ("accelerator", "devices", "num_nodes")):
        raise SlicewiseError(f"Cannot search {key}: each trial runs on its worker's device.")
    if not (key == "seed_everything" or key.startswith(("model", "trainer.", "data.read"))):
        raise SlicewiseError(
            f"Cannot search {key}: trials share one data set and one split, so that their scores "
            "compare. Search keys under model, trainer or data.read, or seed_everything."
        )


def _metric(spec: Any) -> str:
    if not spec:
        return ""
    spec = spec if isinstance(spec, dict) else {"name": spec}
    name = str(spec.get("name")).removeprefix("validation/")
    if name not in GOALS or spec.get("goal", GOALS[name]) != GOALS[name]:
        known = ", ".join(f"validation/{metric} ({goal})" for metric, goal in GOALS.items())
        raise SlicewiseError(f"A sweep's metric is one of {known}.")
    return name
