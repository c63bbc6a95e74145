"""The input checks that our estimators share."""

from collections.abc import Sequence

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from slicewise_core.errors import SlicewiseError


class EstimatorError(SlicewiseError, ValueError):
    """Bad settings or data. scikit-learn expects a `ValueError` for these."""


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise EstimatorError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def check_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not isinstance(value, int | float | np.number) or not value > 0:
            raise EstimatorError(f"{name} must be a number above 0, not {value!r}.")


def check_sizes(sizes: Sequence[int]) -> None:
    if not isinstance(sizes, list | tuple) or min(sizes, default=0) < 1:
        raise EstimatorError(f"sizes must list one or more numbers from 1 up, not {sizes!r}.")


def check_members(members: object) -> None:
    if not isinstance(members, dict) or not members:
        raise EstimatorError("members must map one or more names to classifiers.")


def check_training_data(
    estimator: BaseEstimator, X: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the features, the labels as 0..K-1, and the K classes."""
    X, y = validate_data(estimator, X, y, dtype=[np.float64, np.float32])
    check_classification_targets(y)
    classes, codes = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise EstimatorError("The training data has only one class; give at least two.")
    return X, codes, classes


def check_new_data(estimator: BaseEstimator, X: np.ndarray) -> np.ndarray:
    check_is_fitted(estimator)
    return validate_data(estimator, X, reset=False, dtype=[np.float64, np.float32])


class NeedsLabels(BaseEstimator):
    """A transformer that learns from the classes."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


class Classifier(ClassifierMixin, BaseEstimator):
    """Predicts its most probable class."""

    classes_: np.ndarray

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def predict(self, X: np.ndarray) -> np.ndarray:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
