"""Grey-level co-occurrence matrices and their properties."""

from collections.abc import Sequence

import torch
from torch import Tensor

from slicewise_core.ops.checks import as_float, check_batch
from slicewise_core.ops.moments import histogram
from slicewise_core.ops.precision import full_precision

Offset = tuple[int, int]

# (rows down, columns right): scikit-image's angles 0, 45, 90 and 135 degrees at distance 1.
FOUR_ANGLES: tuple[Offset, ...] = ((0, 1), (1, 1), (1, 0), (1, -1))
GLCM_PROPERTIES = (
    "contrast",
    "dissimilarity",
    "homogeneity",
    "asm",
    "energy",
    "correlation",
    "entropy",
)


def pixel_pairs(images: Tensor, offset: Offset) -> tuple[Tensor, Tensor]:
    """Two views of (B, C, H, W) images: each pixel, and the one at `offset` from it."""
    first = second = images
    for dim, step in zip((-2, -1), offset, strict=True):
        distance = min(abs(step), images.shape[dim])
        length = images.shape[dim] - distance
        first = first.narrow(dim, distance if step < 0 else 0, length)
        second = second.narrow(dim, 0 if step < 0 else distance, length)
    return first, second


def glcm(
    quantised: Tensor,
    *,
    levels: int,
    offsets: Sequence[Offset] = FOUR_ANGLES,
    symmetric: bool = True,
) -> Tensor:
    """Count pixel pairs in (B, C, H, W) images of integers 0..levels-1.

    Returns:
        (B, C, len(offsets), levels, levels) int32 counts.

    >>> glcm(torch.tensor([[[[0, 1, 1]]]]), levels=2, offsets=[(0, 1)])[0, 0, 0].tolist()
    [[0, 1], [1, 2]]
    """
    check_batch(quantised)
    quantised = quantised.to(torch.int16 if levels**2 <= 2**15 else torch.int32)
    pairs = (pixel_pairs(quantised, offset) for offset in offsets)
    counts = torch.stack(
        [histogram(second.add(first, alpha=levels), levels**2) for first, second in pairs], 2
    ).unflatten(-1, (levels, levels))
    return counts + counts.mT if symmetric else counts


@full_precision
def glcm_properties(counts: Tensor) -> Tensor:
    """`GLCM_PROPERTIES` of (..., L, L) matrices, as `skimage.feature.graycoprops`: (..., 7).

    Entropy is in nats, and the correlation of a flat image is 1.
    """
    counts = as_float(counts)
    joint = counts / counts.sum((-2, -1), keepdim=True).clamp(min=1)
    level = torch.arange(joint.shape[-1], device=joint.device, dtype=joint.dtype)
    gap = (level.unsqueeze(1) - level).flatten()
    flat = joint.flatten(-2)
    linear = flat @ torch.stack([gap.square(), gap.abs(), 1 / (1 + gap.square())], -1)
    asm = flat.square().sum(-1)
    entropy = -(flat * flat.clamp(min=1e-30).log()).sum(-1)

    first, first_variance = _centre(level, joint.sum(-1))
    second, second_variance = _centre(level, joint.sum(-2))
    covariance = ((joint * second.unsqueeze(-2)).sum(-1) * first).sum(-1)
    varies = first_variance.minimum(second_variance) > 1e-9
    correlation = (covariance / (first_variance * second_variance).sqrt()).where(varies, 1)
    return torch.cat([linear, torch.stack([asm, asm.sqrt(), correlation, entropy], -1)], -1)


def _centre(level: Tensor, marginal: Tensor) -> tuple[Tensor, Tensor]:
    """Each level's distance from the marginal's mean, and the marginal's variance."""
    centred = level - (marginal * level).sum(-1, keepdim=True)
    return centred, (marginal * centred.square()).sum(-1)
