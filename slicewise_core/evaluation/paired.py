"""The paired test between two models that scored the same slices."""

from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from scipy.special import ndtr

from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.intervals import Rate, estimate
from slicewise_core.evaluation.outcomes import Outcomes, probability_columns, require_columns
from slicewise_core.evaluation.scores import class_rates, overall_rates

PairedMetric = Literal["accuracy", "balanced_accuracy", "roc_auc"]

PERMUTATIONS = 19_999
# With gains of more sizes than this their sum is as good as normal, and drawing signs is slow.
_MAX_SIZES_DRAWN = 200
_SLICE = ["path", "slice", "label"]


def paired_test(
    predictions_a: pd.DataFrame,
    predictions_b: pd.DataFrame,
    *,
    metric: PairedMetric = "accuracy",
    seed: int = 0,
) -> dict[str, Any]:
    """Test whether two models score differently on the same slices, given in any order.

    Args:
        predictions_a: The columns path, slice, label, prediction and group; for `roc_auc` also
            p_<class>, and fold if there are folds. Its groups, or blocks, serve both models.
        predictions_b: The other model's predictions.
        metric: The score to compare.
        seed: Fixes the random swaps.

    Returns:
        `metric`; the `difference`, a minus b; its 95% `interval`; and the two-sided `p_value` from
        swapping the models within groups at random. The last three are `None` if there is no AUC.
    """
    if metric not in get_args(PairedMetric):
        raise SlicewiseError(f"Cannot test {metric!r}: use {', '.join(get_args(PairedMetric))}.")
    a, b = map(_in_order, (predictions_a, predictions_b))
    if not a[_SLICE].equals(b[_SLICE]):
        raise SlicewiseError("A paired test needs predictions for the same slices and labels.")
    b = b.assign(group=a["group"], block=a.get("block", a["group"]))
    pairs = zip(_rates(a, metric), _rates(b, metric), strict=True)
    # Each difference is moved from -1..1 to 0..1, so that it has an interval like any rate.
    leads = [
        replace(x, value=0.5 + (x.value - y.value) / 2, residuals=(x.residuals - y.residuals) / 2)
        for x, y in pairs
        if x is not None and y is not None
    ]
    value, interval = estimate(leads)
    if value is None:
        return {"metric": metric, "difference": None, "interval": None, "p_value": None}
    gains = np.sum([lead.residuals + (lead.value - 0.5) * lead.shares for lead in leads], axis=0)
    return {
        "metric": metric,
        "difference": 2 * value - 1,
        "interval": interval and [2 * limit - 1 for limit in interval],
        "p_value": _sign_flip_p_value(gains, seed),
    }


def _in_order(predictions: pd.DataFrame) -> pd.DataFrame:
    require_columns(predictions, [*_SLICE, "prediction", "group"])
    as_text = predictions.astype(dict.fromkeys([*_SLICE, "prediction"], str))
    return as_text.sort_values(_SLICE, kind="stable", ignore_index=True)


def _rates(predictions: pd.DataFrame, metric: PairedMetric) -> list[Rate | None]:
    """The rates that the metric is the mean of, in an order that the labels alone decide."""
    labelled = sorted(set(predictions["label"]))
    classes = labelled + sorted(set(predictions["prediction"]) - set(labelled))
    if metric != "roc_auc":  # The others need no probabilities.
        predictions = predictions.assign(**dict.fromkeys(probability_columns(classes), 0.0))
    outcomes = Outcomes.from_table(predictions, classes)
    return overall_rates(outcomes, [class_rates(outcomes, k) for k in range(len(labelled))])[metric]


def _sign_flip_p_value(gains: np.ndarray, seed: int) -> float:
    """How often random signs on the gains give a total at least as far from zero."""
    sizes, counts = np.unique(np.abs(gains).round(14), return_counts=True)
    if len(sizes) > _MAX_SIZES_DRAWN:
        return float(2 * ndtr(-abs(gains.sum()) / np.linalg.norm(gains)))
    rng = np.random.default_rng(seed)
    totals = np.zeros(PERMUTATIONS)
    # Gains of one size need only a count of how many stay positive.
    for size, count in zip(sizes, counts, strict=True):
        totals += size * (2 * rng.binomial(count, 0.5, PERMUTATIONS) - count)
    as_far = np.abs(totals) >= abs(gains.sum()) - 1e-9
    return float((as_far.sum() + 1) / (PERMUTATIONS + 1))
