"""Validation inside a training part, with each patient on one side only."""

import logging
from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import StandardScaler

from slicewise_core.estimators.accuracy import balanced_accuracy
from slicewise_core.estimators.base import EstimatorError
from slicewise_core.estimators.pipeline import Estimator, fit_estimator
from slicewise_core.splitting.stratify import stratified_parts

logger = logging.getLogger(__name__)

JUDGE_PENALTY = 10.0

Splits = Sequence[tuple[np.ndarray, np.ndarray]]


def group_codes(groups: np.ndarray | None, rows: int) -> np.ndarray:
    """Number the groups from 0. Without groups, each row is its own."""
    if groups is None:
        return np.arange(rows)
    if len(groups) != rows:
        raise EstimatorError(f"There are {len(groups)} groups for {rows} rows; give one per row.")
    return np.unique(groups, return_inverse=True)[1]


def grouped_splits(y: np.ndarray, groups: np.ndarray, n_folds: int, seed: int | None) -> Splits:
    """Make up to `n_folds` stratified (train, validation) pairs from numbered labels and groups.

    Unlike `StratifiedGroupKFold`, this accepts classes with fewer groups than folds, and keeps
    them in every training part: a class with one group is split by row, and a class with one
    row is never validated.
    """
    if n_folds < 2:
        raise EstimatorError(f"Validation needs at least 2 folds, not {n_folds}.")
    class_sizes = np.bincount(y)
    groups = groups.copy()
    for label in np.flatnonzero(class_sizes > 1):
        rows = np.flatnonzero(y == label)
        if np.ptp(groups[rows]) == 0:
            logger.warning("A class has one patient group, so inner validation splits that group.")
            groups[rows] = groups.max() + 1 + np.arange(len(rows))

    fold = stratified_parts(y, groups, [1] * n_folds, np.random.default_rng(seed))
    fold[np.isin(groups, groups[class_sizes[y] == 1])] = -1

    names = np.unique(fold[fold >= 0])
    if not len(names):
        raise EstimatorError("No rows are left to validate on; give each class two or more.")
    return [(np.flatnonzero(fold != name), np.flatnonzero(fold == name)) for name in names]


def judge_or_default(estimator: Estimator | None) -> Estimator:
    """The classifier that scores candidate features. The default is quick and needs no tuning."""
    if estimator is None:
        return [StandardScaler(), RidgeClassifier(alpha=JUDGE_PENALTY, class_weight="balanced")]
    return estimator


def validation_score(
    estimator: Estimator,
    X: np.ndarray,
    y: np.ndarray,
    groups: np.ndarray,
    splits: Splits,
    seed: int | None,
) -> float:
    """The balanced accuracy of out-of-fold predictions."""
    predicted = [
        fit_estimator(estimator, X[train], y[train], groups[train], seed).predict(X[held])
        for train, held in splits
    ]
    truth = [y[held] for _, held in splits]
    return balanced_accuracy(np.concatenate(truth), np.concatenate(predicted))
