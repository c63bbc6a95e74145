"""ROC curves and their areas.

Each fold has a model of its own, with its own scale of probabilities. So slices are ranked within
their fold only, and the folds are then averaged.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torchmetrics.functional.classification import binary_roc

from slicewise_core.evaluation.intervals import Rate
from slicewise_core.evaluation.outcomes import Outcomes

FALSE_ALARMS = np.linspace(0, 1, 501)


def class_auc(outcomes: Outcomes, k: int) -> Rate | None:
    """The ROC AUC of class `k` against the rest."""
    is_class = outcomes.labels == k
    return _auc(outcomes, outcomes.probabilities[:, k], is_class, ~is_class)


def pair_auc(outcomes: Outcomes, a: int, b: int) -> Rate | None:
    """The ROC AUC of `p_a − p_b` on the slices of these two classes."""
    scores = outcomes.probabilities[:, a] - outcomes.probabilities[:, b]
    return _auc(outcomes, scores, outcomes.labels == a, outcomes.labels == b)


def roc_curve(outcomes: Outcomes, k: int) -> np.ndarray:
    """The recall of class `k` at each of `FALSE_ALARMS`. Its `class_auc` must be defined."""
    is_class = outcomes.labels == k
    curves, weights = [], []
    for positives, negatives, weight in _folds(outcomes, is_class, ~is_class):
        rows = np.concatenate([positives, negatives])
        false_alarms, recall, _ = binary_roc(
            torch.tensor(outcomes.probabilities[rows, k]), torch.tensor(is_class[rows]).long()
        )
        curves.append(np.interp(FALSE_ALARMS, false_alarms.numpy(), recall.numpy()))
        weights.append(weight)
    return np.average(curves, axis=0, weights=weights)


def _folds(
    outcomes: Outcomes, is_positive: np.ndarray, is_negative: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    """Yield the positive rows, the negative rows and the weight of each fold that has both."""
    for rows in outcomes.rows_by_fold:
        positives, negatives = rows[is_positive[rows]], rows[is_negative[rows]]
        if pairs := len(positives) * len(negatives):
            # Van Elteren's weight: the fold's size, if all folds have one mix of classes.
            yield positives, negatives, pairs / (len(positives) + len(negatives))


def _auc(
    outcomes: Outcomes, scores: np.ndarray, is_positive: np.ndarray, is_negative: np.ndarray
) -> Rate | None:
    """The share of pairs in the right order, with DeLong's variance summed by group."""
    in_order, weights = np.zeros((2, len(scores)))
    for positives, negatives, weight in _folds(outcomes, is_positive, is_negative):
        in_order[positives] = _share_below(scores[positives], scores[negatives])
        in_order[negatives] = 1 - _share_below(scores[negatives], scores[positives])
        weights[positives], weights[negatives] = weight / len(positives), weight / len(negatives)
    # The area is the mean of `in_order` over either side, and each side adds its own error.
    first, second = (outcomes.rate(in_order, weights * side) for side in (is_positive, is_negative))
    if first is None or second is None:
        return None
    # A tie is broken the same way for either of two classes, so that they get one interval.
    rarer = max(first, second, key=lambda side: (round(side.leverage, 12), side.shares.argmax()))
    # A group that looks just like the other class has only half of its pairs out of order.
    return Rate(first.value, first.residuals + second.residuals, rarer.shares, unseen=0.5)


def _share_below(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The share of `others` below each score; a tie counts half."""
    others = np.sort(others)
    below, not_above = others.searchsorted(scores, "left"), others.searchsorted(scores, "right")
    return (below + not_above) / (2 * len(others))
