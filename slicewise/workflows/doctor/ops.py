"""A call of each op on (B, 1, H, W) uint8 slices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from slicewise_core.ops import (
    colour,
    components,
    denoise,
    glcm,
    head,
    median,
    moments,
    morphology,
    outline,
    pairs,
    percentiles,
    pooling,
    splines,
    stationary,
    structure,
    surface,
    texture_matrices,
    tissue,
    wavelet,
)


def _levels(slices: Tensor) -> Tensor:
    """(B, H, W) grey levels from 1 to 8."""
    return slices[:, 0].long() // 32 + 1


def _spacing(masks: Tensor) -> Tensor:
    """Another spacing along each axis of (N, ...) masks."""
    return torch.arange(1, masks.ndim, device=masks.device).double().expand(len(masks), -1)


def _on_planes(op: Callable[[Tensor, Tensor], Any]) -> Callable[[Tensor], Any]:
    return lambda x: op(x[:, 0] > 100, _spacing(x[:, 0]))


def _on_a_volume(op: Callable[[Tensor, Tensor], Any]) -> Callable[[Tensor], Any]:
    return lambda x: op(x[None, :, 0] > 100, _spacing(x)[:1])


def _tissue_maps(slices: Tensor) -> Tensor:
    levels = tissue.tissue_levels(tissue.masked_histogram(slices, slices > 20))
    return tissue.tissue_maps(slices, slices > 20, levels)


OPS: dict[str, Callable[[Tensor], Any]] = {
    "apply_colour_map": lambda x: colour.apply_colour_map(
        x, colour.colour_table("jet").to(x.device)
    ),
    "label_components": lambda x: components.label_components(_levels(x))[0],
    "ideal_lowpass": lambda x: denoise.ideal_lowpass(x, 0.5),
    "butterworth_lowpass": lambda x: denoise.butterworth_lowpass(x, 0.5),
    "wavelet_shrink": lambda x: denoise.wavelet_shrink(x, 2),
    "restoration_errors": lambda x: denoise.restoration_errors(x.flip(-1), x),
    "glcm": lambda x: glcm.glcm(x >> 3, levels=32),
    "glcm_properties": lambda x: glcm.glcm_properties(glcm.glcm(x >> 3, levels=32)),
    "head_box": head.head_box,
    "crop_to_head": lambda x: head.crop_to_head(x, 64),
    "remove_skull": head.remove_skull,
    "median_filter": median.median_filter,
    "moments": moments.moments,
    "shape_moments": lambda x: moments.shape_moments(x > 100),
    "opening": lambda x: morphology.opening(x > 100, 2),
    "closing": lambda x: morphology.closing(x > 100, 2),
    "fill_holes": lambda x: morphology.fill_holes(x > 100),
    "area_and_perimeter": _on_planes(outline.area_and_perimeter),
    "diameter": _on_planes(outline.diameter),
    "solidity": lambda x: outline.solidity(x[:, 0] > 100),
    "pair_properties": lambda x: pairs.pair_properties(x, levels=256),
    "masked_percentiles": lambda x: percentiles.masked_percentiles(
        x.flatten(1).float(), x.flatten(1) > 20, (10, 50, 90)
    ),
    "grid_means": lambda x: pooling.grid_means(x.float(), 7),
    "interpolate_spline": lambda x: splines.interpolate_spline(
        x.double(), torch.linspace(0, 9, 25, device=x.device).double(), -1
    ),
    "swt": lambda x: stationary.swt(x.float(), wavelet="coif1"),
    "structure_maps": structure.structure_maps,
    "volume_and_area": _on_a_volume(surface.volume_and_area),
    "diameters": _on_a_volume(surface.diameters),
    "cooccurrence_matrices": lambda x: texture_matrices.cooccurrence_matrices(_levels(x), 8),
    "run_length_matrices": lambda x: texture_matrices.run_length_matrices(_levels(x), 8),
    "size_zone_matrix": lambda x: texture_matrices.size_zone_matrix(_levels(x), 8),
    "dependence_matrix": lambda x: texture_matrices.dependence_matrix(_levels(x), 8),
    "tone_differences": lambda x: texture_matrices.tone_differences(_levels(x), 8),
    "tissue_maps": _tissue_maps,
    "dwt2": wavelet.dwt2,
}
