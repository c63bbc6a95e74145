"""Projections whose size shrinks to what the training data allows."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.decomposition import PCA, FastICA
from sklearn.utils.validation import validate_data

from slicewise_core.estimators.accuracy import balanced_accuracy
from slicewise_core.estimators.base import (
    NeedsLabels,
    check_new_data,
    check_positive,
    check_sizes,
    check_training_data,
)
from slicewise_core.estimators.pipeline import Estimator, fit_estimator
from slicewise_core.estimators.validation import (
    group_codes,
    grouped_splits,
    judge_or_default,
)

# A direction with under this share of the first one's variance is rounding error.
_NEGLIGIBLE = 1e-10


def _principal_axes(
    X: np.ndarray, size: float, whiten: bool, seed: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean, and as rows the axes that `size` asks for and that have variance."""
    check_positive(n_components=size)
    X = X.astype(np.float64)
    if not np.ptp(X, axis=0).any():
        return X[0], np.eye(1, X.shape[1])
    pca = PCA(size if size < 1 else min(int(size), *X.shape), random_state=seed).fit(X)
    variance = pca.explained_variance_
    real = variance > _NEGLIGIBLE * variance[0]
    axes = pca.components_[real]
    return pca.mean_, axes / np.sqrt(variance[real, None]) if whiten else axes


class _Projection(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    mean_: np.ndarray
    components_: np.ndarray

    @property
    def n_components_(self) -> int:
        return len(self.components_)

    _n_features_out = n_components_

    def transform(self, X: np.ndarray) -> np.ndarray:
        return (check_new_data(self, X) - self.mean_) @ self.components_.T


class CappedPCA(_Projection):
    """PCA that keeps fewer components than asked for when the data has no more.

    Args:
        n_components: The most components to keep or, below 1, the share of variance to keep.
        whiten: Give each component a variance of 1.
        random_state: Seeds the solver for large data.
    """

    def __init__(
        self, n_components: int | float = 128, whiten: bool = False, random_state: int | None = None
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.random_state = random_state

    def fit(self, X: np.ndarray, y: np.ndarray | None = None) -> Self:
        self.mean_, self.components_ = _principal_axes(
            validate_data(self, X), self.n_components, self.whiten, self.random_state
        )
        return self


class CappedICA(_Projection):
    """Independent components, fewer than asked for when the data has no more.

    Args:
        n_components: The most components to keep.
        max_iter: The most FastICA iterations.
        random_state: Seeds the starting point.
    """

    def __init__(
        self, n_components: int = 32, max_iter: int = 500, random_state: int | None = None
    ) -> None:
        self.n_components = n_components
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: np.ndarray, y: np.ndarray | None = None) -> Self:
        X = validate_data(self, X)
        self.mean_, axes = _principal_axes(X, self.n_components, True, self.random_state)
        self.components_, self.n_iter_ = axes, 1
        if len(axes) > 1:
            ica = FastICA(whiten=False, max_iter=self.max_iter, random_state=self.random_state)
            ica.fit((X - self.mean_) @ axes.T)
            self.components_, self.n_iter_ = ica.components_ @ axes, ica.n_iter_
        return self


class ValidatedPCA(_Projection, NeedsLabels):
    """PCA of the size at which a classifier does best on held-out patients.

    Args:
        sizes: The numbers of components to try. The smallest wins a tie.
        estimator: The classifier that judges them; by default, ridge on scaled features.
        whiten: Give each component a variance of 1.
        n_folds: The number of grouped validation folds.
        random_state: Seeds the folds, the solver and the classifier.
    """

    def __init__(
        self,
        sizes: Sequence[int] = (16, 32, 64, 128, 256),
        estimator: Estimator | None = None,
        whiten: bool = False,
        n_folds: int = 3,
        random_state: int | None = None,
    ) -> None:
        self.sizes = sizes
        self.estimator = estimator
        self.whiten = whiten
        self.n_folds = n_folds
        self.random_state = random_state

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None) -> Self:
        check_sizes(self.sizes)
        X, y, _ = check_training_data(self, X, y)
        groups, seed = group_codes(groups, len(y)), self.random_state
        judge = judge_or_default(self.estimator)
        sizes = sorted({min(size, *X.shape) for size in self.sizes})

        truth, predicted = [], []
        for train, held in grouped_splits(y, groups, self.n_folds, seed):
            # The smaller sizes are the first columns of the largest, so one PCA serves all.
            Z = CappedPCA(sizes[-1], self.whiten, seed).fit(X[train]).transform(X)
            fits = [
                fit_estimator(judge, Z[train, :n], y[train], groups[train], seed) for n in sizes
            ]
            predicted.append([fit.predict(Z[held, :n]) for n, fit in zip(sizes, fits, strict=True)])
            truth.append(y[held])
        scores = [balanced_accuracy(np.hstack(truth), row) for row in np.hstack(predicted)]

        self.validation_scores_ = dict(zip(sizes, scores, strict=True))
        best = sizes[int(np.argmax(scores))]
        self.mean_, self.components_ = _principal_axes(X, best, self.whiten, seed)
        return self
