"""A support vector machine with the inverse multiquadric kernel."""

from typing import Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.svm import SVC
from sklearn.utils import gen_batches

from slicewise_core.estimators.base import (
    EstimatorError,
    check_new_data,
    check_positive,
    check_training_data,
)

MAX_ROWS = 20_000  # Their kernel matrix takes 3.2 GB.
_PREDICTION_ROWS = 1024


def inverse_multiquadric(X: np.ndarray, Y: np.ndarray, c: float) -> np.ndarray:
    """1 / sqrt(|x - y|² + c), scaled to 1 at x = y so that `C` means the same for every `c`."""
    kernel = euclidean_distances(X.astype(np.float64), Y.astype(np.float64), squared=True)
    kernel += c
    return np.sqrt(np.divide(c, kernel, out=kernel), out=kernel)


class InverseMultiquadricSVC(ClassifierMixin, BaseEstimator):
    """An SVM with the kernel 1 / sqrt(|x - y|² + c), for up to 20,000 training rows.

    Args:
        C: The penalty on margin errors.
        c: The kernel's constant. By default, the summed variance of the training features.
        class_weight: `balanced` makes every class count the same.
    """

    def __init__(
        self,
        C: float = 1.0,
        c: float | None = None,
        class_weight: Literal["balanced"] | None = None,
    ) -> None:
        self.C = C
        self.c = c
        self.class_weight = class_weight

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        X, y, self.classes_ = check_training_data(self, X, y)
        if len(X) > MAX_ROWS:
            raise EstimatorError(
                f"The inverse multiquadric SVM takes up to {MAX_ROWS:,} rows, not {len(X):,}; "
                "use sklearn.svm.SVC."
            )
        self.c_ = (float(X.var(axis=0).sum()) or 1.0) if self.c is None else self.c
        check_positive(c=self.c_)
        self.rows_ = X.copy()
        self.svc_ = SVC(C=self.C, kernel="precomputed", class_weight=self.class_weight)
        self.svc_.fit(inverse_multiquadric(X, X, self.c_), y)
        return self

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        X = check_new_data(self, X)
        kernels = (
            inverse_multiquadric(X[rows], self.rows_, self.c_)
            for rows in gen_batches(len(X), _PREDICTION_ROWS)
        )
        return np.concatenate([self.svc_.decision_function(kernel) for kernel in kernels])

    def predict(self, X: np.ndarray) -> np.ndarray:
        scores = self.decision_function(X)
        return self.classes_[scores.argmax(axis=1) if scores.ndim == 2 else 1 * (scores > 0)]
