"""The stages of one `Trainer.fit`: what each trains, on which inputs, and for how long."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from datamodules.masks import MaskedSlices
from datamodules.parts import SlicePart, TrainingData, image_features
from datamodules.spill import DiskRows

_REFIT_SHARE = 0.25  # of the epochs, and of the learning rate


class Stage:
    """Some epochs in which one optimiser trains some layers. As it is, it trains a head.

    Args:
        recipe: The recipe whose layers these are; in a stack, a member.
        name: What its metrics are logged under, as in `name/val_loss`.
        epochs: The most epochs.

    Attributes:
        title: The name, after that of a stack's member.
        is_last: Whether the recipe can classify once this stage ends.
        is_refit: Whether it goes on from the last stage, with the validation part too.
        learns_labels: If so, the epoch that validates best is kept.
        from_pixels: Whether it trains a network. The user's optimiser then serves it alone.
        patience: End after this many epochs with no better validation score.
        averaged_epochs: Keep the mean of the weights after this many last epochs instead.
        batch_size: Rows per step, over all devices together; `None` makes one batch.
        make_optimizer: The user's choice, in place of `optimizer`.
        make_scheduler: The user's choice, in place of the cosine.
        compiled_loss: What training calls in place of `loss`, if anything.
        warm_up: The share of steps in which the learning rate rises, before it falls on a cosine.
    """

    is_last = is_refit = False
    learns_labels = True
    from_pixels = False
    patience: int | None = None
    averaged_epochs = 0
    batch_size: int | None = 128
    warm_up = 0.0
    make_optimizer: Callable[..., torch.optim.Optimizer] | None = None
    make_scheduler: Callable[..., Any] | None = None
    compiled_loss: Callable[[Tensor, Tensor], Tensor] | None = None

    def __init__(self, recipe: Any, name: str, epochs: int) -> None:
        self.recipe = recipe
        self.name, self.title, self.epochs = name, name, epochs

    @property
    def learning_rate(self) -> float:
        return self.recipe.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.recipe.change_setting("learning_rate", rate)

    def refit(self) -> Self:
        """Return a short, gentle sequel, so that the calibration before it still holds."""
        sequel = copy.copy(self)
        sequel.name, sequel.title = "refit", f"{self.title} refit"
        sequel.epochs = math.ceil(self.epochs * _REFIT_SHARE)
        sequel.is_refit, sequel.patience, sequel.averaged_epochs = True, None, 1
        return sequel

    def layers(self) -> list[nn.Module]:
        """Return the layers that this stage changes."""
        skipped = (*self.recipe.extractors, getattr(self.recipe, "network_output", None))
        return [each for each in self.recipe.children() if each not in skipped]

    def parameters(self) -> list[nn.Parameter]:
        return [
            each for layer in self.layers() for each in layer.parameters() if each.requires_grad
        ]

    def snapshot(self) -> list[dict[str, Any]]:
        """Return a copy of the layers' weights."""
        return copy.deepcopy([layer.state_dict() for layer in self.layers()])

    def restore(self, snapshot: list[dict[str, Any]]) -> None:
        for layer, weights in zip(self.layers(), snapshot, strict=True):
            layer.load_state_dict(weights)

    def optimizer(self, fused: bool) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate, fused=fused)

    def rate_factor(self, done: float) -> float:
        """Return the share of the learning rate to use, once this share of the steps is done."""
        peak = _REFIT_SHARE if self.is_refit else 1
        if done < self.warm_up:
            return peak * done / self.warm_up
        return peak * (1 + math.cos(math.pi * (done - self.warm_up) / (1 - self.warm_up))) / 2

    def inputs_of_part(self, part: SlicePart) -> Tensor | DiskRows | MaskedSlices:
        """Compute, once for all epochs, what the layers get for each slice."""
        return part.encoded(self.recipe.extractors, self.encode)

    def inputs_of_images(self, images: Tensor) -> Tensor:
        """Compute the same for one batch of a user's own loader."""
        return self.encode(image_features(self.recipe.extractors, images).clone())

    def encode(self, features: Tensor) -> Tensor:
        """Pass features through the layers below this stage, which stay as they are."""
        return features

    def scores(self, inputs: Tensor) -> Tensor:
        """Return (B, K) logits as prediction would give them."""
        return self.recipe.scores(inputs)

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.scores(inputs), labels)

    def begin(self, data: TrainingData) -> None:
        """Called before the first epoch, but not on resuming in a later one."""

    def end_epoch(self, epoch: int, data: TrainingData) -> None:
        """Called after each epoch, counted within the stage."""

    def end(self, data: TrainingData) -> None:
        """Called after the last epoch, with the best epoch's weights in place."""
        if self.is_last:
            self.recipe.calibrate(data)


class FitStage(Stage):
    """Fits a head that needs no gradients. To Lightning that is an epoch of one idle step.

    The step lets checkpoints, loggers and DDP treat this stage like any other.
    """

    batch_size = None

    def __init__(self, recipe: Any, name: str) -> None:
        super().__init__(recipe, name, epochs=1)

    @property
    def learning_rate(self) -> float:
        return 0.0

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        raise ValueError("This head has no learning rate.")

    def layers(self) -> list[nn.Module]:
        return []

    def parameters(self) -> list[nn.Parameter]:
        return [self.recipe.anchor]

    def inputs_of_part(self, part: SlicePart) -> Tensor:
        return torch.empty(len(part.labels), 0)

    def inputs_of_images(self, images: Tensor) -> Tensor:
        return images

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.recipe.anchor * 0

    def fit(self, data: TrainingData) -> None:
        """Fit and calibrate the head, unless that is done."""
        if not self.recipe.fitted:
            self.recipe.fit_head(data)

    def end(self, data: TrainingData) -> None:
        self.fit(data)  # A limit may have ended the fit before this stage's step.


@dataclass
class Progress:
    """Where a fit stands among its stages. Checkpoints keep it.

    Attributes:
        stage: The title of the present stage.
        first_epoch: The Trainer's epoch when that stage began.
        first_step: The Trainer's step then.
        begun: Whether its first epoch has started.
        optimizer: The class of its optimiser, from then on.
        ended_at: Once it has ended, the Trainer's next epoch and step.
        stopped_early: Whether validation, rather than a limit, ended it.
        best_score: Its best validation score, signed so that lower is better.
        best_epoch: The Trainer's epoch that gave it.
        best_weights: Its layers' weights then.
    """

    stage: str
    first_epoch: int = 0
    first_step: int = 0
    begun: bool = False
    optimizer: str = ""
    ended_at: tuple[int, int] | None = None
    stopped_early: bool = False
    best_score: float = math.inf
    best_epoch: int = 0
    best_weights: list[dict[str, Any]] | None = None
