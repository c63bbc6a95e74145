"""Ranking features, with no labels, by how far a model's answer moves without them."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from slicewise_core.explain.log_odds import log_odds
from slicewise_core.nn.novelty import Novelty

CORRELATED = 0.7
MOST_TRIALS = 1024

# The head scores about this many rows for the groups, and as many for single features.
_ROWS = 16 * MOST_TRIALS
_VALUES_PER_STEP = 2**22


@torch.no_grad()
def rank_features(
    logits: Callable[[Tensor], Tensor],
    features: Tensor,
    training: Novelty,
    names: Sequence[str],
    classes: Sequence[str],
) -> pd.DataFrame:
    """One row per feature, the most important first.

    Features are set to their training mean: correlated ones together, since one alone can be
    replaced by its neighbours, and then singly. Means and correlations come from `training`,
    so a single slice or a single class can be explained. Where there are many features, only the
    first rows of the (N, F) `features` are used.
    """
    mean = training.scale.mean
    groups = correlated_groups((training.axes * training.variances.sqrt()).cpu().numpy())
    together, _ = _effects(logits, features, mean, groups)
    order = np.argsort(-together, kind="stable")
    place = np.argsort(order)[groups]

    # The best groups' features are also tried singly; -1 stands for the rest.
    tried = np.argsort(place, kind="stable")[:MOST_TRIALS]
    singles = np.full(len(names), -1)
    singles[tried] = np.arange(len(tried))
    alone, favoured = _effects(logits, features, mean, singles)
    favours = np.where(alone > 0, np.take(classes, favoured), "")
    table = pd.DataFrame(
        {
            "feature": names,
            "importance": together[groups],
            "group": place + 1,
            "group_size": np.bincount(groups)[groups],
            "alone": np.append(alone, np.nan)[singles],
            "high_favours": np.append(favours, "")[singles],
        }
    )
    return table.sort_values(["group", "alone"], ascending=[True, False], ignore_index=True)


def correlated_groups(loadings: np.ndarray) -> np.ndarray:
    """Number the groups of F features whose correlations are `loadings @ loadings.T`.

    Each leader takes the free features that correlate with it, so no F × F matrix is formed.
    If that leaves too many groups, the smallest are joined in runs of neighbouring columns.
    """
    leaders = np.arange(len(loadings))
    strength = np.linalg.norm(loadings, axis=1)
    free = np.argsort(-strength, kind="stable")[: (strength >= CORRELATED).sum()]
    while len(free):
        near = np.abs(loadings[free] @ loadings[free[0]]) >= CORRELATED
        near[0] = True
        leaders[free[near]] = free[0]
        free = free[~near]
    _, groups, sizes = np.unique(leaders, return_inverse=True, return_counts=True)
    if len(sizes) <= MOST_TRIALS:
        return groups
    half, by_size = MOST_TRIALS // 2, np.argsort(-sizes, kind="stable")
    numbers = np.empty_like(sizes)
    numbers[by_size[:half]] = np.arange(half)
    rest = np.sort(by_size[half:])
    numbers[rest] = half + np.arange(len(rest)) * half // len(rest)
    return numbers[groups]


def _effects(
    logits: Callable[[Tensor], Tensor], features: Tensor, mean: Tensor, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Per group: the mean absolute change in log-odds, and the class that high values favour."""
    count = int(groups.max()) + 1
    features = features[: _ROWS // count]
    before = logits(features)
    targets = before.argmax(1)
    membership = torch.from_numpy(groups).to(features.device)
    trials = torch.arange(count, device=features.device)
    sizes, favoured = [], []
    for some in trials.split(max(_VALUES_PER_STEP // features.numel(), 1)):
        hidden = membership == some.unsqueeze(1)
        after = logits(mean.where(hidden.unsqueeze(1), features).flatten(0, 1))
        odds = log_odds(after, targets.repeat(len(some))).view(len(some), -1)
        sizes.append((odds - log_odds(before, targets)).abs().mean(1))
        high = (hidden.to(features.dtype) @ (features - mean).T).sign().unsqueeze(-1)
        gains = (high * (before - after.view(len(some), *before.shape))).sum(1)
        favoured.append(gains.nan_to_num(-torch.inf).argmax(1))
    # Rounding drops what is only the float error of another batch size.
    rounded = torch.cat(sizes).double().round(decimals=5)
    return rounded.cpu().numpy(), torch.cat(favoured).cpu().numpy()
