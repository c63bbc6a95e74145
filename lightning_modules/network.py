"""The stage that trains a network from pixels, and its settings."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from datamodules.parts import SlicePart, TrainingData, in_view
from datamodules.spill import DiskRows
from lightning_modules.stages import Stage
from slicewise_core.devices import free_memory
from slicewise_core.nn.augmentation import Augmentation

logger = logging.getLogger(__name__)

_SEQUENCE_DROPOUT = 0.1


@dataclass(frozen=True)
class Tuning:
    """How a network is trained from pixels.

    Attributes:
        epochs: The most epochs. The learning rate warms up, then falls to 0 on a cosine.
        patience: Stop and return to the best epoch after this many with no lower validation loss.
        batch_size: Slices per step, over all devices together.
        learning_rate: AdamW's peak.
        weight_decay: AdamW's decay of the weight matrices.
        label_smoothing: The share of each label that is spread over all classes.
        balance_classes: Give each class the same total weight in the loss.
        flip: Mirror half the slices left to right.
        augmentation: Scales the random rotation, shift, zoom and gamma; 0 switches them off.
        loss: Takes logits and labels, in place of the smoothed and balanced cross-entropy.
        scanner: Scales the bias field, contrast, blur and noise that mimic other scanners.
    """

    epochs: int = 15
    patience: int = 8
    batch_size: int = 32
    learning_rate: float = 1e-3
    weight_decay: float = 0.05
    label_smoothing: float = 0.05
    balance_classes: bool = True
    flip: bool = True
    augmentation: float = 1.0
    loss: nn.Module | None = None
    scanner: float = 0.0

    def __post_init__(self) -> None:
        if min(self.epochs, self.patience, self.batch_size, self.learning_rate) <= 0:
            raise ValueError("epochs, patience, batch_size and learning_rate must be positive.")
        if not (0 <= self.augmentation <= 5 and 0 <= self.scanner <= 5):
            raise ValueError("augmentation and scanner must lie between 0 and 5.")
        if self.weight_decay < 0:
            raise ValueError("weight_decay cannot be negative.")
        if not 0 <= self.label_smoothing < 1:
            raise ValueError("label_smoothing must lie between 0 and 1.")


class NetworkStage(Stage):
    """Trains a recipe's extractor, with a linear layer on top.

    Args:
        recipe: It has the `extractor` and its `tuning`.
        output: The linear layer.
    """

    warm_up = 0.15
    from_pixels = True

    def __init__(self, recipe: Any, output: nn.Linear) -> None:
        super().__init__(recipe, "network", recipe.tuning.epochs)
        self.network, self.output = recipe.extractor, output
        self.batch_size, self.patience = recipe.tuning.batch_size, recipe.tuning.patience
        tuning = recipe.tuning
        dropout = _SEQUENCE_DROPOUT if tuning.augmentation else 0
        self.augment = Augmentation(tuning.flip, tuning.augmentation, tuning.scanner, dropout)
        self.chunks = 0  # How many pieces a batch is cut into, to fit the device's memory.

    @property
    def learning_rate(self) -> float:
        return self.recipe.tuning.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.recipe.change_setting("tuning", replace(self.recipe.tuning, learning_rate=rate))

    def layers(self) -> list[nn.Module]:
        return [self.network, self.output]

    def optimizer(self, fused: bool) -> torch.optim.Optimizer:
        groups: list[dict[str, Any]] = [
            {"params": [each for each in self.parameters() if each.ndim > 1]},
            {"params": [each for each in self.parameters() if each.ndim <= 1], "weight_decay": 0.0},
        ]
        decay = self.recipe.tuning.weight_decay
        return torch.optim.AdamW(groups, self.learning_rate, weight_decay=decay, fused=fused)

    def inputs_of_part(self, part: SlicePart) -> Tensor | DiskRows:
        return part.pixels(self.network.view, self.network.preprocess)

    def inputs_of_images(self, images: Tensor) -> Tensor:
        return self.network.preprocess(in_view(images, self.network.view))

    def scores(self, inputs: Tensor) -> Tensor:
        return self.output(self.network.infer(inputs))

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        kind, (images, _) = inputs.device.type, self.augment(inputs / 255)
        halved = self.network.dtype_on(inputs.device) == torch.bfloat16
        if halved and self.recipe.allows_bfloat16 and not torch.is_autocast_enabled(kind):
            with torch.autocast(kind, torch.bfloat16):
                embeddings = self._embed(images)
        else:  # The Trainer's precision holds.
            embeddings = self._embed(images)
        return self._criterion(self.output(embeddings.float()).float(), labels)

    def _embed(self, images: Tensor) -> Tensor:
        """Embed a batch; where memory is short, in chunks whose activations are computed twice."""
        if not self.chunks:
            room = free_memory(images.device) / 2 if images.is_cuda else math.inf
            self.chunks = max(math.ceil(len(images) * self.network.training_bytes / room), 1)
        while True:
            chunks = images.tensor_split(min(self.chunks, max(len(images) // 2, 1)))
            try:
                if len(chunks) == 1:
                    return self.network.embed(images)
                embed = self.network.embed
                return torch.cat([checkpoint(embed, each, use_reentrant=False) for each in chunks])
            except torch.OutOfMemoryError:
                if len(chunks[0]) < 4:  # Batch normalisation needs two slices in each chunk.
                    raise
            self.chunks *= 2
            logger.warning("Out of memory, so each batch now goes in %d chunks.", self.chunks)

    @cached_property
    def _criterion(self) -> Any:
        tuning, device = self.recipe.tuning, self.output.weight.device
        if tuning.loss is not None:
            return tuning.loss.to(device) if isinstance(tuning.loss, nn.Module) else tuning.loss
        data: TrainingData = self.recipe.training_data
        counts = data.train.labels.bincount(minlength=len(data.classes)).clamp(min=1)
        weights = (1 / counts).to(device) if tuning.balance_classes else None
        return nn.CrossEntropyLoss(weights, label_smoothing=tuning.label_smoothing)
