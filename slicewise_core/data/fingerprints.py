"""Thumbnails of slices, and the measures by which two of them are compared."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from slicewise_core.data.options import STANDARD_SIZE
from slicewise_core.data.slices import SliceSet

SIDE = 32
_ROWS_PER_BLOCK = 1024


def fingerprints(slices: SliceSet, device: torch.device) -> np.ndarray:
    """Return each slice's 32 × 32 thumbnail, as (N, 1024) uint8."""
    prints = np.empty((len(slices), SIDE * SIDE), dtype=np.uint8)
    for batch in slices.batches():  # the size that models read, so nothing is decoded for this
        pixels = torch.tensor(batch.pixels, device=device).float()
        small = functional.avg_pool2d(pixels, STANDARD_SIZE // SIDE)
        prints[batch.rows] = small.round().flatten(1).to(torch.uint8).cpu().numpy()
    return prints


def foreground(prints: np.ndarray) -> np.ndarray:
    """Mark the cells that are clearly brighter than their thumbnail's darkest."""
    low, high = prints.min(axis=1, keepdims=True), prints.max(axis=1, keepdims=True)
    return prints - low > np.maximum((high - low) // 8, 4)


def is_blank(prints: np.ndarray) -> np.ndarray:
    """Tell which slices show too little for a likeness to say anything about the patient."""
    return foreground(prints).mean(axis=1) < 0.08


def textures(prints: Tensor) -> Tensor:
    """Turn (N, 1024) fingerprints into (N, 32, 32) unit vectors of their fine detail.

    Dividing by the local contrast discounts brightness, and the scalp, which all heads share.
    """
    blocks = []
    for block in prints.split(_ROWS_PER_BLOCK):
        detail = _detail(_standardise(block))
        evened = detail / (_blur(detail.square(), 2).sqrt() + 0.1)
        blocks.append(functional.normalize(evened, dim=(1, 2)))
    return torch.cat(blocks)


def mismatch(first: Tensor, second: Tensor) -> Tensor:
    """Measure how much (N, 1024) pairs of fingerprints differ, flips and brightness aside.

    This is one minus the median local correlation. Editing an image changes few places, or all
    of them very little; moving to the next slice changes most of them.
    """
    blocks = []
    for left, right in zip(
        first.split(_ROWS_PER_BLOCK), second.split(_ROWS_PER_BLOCK), strict=True
    ):
        a, b = _standardise(left), _standardise(right)
        flips = torch.stack([b, b.flip(1), b.flip(2), b.flip(1, 2)])
        best = (_detail(flips) * _detail(a)).sum(dim=(2, 3)).argmax(dim=0)
        b = flips.take_along_dim(best[None, :, None, None], dim=0)[0]
        blocks.append(torch.fmin(_local_mismatch(a, b), _local_mismatch(b, a)))
    return torch.cat(blocks).nan_to_num(1)


def _local_mismatch(source: Tensor, target: Tensor) -> Tensor:
    a, b = _detail(_match_brightness(source, target)), _detail(target)
    energy_a, energy_b = _blur(a * a, 1), _blur(b * b, 1)
    correlation = _blur(a * b, 1) * (energy_a * energy_b).rsqrt()
    is_flat = torch.minimum(energy_a, energy_b) < 0.04**2  # background, or clipped to white
    return 1 - correlation.masked_fill(is_flat, torch.nan).flatten(1).nanquantile(0.5, dim=1)


def _match_brightness(source: Tensor, target: Tensor) -> Tensor:
    """Apply the cubic tone curve that brings `source` closest to `target`."""
    exponents = torch.arange(4, device=source.device)
    powers = source.flatten(1)[..., None].double() ** exponents
    ridge = 1e-6 * torch.eye(4, device=source.device)
    moments = powers.mT @ target.flatten(1)[..., None].double()
    curve = torch.linalg.solve_ex(powers.mT @ powers + ridge, moments).result
    return (powers @ curve).float().view_as(source)


def _standardise(prints: Tensor) -> Tensor:
    centred = prints.float() - prints.float().mean(dim=1, keepdim=True)
    return (SIDE * functional.normalize(centred, dim=1)).view(-1, SIDE, SIDE)


def _detail(images: Tensor) -> Tensor:
    return images - _blur(images, 1)


def _blur(images: Tensor, sigma: float) -> Tensor:
    position = torch.arange(SIDE, device=images.device, dtype=images.dtype)
    exponent = -0.5 * ((position[:, None] - position) / sigma).square()
    # Far weights are cut to zero because subnormal numbers are very slow on a CPU.
    kernel = exponent.masked_fill(exponent < -8, -torch.inf).softmax(dim=1)
    return kernel @ images @ kernel.T
