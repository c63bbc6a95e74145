"""A recipe made of other recipes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.parts import TrainingData
from lightning_modules.recipe import Recipe
from lightning_modules.stages import FitStage, Stage
from slicewise_core.evaluation.blending import fit_blend
from slicewise_core.features.base import Extractor
from slicewise_core.nn.novelty import Novelty
from slicewise_core.nn.pooling import Choice


class Stack(Recipe):
    """Trains several recipes, and weighs their log probabilities by their held-out predictions.

    Args:
        members: The recipes, by name. `None` leaves one out.
        pooling: How a subject's slices become a verdict; `auto` lets validation choose.
    """

    weights: Tensor

    def __init__(self, members: dict[str, Any], pooling: Choice = "auto") -> None:
        members = {name: each for name, each in members.items() if each is not None}
        if not members or not all(isinstance(each, Recipe) for each in members.values()):
            raise ValueError("members must map names to recipes.")
        super().__init__(
            [each for member in members.values() for each in member.extractors], pooling
        )
        for member in members.values():
            member.is_member = True
        self.names, self.listed = list(members), list(members.values())
        self.members = nn.ModuleList(self.listed)
        self._name_features()
        self.register_buffer("weights", torch.full((len(members),), 1 / len(members)))
        self.anchor = nn.Parameter(torch.zeros(()))  # What the idle step of `FitStage` trains.

    def make_novelty(self) -> Novelty:
        return Novelty(len(self.feature_names))

    def _name_features(self) -> None:
        members = zip(self.names, self.listed, strict=True)
        self.feature_names = [
            f"{name}.{each}" for name, member in members for each in member.feature_names
        ]
        self.novelty = self.make_novelty().to(self.device)

    def set_sequences(self, sequences: Sequence[str]) -> None:
        for member in self.listed:
            member.set_sequences(sequences)
        super().set_sequences(sequences)

    def widen(self, sequences: list[str]) -> None:
        self.extractors = tuple(each for member in self.listed for each in member.extractors)
        self._name_features()

    def frozen_extractors(self) -> list[Extractor]:
        return [each for member in self.listed for each in member.frozen_extractors()]

    def make_output_layer(self, n_classes: int) -> None:
        for member in self.listed:
            member.set_classes(self.classes)

    def begin_fit(self, data: TrainingData) -> None:
        for member in self.listed:
            member.begin_fit(data)
        super().begin_fit(data)

    def make_stages(self) -> list[Stage]:
        stages = []
        for name, member in zip(self.names, self.listed, strict=True):
            for stage in member.make_stages():
                stage.title = name if name == stage.title else f"{name} {stage.title}"
                stages.append(stage)
        return [*stages, FitStage(self, "blend")]

    def fit_head(self, data: TrainingData) -> None:
        """Weigh the members by the validation part, and calibrate their blend."""
        for member in self.listed:
            if not member.fitted:
                member.calibrate(data)
        self.refitted = any(member.refitted for member in self.listed)
        if data.val:
            (votes, labels), voters = self._held_out_votes(), self._voters(data)
            self.weights.zero_()[voters] = fit_blend(votes[..., voters], labels).to(self.device)
        self.calibrate(data)

    def _voters(self, data: TrainingData) -> list[int]:
        """The members that get a weight.

        Lesion slices that a fit found itself were found with the frozen features. Heads on those
        repeat the search's mistakes, which its labels reward, so the networks vote alone.
        """
        networks = [n for n, each in enumerate(self.listed) if not each.frozen_extractors()]
        return networks if data.focal and networks else list(range(len(self.listed)))

    def _held_out_votes(self) -> tuple[Tensor, Tensor]:
        # Members may have been refitted on these rows since they scored them.
        held_out: list[Any] = [member.held_out for member in self.listed]
        votes = [
            each.as_vote(found["scores"]) for each, found in zip(self.listed, held_out, strict=True)
        ]
        return torch.stack(votes, -1), held_out[0]["labels"]

    def validation_scores(self, data: TrainingData) -> tuple[Tensor, Tensor]:
        votes, labels = self._held_out_votes()
        return votes @ self.weights.cpu(), labels

    def _shares(self, features: Tensor) -> Iterator[tuple[Recipe, Tensor]]:
        widths = [len(member.feature_names) for member in self.listed]
        return zip(self.listed, features.split(widths, 1), strict=True)

    def votes(self, features: Tensor) -> Tensor:
        """Return the (B, K, members) log probabilities that the weights add up."""
        votes = [each.as_vote(each.scores(share)) for each, share in self._shares(features)]
        return torch.stack(votes, -1)

    def scores(self, features: Tensor) -> Tensor:
        return self.votes(features) @ self.weights

    def member_probabilities(self, features: Tensor) -> dict[str, Tensor]:
        alone = (member.probabilities(share) for member, share in self._shares(features))
        return dict(zip(self.names, alone, strict=True))
