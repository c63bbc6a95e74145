"""Random changes to a batch of slices and their masks, drawn and made on the batch's device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from slicewise_core.nn.warping import warp
from slicewise_core.ops.checks import check_batch

_BLUR_RADIUS = 3
_BIAS_KNOTS = 3


@dataclass(frozen=True)
class Augmentation:
    """Changes each slice of a batch in its own way, without waiting for the device.

    A pixel of 0 gets no brighter except by a move or a blur, so a missing sequence stays blank.

    Attributes:
        flip: Mirror half the slices left to right.
        strength: Scales the rotation (8° at 1), shift (4%), zoom (6%) and gamma (15%).
        scanner: Scales the bias field, contrast, blur and noise that mimic other scanners.
        sequence_dropout: The chance that a sequence is blanked. A slice never loses them all.
        depth: How many channels in a row are neighbouring slices of one sequence, and so get the
            same changes of intensity.
    """

    flip: bool = True
    strength: float = 1.0
    scanner: float = 0.0
    sequence_dropout: float = 0.0
    depth: int = 1

    def __call__(
        self, images: Tensor, masks: Tensor | None = None, size: int | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the changed images, and the masks moved with them.

        Args:
            images: (B, C, H, W) floats between 0 and 1.
            masks: (B, K, H, W). Integers and booleans take the nearest pixel, and floats are
                interpolated. What comes in from outside the frame is 0.
            size: The side of the results; by default they keep their shape.
        """
        check_batch(images)
        with torch.autocast(images.device.type, enabled=False):
            images, masks = self._move(images.float(), masks, size)
            stacks = images.unflatten(1, (-1, self.depth))
            if self.strength:
                stacks = stacks ** (1.15 ** _sometimes(stacks, self.strength, 0.5))
            if self.scanner:
                stacks = _as_another_scanner(stacks, self.scanner)
            if self.sequence_dropout and stacks.shape[1] > 1:
                stacks = _without_some_sequences(stacks, self.sequence_dropout)
        return stacks.flatten(1, 2), masks

    def _move(
        self, images: Tensor, masks: Tensor | None, size: int | None
    ) -> tuple[Tensor, Tensor | None]:
        shape = (size, size) if size else (images.shape[2], images.shape[3])
        if not (self.flip or self.strength) and shape == images.shape[2:]:
            return images, masks
        moves = self._draw_moves(images)
        if masks is not None:
            mode = "bilinear" if masks.is_floating_point() else "nearest"
            masks = warp(masks.float(), moves, shape, mode).to(masks.dtype)
        return warp(images, moves, shape), masks

    def _draw_moves(self, images: Tensor) -> Tensor:
        # kornia's augmentations draw on the host, and choose the slices to change by a sync.
        turn, zoom, right, down, coin, moved = images.new_empty(6, len(images)).uniform_(-1, 1)
        amount = self.strength * (moved > 0)  # Half stay in place, as all do in prediction.
        angle, height = math.radians(8) * amount * turn, 1.06 ** (amount * zoom)
        width = height.where(coin >= 0, -height) if self.flip else height
        return torch.stack([angle, width, height, 0.08 * amount * right, 0.08 * amount * down], 1)


def _sometimes(stacks: Tensor, most: float, chance: float) -> Tensor:
    """One number for each sequence of (B, S, D, H, W) stacks: within ±`most`, or else 0."""
    value, coin = stacks.new_empty(2, *stacks.shape[:2], 1, 1, 1).uniform_()
    return most * (2 * value - 1) * (coin < chance)


def _as_another_scanner(stacks: Tensor, strength: float) -> Tensor:
    # An S-shaped curve or its opposite, which keeps 0, 1 and the order of the grey levels.
    bend = _sometimes(stacks, min(0.5 * strength, 1) / math.tau, 0.3)
    stacks = stacks.addcmul(bend, (math.tau * stacks).sin())
    stacks = _blurred(stacks * _bias_field(stacks, 0.3 * strength), strength)
    # The slices share one field of noise, since drawing it is most of the cost.
    noise = torch.randn_like(stacks[:1]) * stacks.sign()
    return stacks.addcmul(noise, _sometimes(stacks, 0.05 * strength, 0.3)).clamp_(0, 1)


def _bias_field(stacks: Tensor, most: float) -> Tensor:
    """A smooth gain, as from an uneven coil."""
    knots = stacks.new_empty(*stacks.shape[:2], _BIAS_KNOTS, _BIAS_KNOTS).uniform_(-1, 1)
    knots = (knots * _sometimes(stacks, most, 0.5)[..., 0]).exp()
    return interpolate(knots, stacks.shape[-2:], mode="bilinear", align_corners=True).unsqueeze(2)


def _blurred(stacks: Tensor, strength: float) -> Tensor:
    """Lower the resolution, by a Gaussian whose width is drawn for each axis."""
    from kornia.filters import filter2d_separable

    widths = _sometimes(stacks, 1.2 * strength, 0.25).abs().flatten()
    widths = widths[:, None] * stacks.new_empty(2, len(widths), 1).uniform_(0.3, 1)
    offsets = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=stacks.device)
    across, down = (-0.5 * (offsets / widths.clamp(min=0.01)) ** 2).softmax(-1)
    return filter2d_separable(stacks.flatten(0, 1), across, down, "replicate").view_as(stacks)


def _without_some_sequences(stacks: Tensor, chance: float) -> Tensor:
    kept = stacks * (torch.rand_like(stacks[:, :, :1, :1, :1]) >= chance)
    return kept.where(kept.amax((1, 2, 3, 4), keepdim=True) > 0, stacks)
