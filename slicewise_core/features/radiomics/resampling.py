"""Bringing a region and its surroundings to cubic voxels, on the grid that PyRadiomics uses."""

import math

import torch
from torch import Tensor

from slicewise_core.errors import SlicewiseError
from slicewise_core.features.radiomics.measurement import bounding_boxes
from slicewise_core.ops.splines import interpolate_spline

MAX_VOXELS = 2**25
_PADDING = 5  # New voxels around the region, for the filters to look at.


def resample_region(
    values: Tensor, mask: Tensor, spacing: Tensor, size: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the new values, mask and spacing. Values follow a cubic spline.

    Args:
        values: A (D, H, W) volume.
        mask: Booleans of that shape. An axis on which it is one voxel thick keeps its spacing.
        spacing: The (3,) millimetres between voxels.
        size: The new voxels' side, in millimetres.
    """
    corner, sides = (each[0] for each in bounding_boxes(mask[None]))
    new_spacing = spacing.where(sides == 1, size)
    scale = spacing / new_spacing
    first = ((corner - 0.5) * scale - _PADDING).floor().clamp(min=0)
    last = ((corner + sides - 0.5) * scale + _PADDING).ceil()
    last = last.minimum((scale.new_tensor(mask.shape) * scale).ceil() - 1)
    if (count := math.prod((last - first + 1).tolist())) > MAX_VOXELS:
        raise SlicewiseError(
            f"At resample_mm {size:g}, a region's box has {count:,.0f} voxels, and the limit is "
            f"{MAX_VOXELS:,}. Raise resample_mm."
        )
    values = values.double()
    # The axes that grow most come last, so that no step is larger than its input or the result.
    for axis in ((last - first + 1) / scale.new_tensor(mask.shape)).argsort().tolist():
        new = torch.arange(int(first[axis]), int(last[axis]) + 1, device=values.device).double()
        old = (new + 0.5) / scale[axis] - 0.5
        nearest, length = (old + 0.5 + 1e-9).floor().long(), mask.shape[axis]
        inside = (nearest < length).view(-1, *[1] * (2 - axis))
        values = interpolate_spline(values, old, axis) * inside
        mask = mask.index_select(axis, nearest.clamp(max=length - 1)) & inside
    return values, mask, new_spacing
