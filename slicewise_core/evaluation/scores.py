"""The scores of a set of outcomes, and of many reweightings of it at once.

A name says where a score goes in metrics.json: "accuracy" is at the top, "per_class.recall" has
a value for each class, and "pairwise_auc" one for each pair. NaN stands for undefined.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torchmetrics.functional.classification import binary_auroc, multiclass_confusion_matrix

from slicewise_core.evaluation.calibration import BINS, confidence_bins, expected_calibration_error
from slicewise_core.evaluation.outcomes import Outcomes

Scores = dict[str, np.ndarray]
Pairs = Sequence[tuple[int, int]]

BETA = 2
_EPSILON = np.finfo(np.float64).eps


def confusion_matrix(outcomes: Outcomes) -> np.ndarray:
    """(K, K) counts, with a row for each true class."""
    return multiclass_confusion_matrix(
        torch.tensor(outcomes.predicted), torch.tensor(outcomes.labels), outcomes.n_classes
    ).numpy()


def point_scores(outcomes: Outcomes, pairs: Pairs) -> Scores:
    """Score the outcomes as they are."""
    confusion = confusion_matrix(outcomes)
    return {
        **count_scores(confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)),
        **_auc_scores(outcomes, pairs, _auc),
        **_loss_scores(outcomes, np.ones(len(outcomes))),
        "ece": np.array(expected_calibration_error(outcomes.confidence, outcomes.correct)),
    }


def weighted_scores(outcomes: Outcomes, pairs: Pairs, weights: np.ndarray) -> Scores:
    """Score B resamples at once; `weights` (B, N) says how often each of them holds each row."""
    one_hot = np.eye(outcomes.n_classes)
    actual, called = one_hot[outcomes.labels], one_hot[outcomes.predicted]
    overconfidence = outcomes.confidence - outcomes.correct
    binned = np.eye(BINS)[confidence_bins(outcomes.confidence)] * overconfidence[:, None]
    return {
        **count_scores(weights @ (actual * called), weights @ actual, weights @ called),
        **_auc_scores(outcomes, pairs, lambda *ranking: _weighted_auc(weights, *ranking)),
        **_loss_scores(outcomes, weights),
        "ece": np.abs(weights @ binned).sum(axis=1) / weights.sum(axis=1),
    }


def count_scores(hits: np.ndarray, actual: np.ndarray, called: np.ndarray) -> Scores:
    """Scores from (..., K) counts of right answers, true labels and predictions per class.

    These ratios are taken here because torchmetrics takes them in float32, where 90% falls short
    of 0.9, and turns an undefined one into 0.
    """
    total = actual.sum(axis=-1, keepdims=True)
    rejections = total - actual - called + hits
    recall = _ratio(hits, actual)
    f1, f_beta = (
        np.where(actual > 0, _ratio((1 + beta**2) * hits, beta**2 * actual + called), np.nan)
        for beta in (1, BETA)
    )
    return {
        "accuracy": hits.sum(axis=-1) / total[..., 0],
        "balanced_accuracy": _mean_of_defined(recall),
        "error_rate": (actual - hits).sum(axis=-1) / total[..., 0],
        "macro_f1": _mean_of_defined(f1),
        "per_class.precision": _ratio(hits, called),
        "per_class.recall": recall,
        "per_class.specificity": _ratio(rejections, total - actual),
        "per_class.f1": f1,
        "per_class.f_beta": f_beta,
        "per_class.accuracy": (hits + rejections) / total,
    }


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)


def _mean_of_defined(values: np.ndarray) -> np.ndarray:
    return _ratio(np.nansum(values, axis=-1), np.isfinite(values).sum(axis=-1))


def _loss_scores(outcomes: Outcomes, weights: np.ndarray) -> Scores:
    is_label = outcomes.labels[:, None] == np.arange(outcomes.n_classes)
    likelihoods = np.where(is_label, outcomes.probabilities, 1 - outcomes.probabilities)
    losses = -np.log(likelihoods.clip(min=_EPSILON))
    total = weights.sum(axis=-1, keepdims=True)
    return {
        "log_loss": weights @ losses[is_label] / total[..., 0],
        "per_class.log_loss": weights @ losses / total,
    }


def _rankings(outcomes: Outcomes, pairs: Pairs) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield (score of each row, positive rows, negative rows) per class, then per pair."""
    by_class = np.ascontiguousarray(outcomes.probabilities.T)
    members = [np.flatnonzero(outcomes.labels == k) for k in range(outcomes.n_classes)]
    for k, rows in enumerate(members):
        yield by_class[k], rows, np.flatnonzero(outcomes.labels != k)
    for a, b in pairs:
        yield by_class[a] - by_class[b], members[a], members[b]


def _auc_scores(outcomes: Outcomes, pairs: Pairs, auc: Callable[..., Any]) -> Scores:
    areas = np.stack([auc(*ranking) for ranking in _rankings(outcomes, pairs)], axis=-1)
    per_class, pairwise = np.split(areas, [outcomes.n_classes], axis=-1)
    return {
        "roc_auc": _mean_of_defined(per_class),
        "per_class.roc_auc": per_class,
        "pairwise_auc": pairwise,
    }


def _auc(score: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> float:
    if len(positives) == 0 or len(negatives) == 0:
        return np.nan
    # torchmetrics puts scores outside [0, 1] through a sigmoid, which would tie close ones.
    ranks = np.unique(score[np.concatenate([positives, negatives])], return_inverse=True)[1]
    is_positive = torch.arange(len(ranks)) < len(positives)
    area = binary_auroc(torch.tensor(ranks / len(ranks)), is_positive.long(), validate_args=False)
    return min(round(area.item(), 7), 1.0)  # float32 has no more digits


def _weighted_auc(
    weights: np.ndarray, score: np.ndarray, positives: np.ndarray, negatives: np.ndarray
) -> np.ndarray:
    """The share of positive-negative pairs in the right order; one sort serves all resamples."""
    negatives = negatives[np.argsort(score[negatives])]
    lowest = np.zeros((len(weights), len(negatives) + 1))  # the weight of the n lowest negatives
    np.cumsum(weights.take(negatives, axis=1), axis=1, out=lowest[:, 1:])
    below = lowest.take(np.searchsorted(score[negatives], score[positives], "left"), axis=1)
    not_above = lowest.take(np.searchsorted(score[negatives], score[positives], "right"), axis=1)
    positive_weights = weights.take(positives, axis=1)
    wins = np.einsum("bn,bn->b", positive_weights, below + not_above) / 2
    return _ratio(wins, positive_weights.sum(axis=1) * lowest[:, -1])
