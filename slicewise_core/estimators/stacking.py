"""Stacking whose meta-model learns from predictions for patients that the members have not seen."""

from typing import Literal, Self

import numpy as np

from slicewise_core.estimators.base import (
    Classifier,
    check_choice,
    check_members,
    check_new_data,
    check_training_data,
)
from slicewise_core.estimators.pipeline import Estimator, fit_estimator
from slicewise_core.estimators.scores import class_probabilities
from slicewise_core.estimators.validation import group_codes, grouped_splits


class GroupedStack(Classifier):
    """Classifiers whose grouped out-of-fold predictions train a meta-model.

    Args:
        members: The first-level classifiers by name. Each is a classifier or a list of steps.
        meta: The classifier, or list of steps, that combines them.
        inputs: What the meta-model gets of each member: its `probabilities`, or the number of
            the class that it predicts (`labels`).
        passthrough: Give the meta-model the features as well.
        n_folds: The number of grouped folds.
        random_state: Seeds the folds, and every classifier that has no seed of its own.
    """

    def __init__(
        self,
        members: dict[str, Estimator],
        meta: Estimator,
        inputs: Literal["probabilities", "labels"] = "probabilities",
        passthrough: bool = False,
        n_folds: int = 5,
        random_state: int | None = None,
    ) -> None:
        self.members = members
        self.meta = meta
        self.inputs = inputs
        self.passthrough = passthrough
        self.n_folds = n_folds
        self.random_state = random_state

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None) -> Self:
        check_choice("inputs", self.inputs, ("probabilities", "labels"))
        check_members(self.members)
        X, y, self.classes_ = check_training_data(self, X, y)
        groups, seed = group_codes(groups, len(y)), self.random_state

        def fit_members(rows: np.ndarray) -> dict[str, Estimator]:
            return {
                name: fit_estimator(member, X[rows], y[rows], groups[rows], seed)
                for name, member in self.members.items()
            }

        splits = grouped_splits(y, groups, self.n_folds, seed)
        self.estimators_ = fit_members(np.arange(len(y)))
        # The folds overwrite every row but those in the group of a class's only row.
        second_level = self._second_level(self.estimators_, X)
        for train, held in splits:
            second_level[held] = self._second_level(fit_members(train), X[held])
        # These rows often tie, and k-NN breaks ties by order, which tends to follow the class.
        order = np.random.default_rng(seed).permutation(len(y))
        self.meta_ = fit_estimator(self.meta, second_level[order], y[order], groups[order], seed)
        return self

    def _second_level(self, members: dict[str, Estimator], X: np.ndarray) -> np.ndarray:
        columns = [class_probabilities(fit, X, len(self.classes_)) for fit in members.values()]
        if self.inputs == "labels":
            columns = [column.argmax(axis=1) for column in columns]
        return np.column_stack([*columns, X] if self.passthrough else columns).astype(np.float64)

    def member_probabilities(self, X: np.ndarray) -> dict[str, np.ndarray]:
        """Each member's own probabilities."""
        X, n_classes = check_new_data(self, X), len(self.classes_)
        return {name: class_probabilities(m, X, n_classes) for name, m in self.estimators_.items()}

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        X = check_new_data(self, X)
        second_level = self._second_level(self.estimators_, X)
        return class_probabilities(self.meta_, second_level, len(self.classes_))
