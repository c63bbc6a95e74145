"""A vote whose weights and calibration come from patients that the members have not seen."""

from typing import Literal, Self

import numpy as np
import torch
from scipy.special import softmax

from slicewise_core.estimators.accuracy import balanced_accuracy
from slicewise_core.estimators.base import (
    Classifier,
    EstimatorError,
    check_choice,
    check_members,
    check_new_data,
    check_training_data,
)
from slicewise_core.estimators.pipeline import Estimator, fit_estimator
from slicewise_core.estimators.resampling import Resampled
from slicewise_core.estimators.scores import class_logits
from slicewise_core.estimators.validation import group_codes, grouped_splits
from slicewise_core.nn.temperature import fit_temperature

_VALIDATION_FOLDS = 5  # One of them is held out.


def vote_weight(accuracy: float, rows: int, n_classes: int) -> float:
    """The log odds of being right, over chance: the best weight for independent voters."""
    accuracy = (accuracy * rows + 1) / (rows + n_classes)
    return max(float(np.log((n_classes - 1) * accuracy / (1 - accuracy))), 1e-6)


class WeightedVote(Classifier):
    """A vote of classifiers, each weighted by its balanced accuracy on held-out patients.

    Each is fitted twice: without a fifth of the groups, to find its weight and temperature, and
    then on all rows.

    Args:
        members: The voters by name. Each is a classifier or a list of steps.
        voting: `soft` averages calibrated probabilities; `hard` counts predictions.
        bystanders: Classifiers that are fitted and scored beside the members, but have no vote.
        resample: Give each classifier classes of equal size, after the validation rows are out.
        random_state: Seeds the split, and every classifier that has no seed of its own.
    """

    def __init__(
        self,
        members: dict[str, Estimator],
        voting: Literal["soft", "hard"] = "soft",
        bystanders: dict[str, Estimator] | None = None,
        resample: bool = False,
        random_state: int | None = None,
    ) -> None:
        self.members = members
        self.voting = voting
        self.bystanders = bystanders
        self.resample = resample
        self.random_state = random_state

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None) -> Self:
        check_choice("voting", self.voting, ("soft", "hard"))
        check_members(self.members)
        bystanders = self.bystanders or {}
        if shared := sorted(self.members.keys() & bystanders.keys()):
            raise EstimatorError(f"{shared[0]} is both a member and a bystander; rename one.")
        X, y, self.classes_ = check_training_data(self, X, y)
        groups, seed, n_classes = group_codes(groups, len(y)), self.random_state, len(self.classes_)
        train, held = grouped_splits(y, groups, _VALIDATION_FOLDS, seed)[0]

        self.estimators_, self.sharpness_, self.validation_scores_ = {}, {}, {}
        for name, member in (self.members | bystanders).items():
            estimator = Resampled(member) if self.resample else member
            trial = fit_estimator(estimator, X[train], y[train], groups[train], seed)
            logits = class_logits(trial, X[held], n_classes)
            self.sharpness_[name] = 1 / fit_temperature(torch.tensor(logits), torch.tensor(y[held]))
            self.validation_scores_[name] = balanced_accuracy(y[held], logits.argmax(axis=1))
            self.estimators_[name] = fit_estimator(estimator, X, y, groups, seed)

        weights = {
            name: vote_weight(self.validation_scores_[name], len(held), n_classes)
            for name in self.members
        }
        self.weights_ = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        return self

    def _calibrated(self, name: str, X: np.ndarray) -> np.ndarray:
        logits = class_logits(self.estimators_[name], X, len(self.classes_))
        return softmax(self.sharpness_[name] * logits, axis=1)

    def member_probabilities(self, X: np.ndarray) -> dict[str, np.ndarray]:
        """The calibrated probabilities of each member and bystander."""
        X = check_new_data(self, X)
        return {name: self._calibrated(name, X) for name in self.estimators_}

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        X = check_new_data(self, X)
        ballots = np.stack([self._calibrated(name, X) for name in self.weights_])
        if self.voting == "hard":
            ballots = np.eye(len(self.classes_))[ballots.argmax(axis=2)]
        return np.average(ballots, axis=0, weights=list(self.weights_.values()))
