"""Features of a region's shape and of its values, taken without their arrangement."""

import math

import torch
from torch import Tensor

from slicewise_core.ops.outline import area_and_perimeter, diameter
from slicewise_core.ops.percentiles import masked_percentiles


def ratio(numerator: Tensor, denominator: Tensor, undefined: float = 0.0) -> Tensor:
    """Divide, with `undefined` wherever the denominator is zero."""
    return (numerator / denominator).where(denominator != 0, undefined)


def shape_features(masks: Tensor) -> dict[str, Tensor]:
    """The nine 2D shape features of boolean (N, H, W) masks, in pixels."""
    surface, perimeter = area_and_perimeter(masks)
    weights = masks.double()
    rows, columns = weights.sum(2), weights.sum(1)
    area = rows.sum(1)

    def centred(profile: Tensor) -> Tensor:
        at = torch.arange(profile.shape[1], dtype=torch.float64, device=masks.device)
        return at - ratio(profile @ at, area)[:, None]

    y, x = centred(rows), centred(columns)
    yy, xx = ratio((rows * y**2).sum(1), area), ratio((columns * x**2).sum(1), area)
    xy = ratio((y[:, None] @ weights @ x[..., None]).flatten(), area)
    middle, gap = (yy + xx) / 2, torch.hypot((yy - xx) / 2, xy)
    major, minor = 4 * (middle + gap).sqrt(), 4 * (middle - gap).clamp(min=0).sqrt()
    return {
        "Elongation": ratio(minor, major, 1.0),
        "MajorAxisLength": major,
        "MaximumDiameter": diameter(masks),
        "MeshSurface": surface,
        "MinorAxisLength": minor,
        "Perimeter": perimeter,
        "PerimeterSurfaceRatio": ratio(perimeter, surface),
        "PixelSurface": area,
        "Sphericity": ratio(2 * (math.pi * surface).sqrt(), perimeter),
    }


def intensity_features(values: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """The first-order features that need no binning, of the masked values of (N, P) rows."""
    percentiles = masked_percentiles(values, mask, (0, 10, 25, 50, 75, 90, 100))
    low, p10, p25, median, p75, p90, high = percentiles.unbind(1)
    # The passes over the pixels share three buffers: fresh memory costs as much as the sums.
    weights, deviation, scratch = (torch.empty_like(values) for _ in range(3))

    def centre() -> tuple[Tensor, Tensor, Tensor]:
        # Measured from the median, the deviations of a constant region are exactly zero.
        torch.sub(values, median[:, None], out=deviation).mul_(weights)
        count = weights.sum(1)
        offset = ratio(deviation.sum(1), count)
        deviation.addcmul_(weights, -offset[:, None])
        return count, median + offset, ratio(torch.abs(deviation, out=scratch).sum(1), count)

    torch.clamp(values, p10[:, None], p90[:, None], out=scratch)
    weights.copy_(((scratch == values) & mask).view(torch.uint8))
    _, _, robust_deviation = centre()
    weights.copy_(mask.view(torch.uint8))
    count, mean, mean_deviation = centre()
    variance = ratio(torch.mul(deviation, deviation, out=scratch).sum(1), count)
    third, fourth = (ratio(scratch.mul_(deviation).sum(1), count) for _ in range(2))
    mean_square = variance + mean**2
    return {
        "10Percentile": p10,
        "90Percentile": p90,
        "Energy": mean_square * count,
        "InterquartileRange": p75 - p25,
        "Kurtosis": ratio(fourth, variance**2),
        "Maximum": high,
        "MeanAbsoluteDeviation": mean_deviation,
        "Mean": mean,
        "Median": median,
        "Minimum": low,
        "Range": high - low,
        "RobustMeanAbsoluteDeviation": robust_deviation,
        "RootMeanSquared": mean_square.sqrt(),
        "Skewness": ratio(third, variance**1.5),
        "TotalEnergy": mean_square * count,
        "Variance": variance,
    }
