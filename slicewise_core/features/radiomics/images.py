"""The derived images on which the features are repeated: wavelet bands and filters."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from slicewise_core.features.radiomics.region import ratio
from slicewise_core.ops.stationary import swt2

Filter = Literal["square", "squareroot", "logarithm", "exponential", "gradient"]


def band_names(levels: int) -> list[str]:
    """The names of what `wavelet_bands` returns."""
    prefixes = [f"wavelet{level if level > 1 else ''}" for level in range(1, levels + 1)]
    details = [f"{prefix}-{band}" for prefix in prefixes for band in ("LH", "HL", "HH")]
    return details + [f"{prefix}-LL" for prefix in prefixes[-1:]]


def wavelet_bands(x: Tensor, wavelet: str, levels: int) -> list[Tensor]:
    """Each level's details, then the last approximation.

    As in PyRadiomics, a further level applies the same filters again, without dilating them.
    """
    bands: list[Tensor] = []
    for _ in range(levels):
        x, *details = swt2(x, wavelet=wavelet)
        bands += details
    return [*bands, x] if levels else []


def apply_filter(x: Tensor, name: Filter) -> Tensor:
    """Filter whole (N, H, W) slices. The four curves keep each slice's greatest magnitude."""
    if name == "gradient":
        padded = F.pad(x, (1, 1, 1, 1), mode="replicate")
        down = padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
        across = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2]
        return (down.square() + across.square()).sqrt() / 2
    peak = x.abs().amax((1, 2), keepdim=True)
    if name == "square":
        return (ratio(torch.ones_like(peak), peak.sqrt()) * x).square()
    if name == "squareroot":
        return x.sign() * (x.abs() * peak).sqrt()
    if name == "logarithm":
        return x.sign() * (x.abs() + 1).log() * ratio(peak, (peak + 1).log())
    return (ratio(peak.log(), peak) * x).exp()
