"""The stage that trains a U-Net, and its settings."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from datamodules.masks import MaskedSlices
from datamodules.parts import SlicePart
from lightning_modules.stages import Stage
from slicewise_core.nn.augmentation import Augmentation
from slicewise_core.nn.patches import random_patches

_SEQUENCE_DROPOUT = 0.05
_NEIGHBOUR_DROPOUT = 0.2


@dataclass(frozen=True)
class MaskTuning:
    """How a U-Net is trained.

    Attributes:
        epochs: The most epochs. The learning rate warms up, then falls to 0 on a cosine.
        slices_per_epoch: How many slices an epoch draws, however many there are.
        batch_size: Slices per step, over all devices together.
        learning_rate: AdamW's peak.
        weight_decay: AdamW's decay.
        lesion_share: The share of the drawn slices that have a lesion, if some have none.
        patch: The side of the part of a slice that is trained on, as a share of the whole.
        flip: Mirror half the slices left to right.
        augmentation: Scales the random rotation, shift, zoom and gamma; 0 switches them off.
        scanner: Scales the bias field, contrast, blur and noise that mimic other scanners.
        patience: Stop and return to the best epoch after this many with no lower validation loss.
            Without it, the last epoch is kept.
    """

    epochs: int = 30
    slices_per_epoch: int = 1536
    batch_size: int = 16
    learning_rate: float = 2e-3
    weight_decay: float = 0.05
    lesion_share: float = 0.65
    patch: float = 0.75
    flip: bool = True
    augmentation: float = 2.0
    scanner: float = 0.5
    patience: int | None = None

    def __post_init__(self) -> None:
        sizes = self.epochs, self.slices_per_epoch, self.batch_size, self.learning_rate
        if min(sizes) <= 0 or (self.patience is not None and self.patience <= 0):
            raise ValueError(
                "epochs, slices_per_epoch, batch_size, learning_rate and patience must be positive."
            )
        if not (0 < self.lesion_share < 1 and 0 < self.patch <= 1):
            raise ValueError("lesion_share lies between 0 and 1, and patch above 0 and up to 1.")
        if not (0 <= self.augmentation <= 5 and 0 <= self.scanner <= 5) or self.weight_decay < 0:
            raise ValueError(
                "augmentation and scanner lie between 0 and 5; weight_decay cannot be negative."
            )


class MaskStage(Stage):
    """Trains a `UNet` on patches, by cross-entropy and Dice.

    Args:
        recipe: It has the `segmenter` and its `tuning`.
    """

    warm_up = 0.1
    from_pixels = True

    def __init__(self, recipe: Any) -> None:
        super().__init__(recipe, "network", recipe.tuning.epochs)
        self.segmenter = recipe.segmenter
        self.batch_size, self.patience = recipe.tuning.batch_size, recipe.tuning.patience
        # A few patients' validation loss is too noisy to prefer an earlier epoch to the last.
        self.averaged_epochs = int(self.patience is None)

    @property
    def learning_rate(self) -> float:
        return self.recipe.tuning.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.recipe.change_setting("tuning", replace(self.recipe.tuning, learning_rate=rate))

    def layers(self) -> list[nn.Module]:
        return [self.segmenter.networks]

    def optimizer(self, fused: bool) -> torch.optim.Optimizer:
        decay = self.recipe.tuning.weight_decay
        return torch.optim.AdamW(
            self.parameters(), self.learning_rate, weight_decay=decay, fused=fused
        )

    def inputs_of_part(self, part: SlicePart) -> MaskedSlices:
        tuning, neighbours = self.recipe.tuning, self.segmenter.architecture.neighbours
        store = self.recipe.store_of(part)
        return MaskedSlices(part, store, neighbours, tuning.slices_per_epoch, tuning.lesion_share)

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        kind = inputs.device.type
        images, masks = self._changed(inputs, labels.byte()[:, None])
        halved = self.segmenter.halves_precision(inputs.device) and self.recipe.allows_bfloat16
        if halved and not torch.is_autocast_enabled(kind):
            with torch.autocast(kind, torch.bfloat16):
                logits = self.segmenter.logits(images)
        else:  # The Trainer's precision holds.
            logits = self.segmenter.logits(images)
        return mask_loss(logits, masks[:, 0].long())

    def _changed(self, pixels: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """Cut a patch of each slice and its mask, and augment the two together."""
        tuning, design, size = self.recipe.tuning, self.segmenter.architecture, pixels.shape[-1]
        cells = max(round(tuning.patch * size / design.stride), 2)
        pixels, masks = random_patches(pixels, masks, min(cells * design.stride, size))
        if design.neighbours:  # So that the network can also outline a slice that has none.
            stacks = pixels.unflatten(1, (-1, design.depth))
            is_alone = (
                torch.rand(len(pixels), 1, 1, 1, 1, device=pixels.device) < _NEIGHBOUR_DROPOUT
            )
            pixels = stacks[:, :, design.neighbours, None].where(is_alone, stacks).flatten(1, 2)
        dropout = _SEQUENCE_DROPOUT * bool(tuning.augmentation)
        augment = Augmentation(
            tuning.flip, tuning.augmentation, tuning.scanner, dropout, design.depth
        )
        images, moved = augment(pixels / 255, masks)
        assert moved is not None
        return images, moved


def mask_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Return the cross-entropy plus one less the batch's soft Dice, averaged over the labels.

    Args:
        logits: (B, 1 + labels, H, W).
        masks: (B, H, W) output numbers.
    """
    from segmentation_models_pytorch.losses import DiceLoss

    logits = logits.contiguous()
    # By label and not by `classes`, whose list of indices would make the host wait for the device.
    labels = torch.arange(1, logits.shape[1], device=masks.device)
    is_label = masks[:, None] == labels.view(-1, 1, 1)
    dice = DiceLoss("multilabel", from_logits=False, smooth=1.0)
    return cross_entropy(logits, masks) + dice(logits.softmax(1)[:, 1:], is_label)
