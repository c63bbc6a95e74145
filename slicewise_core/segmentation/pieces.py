"""Cleaning masks up by the size of their connected pieces."""

import torch
from torch import Tensor

from slicewise_core.ops.components import Components, label_components


def drop_small_pieces(masks: Tensor, least_share: float) -> Tensor:
    """Remove the pieces that are smaller than a share of their mask's largest.

    Args:
        masks: Boolean (N, H, W) slices or (N, D, H, W) volumes.
        least_share: From 0, which keeps all, to 1, which keeps the largest.

    >>> drop_small_pieces(torch.tensor([[[1, 1, 1, 0, 1]]]) > 0, 0.5).int().tolist()
    [[[1, 1, 1, 0, 0]]]
    """
    numbers, pieces = label_components(masks)
    is_kept = pieces.area >= least_share * _largest(pieces, len(masks))[pieces.plane]
    return torch.cat([is_kept, is_kept.new_zeros(1)])[numbers]  # The background is -1.


def share_of_largest(masks: Tensor) -> Tensor:
    """Return how much of each of N slices or volumes its largest piece is; NaN if it is empty."""
    return _largest(label_components(masks)[1], len(masks)) / masks.flatten(1).sum(1)


def _largest(pieces: Components, count: int) -> Tensor:
    return pieces.area.new_zeros(count).scatter_reduce_(0, pieces.plane, pieces.area, "amax")
