"""The models of a cross-validation as one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any, Self

import torch
from torch import Tensor

from datamodules.parts import SlicePart, TrainingData
from lightning_modules import patients
from lightning_modules.recipe import Recipe
from lightning_modules.stack import Stack
from slicewise_core.evaluation.blending import fit_blend
from slicewise_core.nn.novelty import Novelty
from slicewise_core.nn.temperature import fit_temperature

_TYPICAL_ROWS = 256


class FoldEnsemble(Stack):
    """Averages the log probabilities of one recipe's models, each from another fold.

    Args:
        members: The models, by name.
        pooling: How a subject's slices become a verdict.
    """

    def make_novelty(self) -> Novelty:
        return _MeanNovelty(self.listed)

    def member_probabilities(self, features: Tensor) -> dict[str, Tensor]:
        return {}

    @classmethod
    @torch.no_grad()
    def of(cls, models: Sequence[Recipe], tested: Sequence[SlicePart], data: TrainingData) -> Self:
        """Join fitted models, and calibrate the whole on what each says of the rows it never saw.

        Args:
            models: The folds' models. Stacks among them get new weights.
            tested: Each one's test part.
            data: The classes, covariates and read options; its parts are not used.
        """
        first, part = models[0], reduce(add, tested)
        members = {f"fold_{number}": model.eval() for number, model in enumerate(models)}
        whole = cls(members, first.pooling_choice).to(first.device).eval()
        whole.set_sequences(first.sequences)
        whole.set_classes(first.classes)
        whole.read, whole.focal = first.read, sorted({name for m in models for name in m.focal})
        whole.fitted = whole.has_weights = whole.refitted = True
        torch.manual_seed(data.seed)
        features, _, groups = part.examples(whole.extractors, _TYPICAL_ROWS)
        whole.novelty.fit(features, groups)

        # The slices of a study with a focal lesion have no labels of their own to calibrate on.
        if isinstance(first, Stack) and not whole.focal:
            _reweigh(models, tested, part.labels)
        rows = _out_of_fold(models, tested, part)
        whole.held_out = {"scores": rows.logits, "labels": part.labels, "digest": part.digest}
        whole.temperature = 1.0 if whole.focal else fit_temperature(rows.logits, part.labels)
        rows = rows._replace(logits=rows.logits / whole.temperature)

        data = replace(data, train=part, val=None)
        whole.fusion = patients.learn_fusion(data, part, rows.logits)
        projection = None if rows.attended is None else _mean_projection(models)
        whole.learn_pooling(data, rows, projection)
        return whole


def _reweigh(stacks: Sequence[Any], tested: Sequence[SlicePart], labels: Tensor) -> None:
    votes = [each.votes(_features(each, own)) for each, own in zip(stacks, tested, strict=True)]
    weights = fit_blend(torch.cat(votes), labels)
    for stack in stacks:
        stack.weights.copy_(weights)
        stack.temperature = 1.0


def _out_of_fold(
    models: Sequence[Recipe], tested: Sequence[SlicePart], part: SlicePart
) -> patients.HeldOut:
    folds = [
        patients.HeldOut.of(
            model,
            own,
            model.as_vote(model.scores(_features(model, own))).cpu(),
            model.pooling.projection,
        )
        for model, own in zip(models, tested, strict=True)
    ]
    _, logits, votes, attended = zip(*folds, strict=True)
    by_all = None if any(each is None for each in attended) else torch.cat(attended)
    return patients.HeldOut(part, torch.cat(logits), torch.cat(votes), by_all)


def _features(model: Recipe, part: SlicePart) -> Tensor:
    return part.examples(model.extractors).features.to(model.device)


def _mean_projection(models: Sequence[Any]) -> Tensor:
    """The attention head, on all the models' features side by side, that is the mean of theirs."""
    layers = [model.pooling.projection / len(models) for model in models]
    return torch.cat([*(layer[:-1] for layer in layers), sum(layer[-1:] for layer in layers)])  # type: ignore[list-item]


class _MeanNovelty(Novelty):
    """Each model's own detector judges its features. What this one learns serves explanations."""

    def __init__(self, models: Sequence[Recipe]) -> None:
        super().__init__(sum(len(model.feature_names) for model in models))
        self.models = list(models)  # A plain list, so that their weights are not saved twice.

    def forward(self, features: Tensor) -> Tensor:
        shares = zip(self.models, features.chunk(len(self.models), 1), strict=True)
        return torch.stack([model.novelty(share) for model, share in shares]).mean(0)
