"""Fitting with patient groups, which scikit-learn's `Pipeline` does not pass on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils.validation import has_fit_parameter

from slicewise_core.estimators.neighbours import usable_neighbours

# An estimator, or a list of steps that stands for a pipeline.
Estimator = Any


def as_estimator(estimator: Estimator) -> Estimator:
    """Turn a list of steps, and any list among them, into a pipeline."""
    if isinstance(estimator, list | tuple):
        return make_pipeline(*map(as_estimator, estimator))
    return estimator


def fit_estimator(
    estimator: Estimator,
    X: np.ndarray,
    y: np.ndarray,
    groups: np.ndarray | None = None,
    seed: int | None = None,
) -> Estimator:
    """Fit a copy. Whatever takes `groups` gets them; an unset `random_state` becomes `seed`."""
    copy = clone(as_estimator(estimator))
    unset = [
        name
        for name, value in copy.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    ]
    copy.set_params(**dict.fromkeys(unset, seed))
    _fit_in_place(copy, X, y, groups)
    return copy


def fit_steps(
    steps: Sequence[Estimator],
    X: np.ndarray,
    y: np.ndarray,
    groups: np.ndarray | None = None,
    seed: int | None = None,
) -> Pipeline:
    """Fit copies of `steps`, each on the output of the one before."""
    return fit_estimator(list(steps), X, y, groups, seed)


def _fit_in_place(
    estimator: Estimator, X: np.ndarray, y: np.ndarray, groups: np.ndarray | None
) -> None:
    if isinstance(estimator, KNeighborsClassifier):
        # More neighbours than a class has rows would give every slice the same answer.
        most = len(y) // len(np.unique(y))
        estimator.set_params(n_neighbors=usable_neighbours(estimator.n_neighbors, most))
    if isinstance(estimator, Pipeline):
        *transformers, last = [step for _, step in estimator.steps]
        for step in transformers:
            if step not in (None, "passthrough"):
                _fit_in_place(step, X, y, groups)
                X = step.transform(X)
        _fit_in_place(last, X, y, groups)
    elif has_fit_parameter(estimator, "groups"):
        estimator.fit(X, y, groups=groups)
    else:
        estimator.fit(X, y)
