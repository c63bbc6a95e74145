"""Forward selection and backward elimination, judged on held-out patients."""

from typing import Literal, Self

import numpy as np
from scipy.linalg.blas import dger
from sklearn.utils.class_weight import compute_sample_weight

from slicewise_core.estimators.base import check_choice, check_positive, check_training_data
from slicewise_core.estimators.pipeline import Estimator
from slicewise_core.estimators.selection import Selector, ranked_features, standardised
from slicewise_core.estimators.validation import (
    JUDGE_PENALTY,
    Splits,
    group_codes,
    grouped_splits,
    validation_score,
)

_RIDGE_CANDIDATES = 512
_REFIT_CANDIDATES = 32


class _RidgeFold:
    """One fold's ridge classifier, which can price every next step without a refit.

    Its table holds the normal equations above the held-out rows, with a column per feature and
    per class. A Gauss-Jordan exchange on a feature takes it into the model, or out again, and
    leaves the held-out residuals in the lower right.
    """

    def __init__(self, X: np.ndarray, y: np.ndarray, train: np.ndarray, held: np.ndarray) -> None:
        self.size = X.shape[1]
        weights = compute_sample_weight("balanced", y)
        rows = np.hstack([X, np.eye(y.max() + 1)[y]])
        rows -= np.average(rows[train], axis=0, weights=weights[train])
        rows *= np.sqrt(weights)[:, None]
        normal = rows[train, : self.size].T @ rows[train]
        normal += JUDGE_PENALTY * np.eye(*normal.shape)
        # QR keeps the held-out sums of squares in no more rows than there are columns.
        self.table = np.asfortranarray(np.vstack([normal, np.linalg.qr(rows[held], mode="r")]))

    def gains(self) -> np.ndarray:
        """The fall in held-out squared error if each feature were toggled."""
        n, table = self.size, self.table
        steps = table[:n, n:] / table.diagonal()[:n, None]
        directions, residuals = table[n:, :n], table[n:, n:]
        lengths = np.einsum("ij,ij->j", directions, directions)
        return (steps * (2 * directions.T @ residuals - lengths[:, None] * steps)).sum(axis=1)

    def toggle(self, feature: int) -> None:
        pivot = self.table[feature, feature]
        row, column = self.table[feature].copy(), self.table[:, feature] / pivot
        self.table = dger(-1.0, column, row, a=self.table, overwrite_a=True)
        self.table[:, feature], self.table[feature] = column, -row / pivot
        self.table[feature, feature] = 1 / pivot


class SequentialSelector(Selector):
    """Adds or removes one feature at a time, whichever does best on held-out patients.

    Args:
        n_features: The number of features to end with.
        direction: `forward` starts with none; `backward` starts with all candidates.
        estimator: The classifier whose balanced accuracy judges a step; it is refitted for every
            candidate. The default, a ridge classifier's squared error, needs no refits.
        n_candidates: Search among this many features, the best by ANOVA. The default is 512, or
            32 with an `estimator`, and at least twice `n_features`.
        n_folds: The number of grouped validation folds.
        random_state: Seeds the folds and the classifier.
    """

    def __init__(
        self,
        n_features: int = 16,
        direction: Literal["forward", "backward"] = "forward",
        estimator: Estimator | None = None,
        n_candidates: int | None = None,
        n_folds: int = 3,
        random_state: int | None = None,
    ) -> None:
        self.n_features = n_features
        self.direction = direction
        self.estimator = estimator
        self.n_candidates = n_candidates
        self.n_folds = n_folds
        self.random_state = random_state

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None) -> Self:
        check_choice("direction", self.direction, ("forward", "backward"))
        usual = _RIDGE_CANDIDATES if self.estimator is None else _REFIT_CANDIDATES
        n_candidates = self.n_candidates or max(usual, 2 * self.n_features)
        check_positive(n_features=self.n_features, n_candidates=n_candidates)
        X, y, _ = check_training_data(self, X, y)
        groups = group_codes(groups, len(y))
        splits = grouped_splits(y, groups, self.n_folds, self.random_state)
        self.selected_ = ranked_features(X, y, "anova")[:n_candidates]
        if len(self.selected_) > self.n_features:
            self.selected_ = self.selected_[self._search(X[:, self.selected_], y, groups, splits)]
        return self

    def _search(
        self, X: np.ndarray, y: np.ndarray, groups: np.ndarray, splits: Splits
    ) -> np.ndarray:
        backward = self.direction == "backward"
        kept = np.full(X.shape[1], backward)
        folds = []
        if self.estimator is None:
            X = standardised(X)
            folds = [_RidgeFold(X, y, train, held) for train, held in splits]
        for fold in folds:
            for feature in np.flatnonzero(kept).tolist():
                fold.toggle(feature)

        def score_if_toggled(feature: int) -> float:
            columns = X[:, kept ^ (np.arange(len(kept)) == feature)]
            return validation_score(self.estimator, columns, y, groups, splits, self.random_state)

        while kept.sum() != self.n_features:
            options = np.flatnonzero(kept == backward)
            if backward:
                options = options[::-1]  # A tie then removes the weaker feature.
            if folds:
                scores = np.sum([fold.gains() for fold in folds], axis=0)[options]
            else:
                scores = np.array([score_if_toggled(feature) for feature in options.tolist()])
            best = options[scores.argmax()]
            kept[best] = not backward
            for fold in folds:
                fold.toggle(best)
        return kept
