"""The two nearest-neighbour classifiers of the Alzheimer survey that scikit-learn lacks."""

import logging
from typing import Literal, Self

import numpy as np
from scipy.special import softmax
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

from slicewise_core.estimators.base import (
    Classifier,
    EstimatorError,
    check_new_data,
    check_positive,
    check_training_data,
)

logger = logging.getLogger(__name__)


def usable_neighbours(asked: int, most: int) -> int:
    """Lower `n_neighbors` to what a small training set allows, and say so."""
    if asked > most:
        logger.warning("k-NN's n_neighbors is %d, not %d, as it has too few rows.", most, asked)
    return min(asked, most)


class RiemannianKNN(Classifier):
    """k-NN under the log-ratio distance, the Euclidean norm of log(x / y).

    A ratio needs positive numbers, so a feature that reaches 0 or less in training is first
    shifted until its least value is a hundredth of its range.

    Args:
        n_neighbors: The number of neighbours that vote.
        weights: `uniform`, or `distance` to let nearer ones count for more.
    """

    def __init__(
        self, n_neighbors: int = 5, weights: Literal["uniform", "distance"] = "uniform"
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        check_positive(n_neighbors=self.n_neighbors)
        X, y, self.classes_ = check_training_data(self, X, y)
        X = X.astype(np.float64)
        least, spread = X.min(axis=0), np.ptp(X, axis=0)
        self.shift_ = np.where(least > 0, 0, np.where(spread > 0, spread / 100, 1) - least)
        self.floor_ = (least + self.shift_) / 100
        self.knn_ = KNeighborsClassifier(
            usable_neighbours(self.n_neighbors, len(y)), weights=self.weights, algorithm="brute"
        ).fit(self._logarithms(X), y)
        return self

    def _logarithms(self, X: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(X + self.shift_, self.floor_))

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        logarithms = self._logarithms(check_new_data(self, X))
        return self.knn_.predict_proba(logarithms)


class FuzzyKNN(Classifier):
    """Fuzzy k-NN: neighbours pass on graded class memberships, weighted by their nearness.

    A training row belongs 51% to its own class; its neighbours' classes share the rest.

    Args:
        n_neighbors: The number of neighbours, both for memberships and for prediction.
        fuzziness: Above 1. A neighbour's weight is distance^(-2 / (fuzziness - 1)).
    """

    def __init__(self, n_neighbors: int = 15, fuzziness: float = 2.0) -> None:
        self.n_neighbors = n_neighbors
        self.fuzziness = fuzziness

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        check_positive(n_neighbors=self.n_neighbors)
        if self.fuzziness <= 1:
            raise EstimatorError(f"fuzziness must be above 1, not {self.fuzziness}.")
        X, y, self.classes_ = check_training_data(self, X, y)
        count = usable_neighbours(self.n_neighbors, len(y) - 1)
        self.index_ = NearestNeighbors(n_neighbors=count, algorithm="brute")
        neighbours = self.index_.fit(X.astype(np.float64)).kneighbors(return_distance=False)
        crisp = np.eye(len(self.classes_))[y]
        self.memberships_ = 0.51 * crisp + 0.49 * crisp[neighbours].mean(axis=1)
        return self

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        X = check_new_data(self, X).astype(np.float64)
        distances, neighbours = self.index_.kneighbors(X)
        # In logarithms, so that a distance of 0 takes all the weight and does not overflow.
        log_distances = np.log(np.maximum(distances, np.finfo(np.float64).tiny))
        weights = softmax(-2 / (self.fuzziness - 1) * log_distances, axis=1)
        return np.einsum("nk,nkc->nc", weights, self.memberships_[neighbours])
