"""Features of a region's values, taken without their arrangement."""

import torch
from torch import Tensor

from slicewise_core.ops.percentiles import masked_percentiles


def ratio(numerator: Tensor, denominator: Tensor, undefined: float = 0.0) -> Tensor:
    """Divide, with `undefined` wherever the denominator is zero."""
    return (numerator / denominator).where(denominator != 0, undefined)


def intensity_features(values: Tensor, mask: Tensor, voxel: Tensor) -> dict[str, Tensor]:
    """The first-order features that need no binning, of the masked values of (N, P) rows.

    `voxel` is the (N,) area of a pixel, or volume of a voxel.
    """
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
        "TotalEnergy": mean_square * count * voxel,
        "Variance": variance,
    }
