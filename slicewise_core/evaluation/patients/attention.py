"""An attention head that learns from the labels of whole subjects."""

import torch
from torch import Tensor

from slicewise_core.evaluation.patients.bags import Bags
from slicewise_core.evaluation.patients.fitting import balanced, minimise, summed_log_loss
from slicewise_core.nn.affine import affine
from slicewise_core.nn.pooling import attention_pool
from slicewise_core.nn.scaling import Standardise

_COMPONENTS = 128
_PENALTY = 10.0
# A class attends to the slices that score highest for it, and learns only how to differ from that.
# With tens of subjects, attention that starts from nothing learns who they are instead.
_FOCUS = 2.0


def principal_components(features: Tensor) -> Tensor:
    """Return (F + 1, D) weights and biases that give features' main components, half whitened."""
    scale = Standardise(features.shape[1], limit=torch.inf)
    scale.fit(features)
    scaled = scale(features)
    _, strengths, axes = torch.svd_lowrank(scaled, q=min(_COMPONENTS, *scaled.shape))
    axes = axes / strengths.clamp(min=1e-3 * strengths[0] + 1e-6).sqrt()
    weights = (
        axes / (scaled @ axes).square().mean().sqrt().clamp(min=1e-6) / scale.deviation[:, None]
    )
    return torch.cat([weights, -scale.mean[None] @ weights])


def fit_attention(codes: Tensor, bags: Bags, n_classes: int, negative: int | None) -> Tensor:
    """Return a (D + 1, 2K) layer that gives each slice its scores and its attention.

    Args:
        codes: (N, D), the training slices' main components.
        bags: The training subjects.
        n_classes: The number of classes.
        negative: The class that means "nothing found". Its score is the same for every slice.
    """
    weights, votes = balanced(bags.labels, bags.weights), bags.votes
    is_finding = torch.arange(n_classes) != (-1 if negative is None else negative)

    def layer(values: Tensor) -> Tensor:
        scores, queries = (values * is_finding.repeat(2)).chunk(2, 1)
        return torch.cat([scores, _FOCUS * scores + queries], 1)

    def loss(values: Tensor) -> Tensor:
        evidence = affine(codes, layer(values))
        logits, _ = attention_pool(evidence[bags.rows], votes, negative)
        return summed_log_loss(logits, bags.labels, weights) + _PENALTY * values[:-1].square().sum()

    return layer(minimise(loss, torch.zeros(codes.shape[1] + 1, 2 * n_classes), steps=40))
