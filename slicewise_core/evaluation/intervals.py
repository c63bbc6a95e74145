"""95% intervals for scores on slices that come in groups.

Resampling can only repeat what was seen, so it calls six right answers of six a certainty. Here
each limit allows for one more group that is all wrong, or all right. With one slice per group that
is the exact interval of Clopper and Pearson. scripts/check_intervals.py measures the coverage.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

RESAMPLES = 1000
_TAIL = 0.025
_WEIGHTS_PER_CHUNK = 2**22


@dataclass(frozen=True)
class Rate:
    """A score from 0 to 1, and what each of G independent groups adds to it.

    Attributes:
        value: The score.
        residuals: (G,) how far each group pulls the score. Their squares sum to its variance.
        shares: (G,) each group's part of the denominator; they sum to 1.
        unseen: How many more groups a limit allows for.
    """

    value: float
    residuals: np.ndarray
    shares: np.ndarray
    unseen: float = 1.0

    @classmethod
    def of(cls, hits: np.ndarray, tries: np.ndarray) -> Self | None:
        """The ratio of two (G,) counts by group, or `None` if there was no try."""
        total = tries.sum()
        if total == 0:
            return None
        value = min(float(hits.sum() / total), 1.0)
        return cls(value, (hits - value * tries) / total, tries / total)

    @property
    def leverage(self) -> float:
        """The share of the group that a typical slice lies in: 1 / G if groups are of one size."""
        return float(self.shares @ self.shares)

    def limit(self, extreme: int) -> float:
        """The lower limit for `extreme` 0, and the upper one for 1."""
        from scipy.special import betaincinv  # Slow to import, and `predict` needs no interval.

        if abs(self.value - extreme) < 1e-12:
            return float(extreme)
        added = self.unseen * self.leverage
        mean = (self.value + added * extreme) / (1 + added)
        seen = self.residuals + (self.value - mean) * self.shares
        variance = (seen @ seen + added * self.leverage * (extreme - mean) ** 2) / (1 + added) ** 2
        # As many independent slices would give this variance (Korn and Graubard's effective size).
        size = mean * (1 - mean) / variance
        return float(betaincinv(size * mean, size * (1 - mean), abs(extreme - _TAIL)))


class Estimate(NamedTuple):
    """A score and its `[low, high]`. Either is `None` where the data cannot give it."""

    value: float | None
    interval: list[float] | None


def estimate(rates: Iterable[Rate | None]) -> Estimate:
    """The mean of the rates that are defined, such as one accuracy or each class's recall.

    The rates' own margins are added as correlated errors add (Zou and Donner's MOVER), so a rare
    class keeps all of its doubt. That can be too narrow where one mistake counts in two classes,
    so the interval also holds that of the mean taken as one rate. One group gives no interval.
    """
    defined = [rate for rate in rates if rate is not None]
    if not defined:
        return Estimate(None, None)
    mean = replace(
        defined[0],
        value=sum(rate.value for rate in defined) / len(defined),
        residuals=np.mean([rate.residuals for rate in defined], axis=0),
        shares=np.mean([rate.shares for rate in defined], axis=0),
    )
    if len(mean.shares) < 2:
        return Estimate(mean.value, None)
    low = min(mean.value - _margin(defined, 0), mean.limit(0))
    high = max(mean.value + _margin(defined, 1), mean.limit(1))
    # A ratio over few groups is biased, and unlike noise the bias stays in a mean over classes.
    correction = float(np.mean([rate.residuals @ rate.shares for rate in defined]))
    low, high = low + min(correction, 0), high + max(correction, 0)
    return Estimate(mean.value, [max(low, 0.0), min(high, 1.0)])


def _margin(rates: Sequence[Rate], extreme: int) -> float:
    margins = np.array([rate.limit(extreme) - rate.value for rate in rates])
    # Rates err together as they were seen to, and as far as they rest on the same groups.
    seen = np.stack([rate.residuals for rate in rates])
    unseen = np.stack([rate.shares * rate.leverage**0.5 * (extreme - rate.value) for rate in rates])
    errors = np.hstack([seen, unseen])
    directions = errors / np.linalg.norm(errors, axis=1, keepdims=True).clip(min=1e-100)
    return float(np.linalg.norm(margins @ directions)) / len(rates)


def bootstrap_estimates(
    statistics: Callable[[np.ndarray], Mapping[str, np.ndarray]],
    points: Mapping[str, float],
    groups: np.ndarray,
    seed: int,
) -> dict[str, Estimate]:
    """Percentile intervals from drawing whole groups, for scores that are not rates.

    Args:
        statistics: Maps (B, N) counts of how often each row was drawn to named (B,) values.
        points: The same values on the rows as they are.
        groups: (N,) group numbers from 0, without gaps.
        seed: Fixes the draws.
    """
    n_groups = int(groups.max()) + 1
    if n_groups < 2:
        return {name: Estimate(point, None) for name, point in points.items()}
    rng = np.random.default_rng(seed)
    step = max(1, _WEIGHTS_PER_CHUNK // len(groups))
    chunks = [
        statistics(_draw_groups(rng, min(step, RESAMPLES - start), n_groups).take(groups, axis=1))
        for start in range(0, RESAMPLES, step)
    ]
    estimates = {}
    for name, point in points.items():
        values = np.concatenate([chunk[name] for chunk in chunks])
        low, high = np.quantile(values, [_TAIL, 1 - _TAIL]).tolist()
        # Resampling biases some scores, the calibration error above all.
        estimates[name] = Estimate(point, [min(low, point), max(high, point)])
    return estimates


def _draw_groups(rng: np.random.Generator, resamples: int, n_groups: int) -> np.ndarray:
    """(resamples, n_groups) counts of how often each group was drawn."""
    draws = rng.integers(n_groups, size=(resamples, n_groups))
    draws += n_groups * np.arange(resamples)[:, None]
    return np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape).astype(np.float64)
