"""Random changes to a batch of slices and their masks, drawn and made on the batch's device."""

import math
from collections.abc import Callable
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
            runs = images.reshape(-1, self.depth, *images.shape[2:]).clone()
            if self.strength:
                _change_some(runs, 0.5, _with_gamma, self.strength)
            if self.scanner:
                _change_some(runs, 0.3, _with_contrast, self.scanner)
                _change_some(runs, 0.5, _with_bias_field, self.scanner)
                _change_some(runs, 0.25, _blurred, self.scanner)
                _change_some(runs, 0.3, _with_noise, self.scanner)
            stacks = runs.unflatten(0, (len(images), -1))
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
        if masks is None:
            return warp(images, moves, shape), None
        if masks.is_floating_point():  # One call finds each pixel's place for both.
            both = warp(torch.cat([images, masks.float()], 1), moves, shape)
            return both[:, : images.shape[1]], both[:, images.shape[1] :].to(masks.dtype)
        moved = warp(masks.float(), moves, shape, "nearest")
        return warp(images, moves, shape), moved.to(masks.dtype)

    def _draw_moves(self, images: Tensor) -> Tensor:
        # kornia's augmentations draw on the host, and choose the slices to change by a sync.
        turn, zoom, right, down, coin, moved = images.new_empty(6, len(images)).uniform_(-1, 1)
        amount = self.strength * (moved > 0)  # Half stay in place, as all do in prediction.
        angle, height = math.radians(8) * amount * turn, 1.06 ** (amount * zoom)
        width = height.where(coin >= 0, -height) if self.flip else height
        return torch.stack([angle, width, height, 0.08 * amount * right, 0.08 * amount * down], 1)


def _change_some(
    runs: Tensor, share: float, change: Callable[[Tensor, Tensor], Tensor], most: float
) -> None:
    """Change a random share of (N, D, H, W) runs of slices, each by an amount within ±`most`.

    Their number is fixed, so that the rest cost nothing and the host need not ask which they are.
    """
    rows = runs.new_empty(len(runs)).uniform_().argsort()[: math.ceil(share * len(runs))]
    amounts = runs.new_empty(len(rows), 1, 1, 1).uniform_(-most, most)
    runs.index_copy_(0, rows, change(runs.index_select(0, rows), amounts).clamp_(0, 1))


def _with_gamma(runs: Tensor, amounts: Tensor) -> Tensor:
    return runs ** (1.15**amounts)


def _with_contrast(runs: Tensor, amounts: Tensor) -> Tensor:
    """An S-shaped curve or its opposite, which keeps 0, 1 and the order of the grey levels."""
    return runs.addcmul((amounts / 2).clamp(-1, 1) / math.tau, (math.tau * runs).sin())


def _with_bias_field(runs: Tensor, amounts: Tensor) -> Tensor:
    """A smooth gain, as from an uneven coil."""
    knots = runs.new_empty(len(runs), 1, _BIAS_KNOTS, _BIAS_KNOTS).uniform_(-0.3, 0.3)
    gains = (knots * amounts).exp()
    return runs * interpolate(gains, runs.shape[-2:], mode="bilinear", align_corners=True)


def _blurred(runs: Tensor, amounts: Tensor) -> Tensor:
    """Lower the resolution, by a Gaussian whose width is drawn for each axis."""
    from kornia.filters import filter2d_separable

    widths = 1.2 * amounts.abs().view(-1, 1) * runs.new_empty(2, len(runs), 1).uniform_(0.3, 1)
    offsets = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=runs.device)
    across, down = (-0.5 * (offsets / widths.clamp(min=0.01)) ** 2).softmax(-1)
    return filter2d_separable(runs, across, down, "replicate")


def _with_noise(runs: Tensor, amounts: Tensor) -> Tensor:
    # The runs share one field of noise, since drawing it is most of the cost.
    return runs.addcmul(torch.randn_like(runs[:1]) * runs.sign(), 0.05 * amounts)


def _without_some_sequences(stacks: Tensor, chance: float) -> Tensor:
    peaks = stacks.amax((2, 3, 4), keepdim=True)
    kept = torch.rand_like(peaks) >= chance
    return stacks.mul_(kept | ((peaks * kept).amax(1, keepdim=True) == 0))
