"""Feature selection by a score of each feature, by correlation, and by validation."""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from scipy.special import entr
from scipy.stats import rankdata
from sklearn.feature_selection import SelectorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_is_fitted

from slicewise_core.estimators.base import (
    NeedsLabels,
    check_choice,
    check_positive,
    check_sizes,
    check_training_data,
)
from slicewise_core.estimators.pipeline import Estimator
from slicewise_core.estimators.validation import (
    group_codes,
    grouped_splits,
    judge_or_default,
    validation_score,
)

Criterion = Literal["anova", "mutual_information"]

_BINS = 10


def standardised(X: np.ndarray) -> np.ndarray:
    return StandardScaler().fit_transform(X.astype(np.float64))


def correlation_ratio(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """How far the class explains each feature, from 0 to 1. It ranks as ANOVA's F does."""
    members = y == np.unique(y)[:, None]
    class_sums = members @ standardised(X)
    return np.sqrt((class_sums**2 / members.sum(axis=1, keepdims=True)).sum(axis=0) / len(y))


def mutual_information(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The nats that each feature's decile tells of the class.

    scikit-learn's estimate counts nearest neighbours, which are mostly slices of one patient.
    """
    bins = (rankdata(X, method="min", axis=0).astype(np.int64) - 1) * _BINS // len(y)
    shape = (X.shape[1], _BINS, y.max() + 1)
    cells = np.ravel_multi_index((np.arange(X.shape[1]), bins, y[:, None]), shape)
    joint = np.bincount(cells.ravel(), minlength=int(np.prod(shape))).reshape(shape) / len(y)
    return entr(joint.sum(1)).sum(1) + entr(joint.sum(2)).sum(1) - entr(joint).sum((1, 2))


def ranked_features(X: np.ndarray, y: np.ndarray, criterion: Criterion) -> np.ndarray:
    """The columns' numbers, the most telling first."""
    check_choice("criterion", criterion, ("anova", "mutual_information"))
    scores = correlation_ratio(X, y) if criterion == "anova" else mutual_information(X, y)
    return np.argsort(-scores, kind="stable")


class Selector(SelectorMixin, NeedsLabels):
    """Keeps the columns that `selected_` numbers, in their first order."""

    selected_: np.ndarray

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return np.isin(np.arange(self.n_features_in_), self.selected_)


class FixedSelector(Selector):
    """Keeps all the features but some.

    Args:
        dropped: The numbers of those columns.
    """

    def __init__(self, dropped: Sequence[int] = ()) -> None:
        self.dropped = dropped

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        X, _, _ = check_training_data(self, X, y)
        self.selected_ = np.setdiff1d(np.arange(X.shape[1]), self.dropped)
        return self


class FilterSelector(Selector):
    """Keeps the features that tell most about the class, each judged alone.

    Args:
        n_features: The most features to keep.
        criterion: `anova`, or `mutual_information`, which also sees a difference in spread.
    """

    def __init__(self, n_features: int = 50, criterion: Criterion = "anova") -> None:
        self.n_features = n_features
        self.criterion = criterion

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        check_positive(n_features=self.n_features)
        X, y, _ = check_training_data(self, X, y)
        self.selected_ = ranked_features(X, y, self.criterion)[: self.n_features]
        return self


class CorrelationSelector(Selector):
    """Adds features that correlate with the class but not with each other, while that helps.

    A set's merit is its summed correlation with the class, over the root of its summed
    correlations with itself.

    Args:
        max_features: The most features to keep.
    """

    def __init__(self, max_features: int = 50) -> None:
        self.max_features = max_features

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        check_positive(max_features=self.max_features)
        X, y, _ = check_training_data(self, X, y)
        relevance, X = correlation_ratio(X, y), standardised(X)
        selected: list[int] = []
        overlap = np.zeros(X.shape[1])  # Each feature's summed correlation with the selected.
        merit, redundancy = -1.0, 0.0
        while len(selected) < self.max_features:
            merits = (relevance[selected].sum() + relevance) / np.sqrt(redundancy + 2 * overlap + 1)
            merits[selected] = -np.inf
            best = int(merits.argmax())
            if merits[best] <= merit + 1e-12:
                break
            merit, redundancy = merits[best], redundancy + 2 * overlap[best] + 1
            overlap += np.abs(X[:, best] @ X) / len(X)
            selected.append(best)
        self.selected_ = np.array(selected)
        return self


class ValidatedSelector(Selector):
    """Keeps as many top-ranked features as give a classifier its best score on held-out patients.

    Args:
        sizes: The numbers of features to try, besides all of them. The smallest wins a tie.
        estimator: The classifier that judges them; by default, ridge on scaled features.
        criterion: What ranks the features: `anova` or `mutual_information`.
        n_folds: The number of grouped validation folds.
        random_state: Seeds the folds and the classifier.
    """

    def __init__(
        self,
        sizes: Sequence[int] = (32, 64, 128, 256, 512),
        estimator: Estimator | None = None,
        criterion: Criterion = "anova",
        n_folds: int = 3,
        random_state: int | None = None,
    ) -> None:
        self.sizes = sizes
        self.estimator = estimator
        self.criterion = criterion
        self.n_folds = n_folds
        self.random_state = random_state

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None) -> Self:
        check_sizes(self.sizes)
        X, y, _ = check_training_data(self, X, y)
        groups, seed = group_codes(groups, len(y)), self.random_state
        splits = grouped_splits(y, groups, self.n_folds, seed)
        self.validation_scores_ = {}
        for size in sorted({min(size, X.shape[1]) for size in (*self.sizes, X.shape[1])}):
            # The ranking is a step of each fold's fit, or the held-out rows would help to pick.
            steps = [FilterSelector(size, self.criterion), judge_or_default(self.estimator)]
            self.validation_scores_[size] = validation_score(steps, X, y, groups, splits, seed)
        best = max(self.validation_scores_, key=self.validation_scores_.__getitem__)
        self.selected_ = ranked_features(X, y, self.criterion)[:best]
        return self
