"""From a table of scored predictions to the content of metrics.json."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from slicewise_core.evaluation.intervals import bootstrap_intervals, paired_test
from slicewise_core.evaluation.outcomes import Outcomes
from slicewise_core.evaluation.scores import (
    Pairs,
    Scores,
    confusion_matrix,
    point_scores,
    weighted_scores,
)
from slicewise_core.evaluation.subjects import pool_subjects, subject_keys

__all__ = ["evaluate", "paired_test", "pool_subjects"]

OVERALL = ("accuracy", "balanced_accuracy", "error_rate", "macro_f1", "roc_auc", "log_loss", "ece")


def evaluate(predictions: pd.DataFrame, classes: Sequence[str], seed: int = 0) -> dict[str, Any]:
    """Score predictions by slice, by fold and by subject, each with 95% intervals.

    Args:
        predictions: The columns label, prediction, group and p_<class>; subject and fold if known.
        classes: The model's classes, which need not all occur.
        seed: Fixes the bootstrap.

    Returns:
        Plain values ready for JSON, with None where undefined. docs/evaluation.md has the layout.
    """
    outcomes = Outcomes.from_table(predictions, classes)
    metrics = _all_scores(outcomes, classes, seed, counted_as="n_slices")
    if "fold" in predictions:
        folds = dict(list(predictions.groupby(predictions["fold"].astype(str))))
        metrics["folds"] = {
            name: _fold_scores(Outcomes.from_table(folds[name], classes), seed)
            for name in sorted(folds, key=lambda name: (len(name), name))  # 2 before 10
        }
    keys = subject_keys(predictions)
    if not keys["inferred"].all() or outcomes.n_groups < len(outcomes):
        pooled = pool_subjects(predictions, classes)
        metrics["subjects"] = {
            **_subject_scores(pooled, classes, seed),
            "n_inferred": int(pooled["inferred"].sum()),
            "n_left_out": len(keys.drop_duplicates()) - len(pooled),
        }
    return metrics


def _scores_and_limits(outcomes: Outcomes, pairs: Pairs, seed: int) -> tuple[Scores, Scores]:
    points = point_scores(outcomes, pairs)
    resampled = partial(weighted_scores, outcomes, pairs)
    limits = bootstrap_intervals(resampled, points, outcomes.groups, seed)
    # Resampling cannot vary a class that lies in one group, so its intervals would feign certainty.
    lone = [len(set(outcomes.groups[outcomes.labels == k])) < 2 for k in range(outcomes.n_classes)]
    for name in limits:
        if name.startswith("per_class."):
            limits[name][lone] = np.nan
    limits["pairwise_auc"][[lone[a] or lone[b] for a, b in pairs]] = np.nan
    return points, limits


def _all_scores(
    outcomes: Outcomes, classes: Sequence[str], seed: int, counted_as: str
) -> dict[str, Any]:
    pairs = list(combinations(range(len(classes)), 2))
    points, limits = _scores_and_limits(outcomes, pairs, seed)
    confusion = confusion_matrix(outcomes)
    details = _details(points, classes, pairs)
    for name, support in zip(classes, confusion.sum(axis=1).tolist(), strict=True):
        details["per_class"][name]["support"] = support
    return {
        **_overall(points),
        counted_as: len(outcomes),
        "n_groups": outcomes.n_groups,
        "classes": list(classes),
        "majority": _majority_scores(outcomes, classes),
        **details,
        "confusion": confusion.tolist(),
        "intervals": _overall(limits) | _details(limits, classes, pairs),
    }


def _fold_scores(outcomes: Outcomes, seed: int) -> dict[str, Any]:
    points, limits = _scores_and_limits(outcomes, [], seed)
    return {
        **_overall(points),
        "n_slices": len(outcomes),
        "n_groups": outcomes.n_groups,
        "intervals": _overall(limits),
    }


def _subject_scores(pooled: pd.DataFrame, classes: Sequence[str], seed: int) -> dict[str, Any]:
    if pooled.empty:
        return dict.fromkeys(OVERALL) | {"n_subjects": 0}
    return _all_scores(Outcomes.from_table(pooled, classes), classes, seed, counted_as="n_subjects")


def _majority_scores(outcomes: Outcomes, classes: Sequence[str]) -> dict[str, Any]:
    """Score a model that knows only how common each class is among these outcomes."""
    shares = np.bincount(outcomes.labels, minlength=len(classes)) / len(outcomes)
    guess = Outcomes(
        labels=outcomes.labels,
        predicted=np.full(len(outcomes), shares.argmax()),
        probabilities=np.tile(shares, (len(outcomes), 1)),
        groups=outcomes.groups,
    )
    return {"class": classes[int(shares.argmax())], **_overall(point_scores(guess, []))}


def _plain(value: np.ndarray) -> Any:
    return None if np.isnan(value).any() else (value + 0.0).tolist()  # adding 0 turns -0 into 0


def _overall(scores: Scores) -> dict[str, Any]:
    return {name: _plain(scores[name]) for name in OVERALL}


def _details(scores: Scores, classes: Sequence[str], pairs: Pairs) -> dict[str, Any]:
    by_class = {name.split(".")[1]: values for name, values in scores.items() if "." in name}
    pairwise: dict[str, dict[str, Any]] = {name: {} for name in classes}
    for (a, b), area in zip(pairs, scores["pairwise_auc"], strict=True):
        pairwise[classes[a]][classes[b]] = pairwise[classes[b]][classes[a]] = _plain(area)
    return {
        "per_class": {
            name: {score: _plain(values[k]) for score, values in by_class.items()}
            for k, name in enumerate(classes)
        },
        "pairwise_auc": pairwise,
    }
