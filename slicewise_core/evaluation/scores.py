"""The scores of a set of outcomes, each with its interval."""

import numpy as np
import torch
from torchmetrics.functional.classification import multiclass_confusion_matrix

from slicewise_core.estimators.accuracy import mean_recall
from slicewise_core.evaluation.calibration import BINS, confidence_bins, expected_calibration_error
from slicewise_core.evaluation.intervals import Estimate, Rate, bootstrap_estimates, estimate
from slicewise_core.evaluation.outcomes import Outcomes
from slicewise_core.evaluation.ranking import class_auc

BETA = 2
_EPSILON = np.finfo(np.float64).eps


def confusion_matrix(outcomes: Outcomes) -> np.ndarray:
    """(K, K) counts, with a row for each true class."""
    return multiclass_confusion_matrix(
        torch.tensor(outcomes.predicted), torch.tensor(outcomes.labels), outcomes.n_classes
    ).numpy()


def class_rates(outcomes: Outcomes, k: int) -> dict[str, Rate | None]:
    """The scores of class `k` against the rest; `None` where one is undefined."""
    actual, called = outcomes.labels == k, outcomes.predicted == k
    # An F score is a recall in which each false alarm counts as a fraction of a miss.
    f1, f_beta = (
        outcomes.rate(actual & called, beta**2 * actual + called) if actual.any() else None
        for beta in (1, BETA)
    )
    return {
        "precision": outcomes.rate(actual, called),
        "recall": outcomes.rate(called, actual),
        "specificity": outcomes.rate(~called, ~actual),
        "f1": f1,
        "f_beta": f_beta,
        "accuracy": outcomes.rate(actual == called),
        "roc_auc": class_auc(outcomes, k),
    }


def overall_rates(
    outcomes: Outcomes, by_class: list[dict[str, Rate | None]]
) -> dict[str, list[Rate | None]]:
    """For each overall score the rates that it is the mean of, given each class's rates."""
    return {
        "accuracy": [outcomes.rate(outcomes.correct)],
        "balanced_accuracy": [rates["recall"] for rates in by_class],
        "error_rate": [outcomes.rate(~outcomes.correct)],
        "macro_f1": [rates["f1"] for rates in by_class],
        "roc_auc": [rates["roc_auc"] for rates in by_class],
    }


def all_scores(
    outcomes: Outcomes, seed: int
) -> tuple[dict[str, Estimate], list[dict[str, Estimate]]]:
    """The overall scores, and those of each class."""
    by_class = [class_rates(outcomes, k) for k in range(outcomes.n_classes)]
    losses = _loss_scores(outcomes, seed)
    overall = {name: estimate(rates) for name, rates in overall_rates(outcomes, by_class).items()}
    confusion = confusion_matrix(outcomes)
    balanced = float(mean_recall(confusion.diagonal(), confusion.sum(axis=1)))
    overall["balanced_accuracy"] = overall["balanced_accuracy"]._replace(value=balanced)
    per_class = [
        {name: estimate([rate]) for name, rate in rates.items()} | {"log_loss": losses.pop(str(k))}
        for k, rates in enumerate(by_class)
    ]
    return overall | losses, per_class


def _loss_scores(outcomes: Outcomes, seed: int) -> dict[str, Estimate]:
    """`log_loss` and `ece`, and each class's log loss under its number."""
    is_label = outcomes.labels[:, None] == np.arange(outcomes.n_classes)
    likelihoods = np.where(is_label, outcomes.probabilities, 1 - outcomes.probabilities)
    by_class = 0.0 - np.log(likelihoods.clip(min=_EPSILON))  # a plain minus would give -0.0
    losses = np.column_stack([by_class[is_label], by_class])
    names = ["log_loss", *map(str, range(outcomes.n_classes))]
    overconfidence = outcomes.confidence - outcomes.correct
    binned = np.eye(BINS)[confidence_bins(outcomes.confidence)] * overconfidence[:, None]

    def resampled(counts: np.ndarray) -> dict[str, np.ndarray]:
        sizes = counts.sum(axis=1)
        means = dict(zip(names, (counts @ losses).T / sizes, strict=True))
        return means | {"ece": np.abs(counts @ binned).sum(axis=1) / sizes}

    points = dict(zip(names, losses.mean(axis=0).tolist(), strict=True))
    points["ece"] = expected_calibration_error(outcomes.confidence, outcomes.correct)
    return bootstrap_estimates(resampled, points, outcomes.blocks, seed)
