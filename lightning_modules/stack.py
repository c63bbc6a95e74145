"""A recipe made of other recipes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from datamodules import SliceDataModule
from lightning_modules.recipe import Recipe, Train
from slicewise_core.evaluation.blending import fit_blend
from slicewise_core.features.base import Extractor


class Stack(Recipe):
    """Trains several recipes, and weighs their log probabilities by their held-out predictions.

    Args:
        members: The recipes, by name.
    """

    weights: Tensor

    def __init__(self, members: dict[str, Any]) -> None:
        if not members or not all(isinstance(each, Recipe) for each in members.values()):
            raise ValueError("members must map names to recipes.")
        super().__init__([each for member in members.values() for each in member.extractors])
        self.names, self.recipes = list(members), list(members.values())
        self.members = nn.ModuleList(self.recipes)
        self.feature_names = [
            f"{name}.{feature}" for name, each in members.items() for feature in each.feature_names
        ]
        self.register_buffer("weights", torch.full((len(members),), 1 / len(members)))

    def frozen_extractors(self) -> list[Extractor]:
        return [each for member in self.recipes for each in member.frozen_extractors()]

    def load_initial_weights(self) -> None:
        for member in self.recipes:
            member.load_initial_weights()
        self.has_weights = True

    def start_from(self, earlier: Recipe) -> None:
        super().start_from(earlier)
        for member in self.recipes:
            member.has_weights = True

    def train_parts(self, data: SliceDataModule, train: Train) -> None:
        for name, member in zip(self.names, self.recipes, strict=True):
            member.learn(data, train)
            self.history += [(f"{name} {stage}", *rest) for stage, *rest in member.history]  # type: ignore[misc]
        self.refitted = any(member.refitted for member in self.recipes)
        if len(data.split.val):
            self.weights.copy_(fit_blend(self._held_out(), data.labels[data.split.val]))

    def _held_out(self) -> Tensor:
        return torch.stack([_calibrated(each, each.held_out_scores) for each in self.recipes], -1)

    def validation_scores(self, features: Tensor) -> Tensor:
        # Members may have been refitted on these rows since they scored them.
        return self._held_out() @ self.weights

    def _shares(self, features: Tensor) -> Iterator[tuple[Recipe, Tensor]]:
        widths = [len(member.feature_names) for member in self.recipes]
        return zip(self.recipes, features.split(widths, 1), strict=True)

    def scores(self, features: Tensor) -> Tensor:
        votes = [_calibrated(each, each.scores(share)) for each, share in self._shares(features)]
        return torch.stack(votes, -1) @ self.weights

    def member_probabilities(self, features: Tensor) -> dict[str, Tensor]:
        alone = (member.probabilities(share) for member, share in self._shares(features))
        return dict(zip(self.names, alone, strict=True))


def _calibrated(member: Recipe, scores: Tensor) -> Tensor:
    # The floor keeps one overconfident member from vetoing the rest.
    return ((scores / member.temperature).softmax(1) + 1e-3).log()
