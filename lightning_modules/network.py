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
from slicewise_core.nn.layerwise import freeze, rate_shares, usual_learning_rate

logger = logging.getLogger(__name__)

_SEQUENCE_DROPOUT = 0.1
# A mask is kept as a last channel of bytes, from 0 to `_LESION`.
_LESION, _NO_MASK = 254, 255


@dataclass(frozen=True)
class Tuning:
    """How a network is trained from pixels.

    Attributes:
        epochs: The most epochs. The learning rate warms up, then falls to 0 on a cosine.
        patience: Stop and return to the best epoch after this many with no lower validation loss.
        batch_size: Slices per step, over all devices together.
        learning_rate: AdamW's peak; by default one that suits the network's family.
        weight_decay: AdamW's decay of the weight matrices.
        label_smoothing: The share of each label that is spread over all classes.
        balance_classes: Give each class the same total weight in the loss.
        flip: Mirror half the slices left to right.
        augmentation: Scales the random rotation, shift, zoom and gamma; 0 switches them off.
        loss: Takes logits and labels, in place of the smoothed and balanced cross-entropy.
        scanner: Scales the bias field, contrast, blur and noise that mimic other scanners.
        layer_decay: Multiplies the learning rate with each twelfth of the way back to the input.
        freeze: The share of the layers, counted from the input, that stay as they are.
        freeze_depthwise: Depthwise filters stay too, which saves a third of a CPU's time.
        averaged_epochs: Keep the mean of the weights after this many last epochs, in place of
            the best epoch's.
    """

    epochs: int = 15
    patience: int = 8
    batch_size: int = 32
    learning_rate: float | None = None
    weight_decay: float = 0.05
    label_smoothing: float = 0.05
    balance_classes: bool = True
    flip: bool = True
    augmentation: float = 1.0
    loss: nn.Module | None = None
    scanner: float = 0.0
    layer_decay: float = 1.0
    freeze: float = 0.0
    freeze_depthwise: bool = False
    averaged_epochs: int = 0

    def __post_init__(self) -> None:
        rate = 1 if self.learning_rate is None else self.learning_rate
        if min(self.epochs, self.patience, self.batch_size, rate) <= 0:
            raise ValueError("epochs, patience, batch_size and learning_rate must be positive.")
        if not (0 <= self.augmentation <= 5 and 0 <= self.scanner <= 5):
            raise ValueError("augmentation and scanner must lie between 0 and 5.")
        if min(self.weight_decay, self.averaged_epochs) < 0:
            raise ValueError("weight_decay and averaged_epochs cannot be negative.")
        if not (0 < self.layer_decay <= 1 and 0 <= self.freeze <= 1):
            raise ValueError("layer_decay and freeze must lie between 0 and 1.")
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
        tuning = recipe.tuning
        self.batch_size, self.patience = tuning.batch_size, tuning.patience
        self.averaged_epochs = tuning.averaged_epochs
        freeze(self.network.pretrained_layers(), tuning.freeze, tuning.freeze_depthwise)
        for weights in self.network.must_learn:
            weights.requires_grad_()
        dropout = _SEQUENCE_DROPOUT if tuning.augmentation else 0
        self.augment = Augmentation(tuning.flip, tuning.augmentation, tuning.scanner, dropout)
        self.chunks = 0  # How many pieces a batch is cut into, to fit the device's memory.

    @property
    def learning_rate(self) -> float:
        rate = self.recipe.tuning.learning_rate
        return rate or usual_learning_rate(self.network.pretrained_layers())

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.recipe.change_setting("tuning", replace(self.recipe.tuning, learning_rate=rate))

    def layers(self) -> list[nn.Module]:
        return [self.network, self.output]

    def optimizer(self, fused: bool) -> torch.optim.Optimizer:
        tuning, rate = self.recipe.tuning, self.learning_rate
        shares = rate_shares(self.network.pretrained_layers(), tuning.layer_decay)
        alike: dict[tuple[float, bool], list[nn.Parameter]] = {}
        for each in self.parameters():
            alike.setdefault((shares.get(each, 1.0), each.ndim > 1), []).append(each)
        groups = [
            {"params": group, "lr": rate * share, "weight_decay": tuning.weight_decay * is_matrix}
            for (share, is_matrix), group in sorted(alike.items(), reverse=True)
        ]
        return torch.optim.AdamW(groups, rate, fused=fused)

    def inputs_of_part(self, part: SlicePart) -> Tensor | DiskRows:
        if not self.network.learns_masks:
            return part.pixels(self.network.view, self.network.preprocess)
        return part.pixels(replace(self.network.view, masks=True), self._with_mask_channel)

    def _with_mask_channel(self, slices: Tensor, masks: Tensor | None = None) -> Tensor:
        if masks is not None:
            return self.network.preprocess(slices, masks.to(torch.uint8) * _LESION)
        inputs = self.network.preprocess(slices)
        return torch.cat([inputs, torch.full_like(inputs[:, :1], _NO_MASK)], 1)

    def inputs_of_images(self, images: Tensor) -> Tensor:
        return self.network.preprocess(in_view(images, self.network.view))

    def scores(self, inputs: Tensor) -> Tensor:
        return self.output(self.network.infer(inputs[:, : self.network.channels_in]))

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        kind, batch = inputs.device.type, self._augmented(inputs)
        halved = self.network.dtype_on(inputs.device) == torch.bfloat16
        if halved and self.recipe.allows_bfloat16 and not torch.is_autocast_enabled(kind):
            with torch.autocast(kind, torch.bfloat16):
                looks, further_loss = self._embed(*batch)
        else:  # The Trainer's precision holds.
            looks, further_loss = self._embed(*batch)
        logits = self.output(looks.float()).float()
        return sum(
            (self._criterion(each, labels) for each in logits.unbind(1)), further_loss.mean()
        )

    def _augmented(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The images and the masks, as `Network.embed_in_training` takes them."""
        count = self.network.channels_in
        stored = inputs[:, count:]
        has_channel = stored.shape[1] > 0
        images, masks = self.augment(
            inputs[:, :count] / 255, stored / _LESION if has_channel else None
        )
        if masks is None:
            return images, torch.full_like(images[:, :1], -1)
        return images, masks.masked_fill(stored[..., :1, :1] == _NO_MASK, -1)

    def _embed(self, images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """Embed a batch; where memory is short, in chunks whose activations are computed twice."""
        if not self.chunks:
            room = free_memory(images.device) / 2 if images.is_cuda else math.inf
            self.chunks = max(math.ceil(len(images) * self.network.training_bytes / room), 1)
        embed = self.network.embed_in_training
        while True:
            count = min(self.chunks, max(len(images) // 2, 1))
            try:
                if count == 1:
                    return embed(images, masks)
                chunks = zip(images.tensor_split(count), masks.tensor_split(count), strict=True)
                done = [checkpoint(embed, *each, use_reentrant=False) for each in chunks]
                looks, losses = map(torch.cat, zip(*done, strict=True))
                return looks, losses
            except torch.OutOfMemoryError:
                if (
                    math.ceil(len(images) / count) < 4
                ):  # Batch normalisation needs two slices in each chunk.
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
