"""Class resampling that touches the training rows only."""

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.metaestimators import available_if

from slicewise_core.estimators.base import check_new_data, check_training_data
from slicewise_core.estimators.pipeline import Estimator, as_estimator, fit_estimator
from slicewise_core.estimators.validation import group_codes


def balanced_rows(y: np.ndarray, seed: int | None) -> np.ndarray:
    """List every row, with the smaller classes' rows repeated evenly to match the largest."""
    rng = np.random.default_rng(seed)
    largest = np.bincount(y).max()
    rows = [np.resize(rng.permutation(np.flatnonzero(y == c)), largest) for c in np.unique(y)]
    return np.sort(np.concatenate(rows))


class Resampled(ClassifierMixin, BaseEstimator):
    """Trains a classifier on classes of equal size, by repeating rows of the smaller ones.

    Args:
        estimator: The classifier, or a list of steps that ends in one.
        random_state: Seeds the choice of rows, and the classifier unless it has its own.
    """

    def __init__(self, estimator: Estimator, random_state: int | None = None) -> None:
        self.estimator = estimator
        self.random_state = random_state

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None) -> Self:
        X, y, self.classes_ = check_training_data(self, X, y)
        rows = balanced_rows(y, self.random_state)
        # A row's repeats share its group, so no inner split can part them.
        groups = group_codes(groups, len(y))[rows]
        self.estimator_ = fit_estimator(self.estimator, X[rows], y[rows], groups, self.random_state)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        X = check_new_data(self, X)
        return self.classes_[self.estimator_.predict(X)]

    @available_if(lambda self: hasattr(as_estimator(self.estimator), "predict_proba"))
    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        X = check_new_data(self, X)
        return self.estimator_.predict_proba(X)

    @available_if(lambda self: hasattr(as_estimator(self.estimator), "decision_function"))
    def decision_function(self, X: np.ndarray) -> np.ndarray:
        X = check_new_data(self, X)
        return self.estimator_.decision_function(X)
