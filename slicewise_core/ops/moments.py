"""Histograms, and the moments of intensity and of shape."""

import torch
from torch import Tensor

from slicewise_core.ops.checks import as_float, check_batch
from slicewise_core.ops.per_device import add_integers
from slicewise_core.ops.precision import full_precision

MOMENTS = ("mean", "variance", "skewness", "kurtosis")
SHAPE_MOMENTS = ("area", "row", "column", "mu20", "mu11", "mu02", "mu30", "mu21", "mu12", "mu03")


def count_values(index: Tensor, bins: int, weights: Tensor | None = None) -> Tensor:
    """Count the integers 0..bins-1 along the last axis, each once or by its integer weight."""
    # `bincount` would wait for the device, to learn the size of its result.
    if weights is None:
        weights = index.new_ones((), dtype=torch.int32).expand_as(index)
    return add_integers(weights.new_zeros((*index.shape[:-1], bins)), index.long(), weights)


def histogram(codes: Tensor, bins: int) -> Tensor:
    """Count the integers 0..bins-1 in each (B, C, H, W) image: (B, C, bins) int32."""
    check_batch(codes)
    return count_values(codes.long().flatten(2), bins)


def weighted_moments(values: Tensor, weights: Tensor) -> Tensor:
    """`MOMENTS` of `values` along the last axis, counted `weights` times each: (..., 4).

    They are SciPy's biased estimates, with excess kurtosis. Where nothing varies,
    skewness and kurtosis are 0.
    """
    values = as_float(values)
    weights = weights.to(values.dtype)
    total = weights.sum(-1, keepdim=True)
    shares = weights / total.where(total > 0, 1)
    mean = (values * shares).sum(-1)
    deviations = values - mean.unsqueeze(-1)
    weighted_squares = deviations.square() * shares
    variance = weighted_squares.sum(-1)
    varies = variance > (16 * torch.finfo(values.dtype).eps * mean).square()
    standard = deviations / variance.where(varies, 1).sqrt().unsqueeze(-1)
    cubes = standard.pow(3) * shares
    kurtosis = (cubes * standard).sum(-1) - 3
    return torch.stack([mean, variance * varies, cubes.sum(-1) * varies, kurtosis * varies], -1)


def moments(images: Tensor) -> Tensor:
    """`MOMENTS` of the pixels of (B, C, H, W) images: (B, C, 4).

    >>> moments(torch.tensor([[[[0, 4]]]], dtype=torch.uint8)).flatten().tolist()
    [2.0, 4.0, 0.0, -2.0]
    """
    check_batch(images)
    if images.dtype == torch.uint8:
        return weighted_moments(torch.arange(256, device=images.device), histogram(images, 256))
    pixels = images.flatten(2)
    return weighted_moments(pixels, pixels.new_ones(pixels.shape[-1]))


@full_precision
def shape_moments(regions: Tensor) -> Tensor:
    """`SHAPE_MOMENTS` of (B, C, H, W) regions: (B, C, 10), all 0 for an empty one.

    The area is a share of the image, and coordinates run from -1 to 1 across it. `mu_pq` is the
    mean of (row offset)^p × (column offset)^q from the centroid.
    """
    check_batch(regions)
    regions = as_float(regions)
    height, width = regions.shape[-2:]
    rows, columns = (
        torch.linspace(-1, 1, side, device=regions.device, dtype=regions.dtype)
        for side in (height, width)
    )
    per_row = regions.sum(-1)
    area = per_row.sum(-1, keepdim=True)
    divisor = area.where(area > 0, 1)
    row = (per_row * rows).sum(-1, keepdim=True) / divisor
    column = (regions.sum(-2) * columns).sum(-1, keepdim=True) / divisor
    central = _powers(rows - row) @ regions @ _powers(columns - column).mT
    # Flat places of (p, q) in the 4 × 4 table, in the order of SHAPE_MOMENTS.
    entries = central.flatten(-2).unbind(-1)
    chosen = torch.stack([entries[place] for place in (8, 5, 2, 12, 9, 6, 3)], -1)
    return torch.cat([area / (height * width), row, column, chosen / divisor], -1)


def _powers(offsets: Tensor) -> Tensor:
    return torch.stack([torch.ones_like(offsets), offsets, offsets.square(), offsets.pow(3)], -2)
