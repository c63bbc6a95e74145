"""Finding the slices that show a lesion, when only whole studies have labels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from slicewise_core.evaluation.patients.attention import fit_attention
from slicewise_core.evaluation.patients.bags import Bags
from slicewise_core.nn.affine import affine
from slicewise_core.nn.pooling import attention_pool

_FOLDS = 4
_RIDGE = 100.0
_HEALTHY_SHARE = 0.98  # A lesion slice scores above this share of the healthy studies' slices.
_USUAL = 0.3  # The quantile that stands for a patient's own healthy slices.
_TIE = 0.02  # in AUC


class Finder(NamedTuple):
    """Tells one class's lesion slices from healthy ones.

    Attributes:
        label: The class.
        layer: (D + 1,) weights and a bias, which score a slice.
        threshold: The score above which a slice shows the lesion.
    """

    label: int
    layer: Tensor
    threshold: float

    def healthy_rows(self, codes: Tensor, bags: Bags) -> Tensor:
        """Return the rows of this class's bags that show no lesion. Each bag keeps its best."""
        if not len(rows := bags.rows[bags.labels == self.label]):
            return rows.flatten()
        scores = affine(codes, self.layer)[rows].masked_fill(rows < 0, math.nan)
        usual, best = scores.nanquantile(torch.tensor([_USUAL, 1.0]), dim=1, keepdim=True)
        # All of a patient's slices can score high, so a lesion must also stand out among them.
        stands_out = (scores > self.threshold) & (scores > (usual + best) / 2)
        return rows[~stands_out & (scores < best)]


def fit_finder(
    codes: Tensor, bags: Bags, groups: Tensor, label: int, negative: int
) -> Finder | None:
    """Return a finder of a class's lesions, if held-out studies show that they fill few slices.

    Args:
        codes: (N, D), the slices' main components.
        bags: The studies.
        groups: (N,) numbers of what a split must keep whole.
        label: The class.
        negative: The class that means "nothing found".
    """
    pair = bags.where((bags.labels == label) | (bags.labels == negative))
    pair = pair._replace(labels=(pair.labels == label).long())
    if not _is_focal(codes, pair, groups):
        return None
    layer = fit_attention(codes, pair, 2, negative=0)[:, 1]
    healthy = pair.rows[(pair.labels == 0)[:, None] & pair.votes]
    return Finder(label, layer, float(affine(codes[healthy], layer).quantile(_HEALTHY_SHARE)))


def _is_focal(codes: Tensor, bags: Bags, groups: Tensor) -> bool:
    """Cross-validate attention against a model that takes every slice to show its study's class.

    A lesion is focal if attention tells the studies apart, at least as well as that model's mean,
    while single slices say less than half as much. Atrophy, which every slice shows, is not.
    """
    from sklearn.metrics import roc_auc_score

    units = groups[bags.rows[:, 0]].unique(return_inverse=True)[1]
    # Dealing the groups out by their class gives each fold some of both.
    order = (units.bincount(bags.labels.float()) / units.bincount()).argsort(stable=True)
    folds = order.argsort()[units] % _FOLDS
    areas = []
    for fold in range(_FOLDS):
        train, held = bags.where(folds != fold), bags.where(folds == fold)
        if len(held.labels.unique()) < 2 or len(train.labels.unique()) < 2:
            continue
        evidence = affine(codes, fit_attention(codes, train, 2, negative=0))
        attended = attention_pool(evidence[held.rows], held.votes, 0)[0][:, 1]
        single = affine(codes, _ridge(codes, train))[held.rows] * held.votes
        means, labels = single.sum(1) / held.votes.sum(1), _slice_labels(held)
        pairs = (attended, held.labels), (means, held.labels), (single[held.votes], labels)
        areas.append([roc_auc_score(truth, scores) for scores, truth in pairs])
    if not areas:
        return False
    attention, mean, slices = torch.tensor(areas).mean(0).tolist()
    sick, well = bags.labels.bincount().tolist()
    by_chance = 2 * math.sqrt((sick + well + 1) / (12 * sick * well))
    return attention > max(0.5 + by_chance, mean - _TIE, 2 * slices - 0.5)


def _slice_labels(bags: Bags) -> Tensor:
    return bags.labels[:, None].expand_as(bags.rows)[bags.votes]


def _ridge(codes: Tensor, bags: Bags) -> Tensor:
    inputs = torch.nn.functional.pad(codes[bags.rows[bags.votes]], (0, 1), value=1.0)
    gram = inputs.T @ inputs + _RIDGE * torch.eye(inputs.shape[1])
    return torch.linalg.solve(gram, inputs.T @ (_slice_labels(bags) - 0.5))
