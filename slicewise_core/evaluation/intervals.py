"""95% intervals from a bootstrap over groups, and the paired test between two models."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.outcomes import require_columns

RESAMPLES = 1000
PERMUTATIONS = 19_999
_WEIGHTS_PER_CHUNK = 2**22


def bootstrap_intervals(
    statistics: Callable[[np.ndarray], Mapping[str, np.ndarray]],
    points: Mapping[str, np.ndarray],
    groups: np.ndarray,
    seed: int,
) -> dict[str, np.ndarray]:
    """Percentile intervals from drawing whole groups with replacement.

    Args:
        statistics: Maps (B, N) counts of how often each row was drawn to named (B, ...) values.
        points: The same values on the rows as they are. Each interval is made to hold its point.
        groups: (N,) group numbers from 0, without gaps.
        seed: Fixes the draws.

    Returns:
        For each name the (..., 2) lower and upper limits; NaN if undefined or with one group.
    """
    n_groups = int(groups.max()) + 1
    if n_groups < 2:
        return {name: np.full((*np.shape(point), 2), np.nan) for name, point in points.items()}
    rng = np.random.default_rng(seed)
    step = max(1, _WEIGHTS_PER_CHUNK // len(groups))
    chunks = [
        statistics(_draw_groups(rng, min(step, RESAMPLES - start), n_groups).take(groups, axis=1))
        for start in range(0, RESAMPLES, step)
    ]
    return {
        name: _percentile_limits(np.concatenate([chunk[name] for chunk in chunks]), point)
        for name, point in points.items()
    }


def _draw_groups(rng: np.random.Generator, resamples: int, n_groups: int) -> np.ndarray:
    """(resamples, n_groups) counts of how often each group was drawn."""
    draws = rng.integers(n_groups, size=(resamples, n_groups))
    draws += n_groups * np.arange(resamples)[:, None]
    return np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape).astype(np.float64)


def _percentile_limits(values: np.ndarray, point: np.ndarray) -> np.ndarray:
    limits = np.full((*np.shape(point), 2), np.nan)
    defined = np.isfinite(values).any(axis=0)
    if defined.any():
        limits[defined] = np.nanquantile(values[:, defined], [0.025, 0.975], axis=0).T
    # Resampling biases some scores, the calibration error above all.
    return np.stack([np.minimum(limits[..., 0], point), np.maximum(limits[..., 1], point)], axis=-1)


def paired_test(
    predictions_a: pd.DataFrame,
    predictions_b: pd.DataFrame,
    *,
    metric: Literal["accuracy", "balanced_accuracy"] = "accuracy",
    seed: int = 0,
) -> dict[str, Any]:
    """Test whether two models score differently on the same slices, given in any order.

    Returns:
        `metric`; the `difference`, a minus b; its 95% `interval` from a bootstrap over groups;
        and the two-sided `p_value` from swapping the models within groups at random.
    """
    if metric not in ("accuracy", "balanced_accuracy"):
        raise SlicewiseError(f"Cannot test {metric!r}: use 'accuracy' or 'balanced_accuracy'.")
    (slices, correct_a), (slices_b, correct_b) = map(_in_order, (predictions_a, predictions_b))
    if not np.array_equal(slices[["path", "slice", "label"]], slices_b[["path", "slice", "label"]]):
        raise SlicewiseError("A paired test needs predictions for the same slices and labels.")
    gains = correct_a - correct_b
    groups = pd.factorize(slices["group"], use_na_sentinel=False)[0]
    # Either metric is the mean accuracy over strata: the classes, or one that holds every slice.
    strata = pd.factorize(slices["label"])[0] * (metric == "balanced_accuracy")
    members = np.eye(strata.max() + 1)[strata]

    def difference(weights: np.ndarray) -> dict[str, np.ndarray]:
        sizes = weights @ members
        means = weights @ (members * gains[:, None]) / sizes.clip(min=1)
        return {metric: means.sum(axis=-1) / (sizes > 0).sum(axis=-1)}

    point = difference(np.ones(len(gains)))
    limits = bootstrap_intervals(difference, point, groups, seed)[metric]
    group_gains = np.bincount(groups, gains / np.bincount(strata)[strata])
    return {
        "metric": metric,
        "difference": float(point[metric]),
        "interval": limits.tolist() if np.isfinite(limits).all() else None,
        "p_value": _sign_flip_p_value(group_gains, seed),
    }


def _in_order(predictions: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    require_columns(predictions, ["path", "slice", "label", "prediction", "group"])
    ordered = predictions.sort_values(["path", "slice", "label"], kind="stable")
    correct = ordered["label"].astype(str) == ordered["prediction"].astype(str)
    return ordered, correct.to_numpy(dtype=np.float64)


def _sign_flip_p_value(gains: np.ndarray, seed: int) -> float:
    """How often random signs on the gains give a total at least as far from zero."""
    rng = np.random.default_rng(seed)
    totals = np.zeros(PERMUTATIONS)
    # Gains of one size need only a count of how many stay positive.
    for size, count in zip(*np.unique(np.abs(gains), return_counts=True), strict=True):
        totals += size * (2 * rng.binomial(count, 0.5, PERMUTATIONS) - count)
    as_far = np.abs(totals) >= abs(gains.sum()) - 1e-12
    return float((as_far.sum() + 1) / (PERMUTATIONS + 1))
