"""A linear classifier for many slices of few patients."""

from typing import Self

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from slicewise_core.estimators.base import (
    Classifier,
    EstimatorError,
    check_new_data,
    check_positive,
    check_training_data,
)
from slicewise_core.estimators.validation import group_codes, grouped_splits

MAX_FEATURES = 4096  # Time grows with their cube.


def _means(X: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean row of each key, each key's first row, and each row's place among the means."""
    _, first, place, sizes = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    return csr_array((1 / sizes[place], (place, np.arange(len(X))))) @ X, first, place


class PatientLDA(Classifier):
    """Regularised discriminant analysis in which a patient, not a slice, is one observation.

    Ridge regression on each patient's mean finds the directions that part the classes. The
    classes are then placed along them by out-of-fold scores, since the training scores of so few
    patients lie too far apart. All classes are taken as equally likely.

    Args:
        penalty: The ridge penalty, in units of the patients' mean squared distance from their mean.
        within: How much to avoid directions in which one patient's slices differ; 0 ignores them.
        n_folds: The number of grouped folds.
        random_state: Seeds the folds.
    """

    def __init__(
        self,
        penalty: float = 1.0,
        within: float = 0.25,
        n_folds: int = 10,
        random_state: int | None = None,
    ) -> None:
        self.penalty = penalty
        self.within = within
        self.n_folds = n_folds
        self.random_state = random_state

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None) -> Self:
        check_positive(penalty=self.penalty)
        if self.within < 0:
            raise EstimatorError(f"within must be 0 or more, not {self.within}.")
        X, y, self.classes_ = check_training_data(self, X, y)
        if X.shape[1] > MAX_FEATURES:
            raise EstimatorError(
                f"PatientLDA takes up to {MAX_FEATURES:,} features, not {X.shape[1]:,}; "
                "put a CappedPCA before it."
            )
        X, groups = X.astype(np.float64), group_codes(groups, len(y))
        # A patient with slices of two classes counts once in each.
        cases = groups * len(self.classes_) + y

        splits = grouped_splits(y, groups, self.n_folds, self.random_state)
        centre, axes = self._ridge(X, y, cases)
        scores = (X - centre) @ axes
        for train, held in splits:
            fold_centre, fold_axes = self._ridge(X[train], y[train], cases[train])
            scores[held] = (X[held] - fold_centre) @ fold_axes

        scores, first, _ = _means(scores, cases)
        class_means, _, _ = _means(scores, y[first])
        residuals = scores - class_means[y[first]]
        floor = 1e-3 * scores.var(axis=0).mean() + 1e-12
        covariance = residuals.T @ residuals / len(scores) + floor * np.eye(scores.shape[1])
        weights = np.linalg.solve(covariance, class_means.T)
        self.coef_ = (axes @ weights).T
        self.intercept_ = -self.coef_ @ centre - (class_means * weights.T).sum(axis=1) / 2
        return self

    def _ridge(
        self, X: np.ndarray, y: np.ndarray, cases: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The centre, and a column of coefficients for each class but the last."""
        means, first, place = _means(X, cases)
        deviations, labels = X - means[place], y[first]
        weights = 1 / np.bincount(labels)[labels]
        weights /= weights.sum()
        centre = weights @ means
        weighted = (means - centre).T * weights
        scatter = weighted @ (means - centre) + self.within / len(X) * (deviations.T @ deviations)
        spread = means.var(axis=0).sum() or 1.0
        scatter[np.diag_indices_from(scatter)] += self.penalty * spread / len(means)
        return centre, np.linalg.solve(scatter, weighted @ np.eye(len(self.classes_))[labels, :-1])

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return softmax(check_new_data(self, X) @ self.coef_.T + self.intercept_, axis=1)
