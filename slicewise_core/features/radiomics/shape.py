"""Features of a region's shape."""

import math

import torch
from torch import Tensor

from slicewise_core.features.radiomics import names
from slicewise_core.features.radiomics.region import ratio
from slicewise_core.ops import outline, surface


def shape_features(masks: Tensor, spacing: Tensor) -> Tensor:
    """The 9 features of boolean (N, H, W) masks, or the 14 of (N, D, H, W) ones.

    Args:
        masks: The regions.
        spacing: The (N, 2 or 3) distance between elements along each axis.
    """
    dims = masks.ndim - 1
    *_, minor, major = lengths = _axis_lengths(masks, spacing).unbind(1)
    size = masks.flatten(1).sum(1) * spacing.prod(1)
    features = {
        "Elongation": ratio(minor, major, 1.0),
        "Flatness": ratio(lengths[0], major, 1.0),
        "LeastAxisLength": lengths[0],
        "MajorAxisLength": major,
        "MinorAxisLength": minor,
        "PixelSurface": size,
        "VoxelVolume": size,
    }
    features |= (_outline_features if dims == 2 else _surface_features)(masks, spacing)
    return torch.stack([features[name.partition("_")[2]] for name in names.SHAPE[dims]], 1)


def _outline_features(masks: Tensor, spacing: Tensor) -> dict[str, Tensor]:
    area, perimeter = outline.area_and_perimeter(masks, spacing)
    return {
        "MaximumDiameter": outline.diameter(masks, spacing),
        "MeshSurface": area,
        "Perimeter": perimeter,
        "PerimeterSurfaceRatio": ratio(perimeter, area),
        "Sphericity": ratio(2 * (math.pi * area).sqrt(), perimeter),
    }


def _surface_features(masks: Tensor, spacing: Tensor) -> dict[str, Tensor]:
    volume, area = surface.volume_and_area(masks, spacing)
    in_slice, in_column, in_row, in_space = surface.diameters(masks, spacing).unbind(1)
    return {
        "Maximum2DDiameterColumn": in_column,
        "Maximum2DDiameterRow": in_row,
        "Maximum2DDiameterSlice": in_slice,
        "Maximum3DDiameter": in_space,
        "MeshVolume": volume,
        "Sphericity": ratio((36 * math.pi * volume**2) ** (1 / 3), area),
        "SurfaceArea": area,
        "SurfaceVolumeRatio": ratio(area, volume),
    }


def _axis_lengths(masks: Tensor, spacing: Tensor) -> Tensor:
    """Four standard deviations along each principal axis, the shortest first."""
    ranges = (torch.arange(side, device=masks.device).double() for side in masks.shape[1:])
    points = torch.cartesian_prod(*ranges)
    weights = masks.flatten(1).double()
    count = weights.sum(1, keepdim=True).clamp(min=1)
    centred = (points.T - (weights @ points / count)[..., None]).mul_(weights[:, None])
    covariance = centred @ centred.mT / count[..., None] * spacing[:, None] * spacing[..., None]
    return 4 * _eigenvalues(covariance).clamp(min=0).sqrt()


def _eigenvalues(symmetric: Tensor) -> Tensor:
    if symmetric.shape[-1] > 2:
        return torch.linalg.eigvalsh(symmetric)
    # The solver would wait for the device.
    first, shared, _, second = symmetric.flatten(1).unbind(1)
    middle, radius = (first + second) / 2, torch.hypot((first - second) / 2, shared)
    return torch.stack([middle - radius, middle + radius], 1)
