"""The feature families of the Alzheimer survey, for a whole slice and region by region."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from slicewise_core.data.options import STANDARD_SIZE
from slicewise_core.features.base import Extractor
from slicewise_core.ops.glcm import GLCM_PROPERTIES, glcm, glcm_properties
from slicewise_core.ops.head import head_box, head_mask
from slicewise_core.ops.moments import MOMENTS, SHAPE_MOMENTS, shape_moments, weighted_moments
from slicewise_core.ops.structure import STRUCTURE_MAPS, mirror, structure_maps
from slicewise_core.ops.tissue import TISSUES, masked_histogram, tissue_levels, tissue_maps
from slicewise_core.ops.wavelet import dwt2

MappedFamily = Literal["histogram", "wavelet", "structure_tensor", "symmetry", "tissue"]
Family = Literal["histogram", "glcm", "wavelet", "shape", "structure_tensor", "symmetry", "tissue"]

_HISTOGRAM_BINS = 16
_GLCM_LEVELS = 32
_WAVELET_LEVELS = 3
_BANDS = [
    f"{band}{level}"
    for level in range(_WAVELET_LEVELS, 0, -1)
    for band in ("horizontal", "vertical", "diagonal")
]
MAX_GRID = STANDARD_SIZE // 4


class _Batch:
    """What the families share, each part computed once and only if it is used."""

    def __init__(self, slices: Tensor) -> None:
        self.slices = slices
        self.head = head_mask(slices)

    @cached_property
    def counts(self) -> Tensor:
        return masked_histogram(self.slices, self.head).squeeze(1).float()

    @cached_property
    def area(self) -> Tensor:
        return self.counts.sum(1, keepdim=True).clamp(min=1)

    @cached_property
    def levels(self) -> Tensor:
        return tissue_levels(self.counts).unsqueeze(1)

    @cached_property
    def intensity(self) -> Tensor:
        """Pixels over white matter's level, which takes out the scanner's gain."""
        return self.slices / self.levels.narrow(2, 2, 1).clamp(min=1).unsqueeze(3)

    @cached_property
    def tissues(self) -> Tensor:
        return tissue_maps(self.slices, self.head, self.levels)

    @cached_property
    def bands(self) -> list[Tensor]:
        _, levels = dwt2(self.intensity, levels=_WAVELET_LEVELS)
        return [torch.cat(details, 1).abs() for details in levels]

    @cached_property
    def structure(self) -> Tensor:
        return structure_maps(self.intensity)

    @cached_property
    def asymmetry(self) -> Tensor:
        _, _, left, right = head_box(self.slices).unbind(-1)
        difference = self.intensity - mirror(self.intensity, left, right)
        return torch.cat([difference.abs(), difference.square()], 1)

    def per_head_pixel(self, *maps: Tensor) -> Tensor:
        means = torch.cat([part.mean((2, 3)) for part in maps], 1)
        return means * (self.slices.shape[2] * self.slices.shape[3]) / self.area


def _histogram(batch: _Batch) -> Tensor:
    shares = batch.counts.unflatten(1, (_HISTOGRAM_BINS, -1)).sum(2) / batch.area
    level = torch.arange(256, device=shares.device)
    return torch.cat([weighted_moments(level, batch.counts), shares], 1)


def _glcm(batch: _Batch) -> Tensor:
    # The background gets a level of its own, whose row and column are then cut off.
    codes = (batch.slices // (256 // _GLCM_LEVELS) + 1) * batch.head
    counts = glcm(codes, levels=_GLCM_LEVELS + 1)
    counts = counts.narrow(-1, 1, _GLCM_LEVELS).narrow(-2, 1, _GLCM_LEVELS)
    return glcm_properties(counts).mean((1, 2))


def _shape(batch: _Batch) -> Tensor:
    return torch.cat([shape_moments(batch.head), shape_moments(batch.tissues)], 1).flatten(1)


class _Summary(NamedTuple):
    names: Sequence[str]
    values: Callable[[_Batch], Tensor]


class _Maps(NamedTuple):
    names: Sequence[str]
    values: Callable[[_Batch], list[Tensor]]


_ASYMMETRIES = ("absolute_difference", "squared_difference")
_SUMMARIES = {
    "histogram": _Summary([*MOMENTS, *(f"bin{n}" for n in range(_HISTOGRAM_BINS))], _histogram),
    "glcm": _Summary(GLCM_PROPERTIES, _glcm),
    "wavelet": _Summary(_BANDS, lambda batch: batch.per_head_pixel(*batch.bands)),
    "shape": _Summary([f"{a}_{b}" for a in ("head", *TISSUES) for b in SHAPE_MOMENTS], _shape),
    "structure_tensor": _Summary(STRUCTURE_MAPS, lambda b: b.per_head_pixel(b.structure)),
    "symmetry": _Summary(_ASYMMETRIES, lambda batch: batch.per_head_pixel(batch.asymmetry)),
    "tissue": _Summary(TISSUES, lambda batch: batch.per_head_pixel(batch.tissues)),
}
_MAPS = {
    "histogram": _Maps(["intensity"], lambda batch: [batch.intensity]),
    "wavelet": _Maps(_BANDS, lambda batch: batch.bands),
    "structure_tensor": _Maps(STRUCTURE_MAPS, lambda batch: [batch.structure]),
    "symmetry": _Maps(_ASYMMETRIES, lambda batch: [batch.asymmetry]),
    "tissue": _Maps(TISSUES, lambda batch: [batch.tissues]),
}


class BrainFeatures(Extractor):
    """Histogram, texture, shape, symmetry and tissue features of a brain slice.

    The tissues are named for a T1 scan without its skull. Regional maps keep position, so they
    suit scans that are registered to one another.

    Args:
        families: The families that describe the slice as a whole.
        maps: The families that are measured in each region of a grid.
        grid: The number of regions along each side, up to 56.
        merge_sides: Average each region with its mirror image, which halves the maps.
    """

    bytes_per_pixel = 96

    def __init__(
        self,
        families: Sequence[Family] = (
            "histogram",
            "glcm",
            "wavelet",
            "shape",
            "structure_tensor",
            "symmetry",
            "tissue",
        ),
        maps: Sequence[MappedFamily] = (),
        grid: int = 14,
        merge_sides: bool = False,
    ) -> None:
        super().__init__()
        for setting, chosen, known in (("families", families, _SUMMARIES), ("maps", maps, _MAPS)):
            if len(set(chosen).intersection(known)) < len(chosen):
                raise ValueError(f"{setting} takes {', '.join(known)}, each once; not {chosen}.")
        if not families and not maps:
            raise ValueError("Name at least one family in families or maps.")
        if not 1 <= grid <= MAX_GRID:
            raise ValueError(f"grid must be from 1 to {MAX_GRID}, not {grid}.")
        self.families, self.maps, self.grid = families, maps, grid
        self.width = (grid + 1) // 2 if merge_sides else grid
        self.feature_names = [f"{f}_{name}" for f in families for name in _SUMMARIES[f].names]
        self.feature_names += [
            f"{family}_{name}_row{row}_col{column}"
            for family in maps
            for name in _MAPS[family].names
            for row in range(grid)
            for column in range(self.width)
        ]

    def forward(self, slices: Tensor, masks: Tensor | None = None) -> Tensor:
        batch = _Batch(slices)
        columns = [_SUMMARIES[family].values(batch) for family in self.families]
        columns += [self._regions(part) for f in self.maps for part in _MAPS[f].values(batch)]
        return torch.cat(columns, 1)

    def _regions(self, maps: Tensor) -> Tensor:
        # Overlapping triangular windows: a small shift of the head changes a region only a little.
        regions = interpolate(maps, (self.grid, self.grid), mode="bilinear", antialias=True)
        if self.width < self.grid:
            regions = (regions + regions.flip(3)).narrow(3, 0, self.width) / 2
        return regions.flatten(1)
