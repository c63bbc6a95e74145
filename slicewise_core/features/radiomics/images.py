"""The derived images on which the features are repeated: wavelet bands and filters."""

from itertools import product
from typing import Literal

import torch
from torch import Tensor

from slicewise_core.features.radiomics.region import ratio
from slicewise_core.ops.stationary import swt

Filter = Literal["square", "squareroot", "logarithm", "exponential", "gradient"]


def band_names(levels: int, dims: int) -> list[str]:
    """The names of what `wavelet_bands` returns."""
    prefixes = [f"wavelet{level if level > 1 else ''}" for level in range(1, levels + 1)]
    low, *high = map("".join, product("LH", repeat=dims))
    details = [f"{prefix}-{band}" for prefix in prefixes for band in high]
    return details + [f"{prefix}-{low}" for prefix in prefixes[-1:]]


def wavelet_bands(x: Tensor, wavelet: str, levels: int) -> list[Tensor]:
    """Each level's details, then the last approximation.

    As in PyRadiomics, a further level applies the same filters again, without dilating them.
    """
    bands: list[Tensor] = []
    for _ in range(levels):
        x, *details = swt(x, wavelet=wavelet, dims=x.ndim - 1)
        bands += details
    return [*bands, x] if levels else []


def apply_filter(x: Tensor, name: Filter, spacing: Tensor) -> Tensor:
    """Filter whole slices or volumes. The four curves keep the greatest magnitude of each."""
    axes = tuple(range(1, x.ndim))
    if name == "gradient":
        squares = torch.zeros_like(x)
        for axis, step in zip(axes, spacing.T.view(len(axes), -1, *[1] * len(axes)), strict=True):
            at = torch.arange(side := x.shape[axis], device=x.device)
            after, before = (x.index_select(axis, (at + by).clamp(0, side - 1)) for by in (1, -1))
            squares += ((after - before) / step).square()
        return squares.sqrt() / 2
    peak = x.abs().amax(axes, keepdim=True)
    if name == "square":
        return (ratio(torch.ones_like(peak), peak.sqrt()) * x).square()
    if name == "squareroot":
        return x.sign() * (x.abs() * peak).sqrt()
    if name == "logarithm":
        return x.sign() * (x.abs() + 1).log() * ratio(peak, (peak + 1).log())
    return (ratio(peak.log(), peak) * x).exp()
