"""Means over a grid of cells."""

from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from slicewise_core.ops.checks import check_batch


def grid_means(maps: Tensor, side: int) -> Tensor:
    """Average float (B, C, H, W) maps to (B, C, side, side), as adaptive average pooling does."""
    check_batch(maps)
    height, width = maps.shape[-2:]
    if height % side or width % side:
        return adaptive_avg_pool2d(maps, side)
    # Summing whole rows first is vectorised, which the pooling kernel is not.
    strips = maps.unflatten(-2, (side, -1)).sum(-2)
    return strips.unflatten(-1, (side, -1)).sum(-1) * (side * side / (height * width))
