"""Sorting the pixels of a T1 brain slice into fluid, grey matter and white matter."""

import torch
from torch import Tensor

from slicewise_core.ops.checks import check_batch
from slicewise_core.ops.moments import histogram

TISSUES = ("csf", "grey", "white")

_STEPS = 20


def masked_histogram(images: Tensor, masks: Tensor) -> Tensor:
    """Count the levels of uint8 (B, C, H, W) images inside boolean masks: (B, C, 256)."""
    return histogram((images.to(torch.int16) + 1) * masks, 257)[..., 1:]


def tissue_levels(counts: Tensor) -> Tensor:
    """The three fuzzy c-means centres of (..., 256) histograms, darkest first: (..., 3)."""
    counts = counts.float().unsqueeze(-2)
    level = torch.arange(256, device=counts.device, dtype=counts.dtype)
    mean = (counts * level).sum(-1) / counts.sum(-1).clamp(min=1)
    centres = torch.cat([0.4 * mean, 0.9 * mean, 1.3 * mean], -1)
    # A fixed number of steps, since a test of convergence would wait for the device.
    for _ in range(_STEPS):
        nearness = 1 / ((level - centres.unsqueeze(-1)).square() + 1e-3)
        weights = (nearness / nearness.sum(-2, keepdim=True)).square() * counts
        centres = (weights * level).sum(-1) / weights.sum(-1).clamp(min=1e-20)
    return centres.sort(-1).values


def tissue_maps(images: Tensor, masks: Tensor, levels: Tensor) -> Tensor:
    """The share of each of `TISSUES` in each pixel of uint8 (B, 1, H, W) slices: (B, 3, H, W).

    A pixel between two of the (B, 1, 3) `levels` is a mixture of those two tissues.
    Outside `masks`, all are 0.
    """
    check_batch(images)
    csf, grey, white = levels[..., None, None].unbind(2)
    pixels, inside = images.float(), masks.float()
    solid = (pixels - csf).div_((grey - csf).clamp(min=1)).clamp_(0, 1).mul_(inside)
    bright = (pixels - grey).div_((white - grey).clamp(min=1)).clamp_(0, 1).mul_(solid)
    return torch.cat([inside - solid, solid - bright, bright], 1)
