"""Measuring a batch of slices or volumes: crop to the regions, bucket them by size, and measure."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from slicewise_core.errors import SlicewiseError
from slicewise_core.features.radiomics import names
from slicewise_core.features.radiomics.images import Filter, apply_filter, band_names, wavelet_bands
from slicewise_core.features.radiomics.region import intensity_features
from slicewise_core.features.radiomics.shape import shape_features
from slicewise_core.features.radiomics.texture import texture_features
from slicewise_core.ops.outline import extents
from slicewise_core.ops.per_device import size_for
from slicewise_core.ops.stationary import filter_gain, filter_reach

MAX_GREY_LEVELS = 1024
MAX_WAVELET_LEVELS = 8

# Elements worked on at once: few enough for a CPU's cache, and enough to keep a GPU busy.
_CPU_BUCKET = 2**20
_GPU_BUCKET = 2**25
# Spare grey levels up to this many cost a GPU less than being asked how many there are.
_FEW_LEVELS = 64


@dataclass
class Measurement:
    """The shape of a region of 2 or 3 `dims`, and 93 features of it in each derived image.

    The other settings are those of `Radiomics`.
    """

    dims: int
    bin_width: float
    wavelet: str
    levels: int
    filters: Sequence[Filter]

    def __post_init__(self) -> None:
        if not 0 < self.bin_width < math.inf:
            raise SlicewiseError(f"bin_width must be a positive number, not {self.bin_width}.")
        if not 0 <= self.levels <= MAX_WAVELET_LEVELS:
            raise SlicewiseError(
                f"levels must be from 0 to {MAX_WAVELET_LEVELS}, not {self.levels}."
            )
        if unknown := set(self.filters) - set(get_args(Filter)):
            known = ", ".join(get_args(Filter))
            raise SlicewiseError(f"Unknown filter {min(unknown)!r}. Choose from {known}.")
        try:
            self.margin = self.levels * filter_reach(self.wavelet)
        except ValueError as error:
            raise SlicewiseError(
                f"Unknown wavelet {self.wavelet!r}. Use a name such as coif1, haar, db2 or sym4."
            ) from error
        self.filters = list(dict.fromkeys(self.filters))
        self.images = ["original", *band_names(self.levels, self.dims), *self.filters]
        self.names = [f"original_{name}" for name in names.SHAPE[self.dims]] + [
            f"{image}_{name}" for image in self.images for name in names.PER_IMAGE
        ]

    def __call__(self, values: Tensor, masks: Tensor, spacing: Tensor) -> Tensor:
        """Return the (B, names) float32 features.

        Args:
            values: (B, H, W) slices or (B, D, H, W) volumes.
            masks: Booleans of that shape.
            spacing: The float64 (B, dims) distance between elements along each axis.
        """
        if not len(values):
            return values.new_empty(0, len(self.names), dtype=torch.float32)
        corners, sides = bounding_boxes(masks)
        order = sides.amax(1).argsort(stable=True)
        sizes = (sides[order] + 2 * self.margin).tolist()
        measured, most = [], self._most_levels(values.dtype)
        for members, window in _buckets(sizes, _bucket_size(values) // len(self.images)):
            rows = order[members]
            steps = spacing[rows]
            images, regions = self._crop(values[rows], masks[rows], steps, corners[rows], window)
            texture = self._measure(images, regions, steps.prod(1), most)
            measured.append(torch.cat([shape_features(regions, steps), texture], 1).float())
        return torch.cat(measured)[order.argsort()]

    def _most_levels(self, dtype: torch.dtype) -> int | None:
        """A bound on the grey levels of any region, if it is known and low."""
        if dtype != torch.uint8 or self.filters:
            return None
        span = 255 * filter_gain(self.wavelet) ** (self.dims * self.levels)
        most = math.ceil(span / self.bin_width) + 2  # Neither end need lie on a bin's edge.
        return most if most <= _FEW_LEVELS else None

    def _crop(
        self, values: Tensor, masks: Tensor, spacing: Tensor, corners: Tensor, size: list[int]
    ) -> tuple[Tensor, Tensor]:
        """Cut (B, images, ...) values and (B, ...) regions from windows that include margins."""
        batch = torch.arange(len(values), device=values.device)[:, None]
        indices, inside = [], masks.new_ones(())
        for axis, (length, side) in enumerate(zip(values.shape[1:], size, strict=True)):
            at = corners[:, axis, None] + torch.arange(side, device=values.device) - self.margin
            at = at.view(-1, *(side if other == axis else 1 for other in range(self.dims)))
            inside = inside & (at >= 0) & (at < length)
            # PyRadiomics wraps each axis to an even length, and the transform wraps that again.
            indices.append(at % (length + length % 2) % length)

        def window(whole: Tensor) -> Tensor:
            part = whole[batch, indices[0].flatten(1)]
            for axis, at in enumerate(indices[1:], 2):
                part = part.gather(axis, at.expand(-1, *size[:axis], *part.shape[axis + 1 :]))
            return part

        def trim(part: Tensor) -> Tensor:
            return part[:, *(slice(self.margin, side - self.margin) for side in size)]

        original = window(values).double()
        images = [original, *wavelet_bands(original, self.wavelet, self.levels)]
        images += [window(apply_filter(values.double(), name, spacing)) for name in self.filters]
        return torch.stack([trim(image) for image in images], 1), trim(window(masks) & inside)

    def _measure(self, images: Tensor, regions: Tensor, voxel: Tensor, most: int | None) -> Tensor:
        """The 93 features of each image, in one batch unless they are huge: (B, images × 93)."""
        planes = images.flatten(0, 1)
        masks, voxel = (each.repeat_interleave(len(self.images), 0) for each in (regions, voxel))
        step = max(1, _bucket_size(planes) // planes[0].numel())
        parts = zip(planes.split(step), masks.split(step), voxel.split(step), strict=True)
        return torch.cat([self._measure_planes(*part, most) for part in parts]).view(
            len(images), -1
        )

    def _measure_planes(
        self, planes: Tensor, masks: Tensor, voxel: Tensor, most: int | None
    ) -> Tensor:
        intensity = intensity_features(planes.flatten(1), masks.flatten(1), voxel)
        lowest = (intensity["Minimum"] / self.bin_width).floor() - 1
        spans = (intensity["Maximum"] / self.bin_width).floor() - lowest
        widest = size_for(spans, most) if most else spans.max().item()
        if not widest <= MAX_GREY_LEVELS:
            raise SlicewiseError(
                f"A region spans {widest:,.0f} grey levels at bin_width {self.bin_width:g}, and "
                f"the limit is {MAX_GREY_LEVELS:,}. Raise bin_width, or turn raw off."
            )
        grey = (planes / self.bin_width).floor_().sub_(lowest.view(-1, *[1] * self.dims))
        grey = grey.clamp_(0, widest).short().mul_(masks.view(torch.uint8))

        # With many levels the matrices outgrow the pixels, so fewer planes go at once.
        step = max(1, _bucket_size(grey) // int(widest * max(widest, *grey.shape[1:])))
        parts = [
            texture_features(part, size_for(span, int(widest)))
            for part, span in zip(grey.split(step), spans.split(step), strict=True)
        ]
        columns = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        columns |= {f"firstorder_{name}": values for name, values in intensity.items()}
        return torch.stack([columns[name] for name in names.PER_IMAGE], 1)


def bounding_boxes(masks: Tensor) -> tuple[Tensor, Tensor]:
    """Each mask's first corner and its sides, both (B, dims). An empty mask gets one element."""
    axes = range(1, masks.ndim)
    profiles = (masks.view(torch.uint8).amax([a for a in axes if a != axis]) for axis in axes)
    first, last = (torch.stack(end, 1).long() for end in zip(*map(extents, profiles), strict=True))
    return first * (last >= 0), (last - first).clamp(min=0) + 1


def _bucket_size(like: Tensor) -> int:
    return _CPU_BUCKET if like.is_cpu else _GPU_BUCKET


def _buckets(sizes: list[list[int]], budget: int) -> Iterator[tuple[slice, list[int]]]:
    """Cut boxes that are sorted by size into groups; yield each, and the window that holds it."""
    start, window = 0, sizes[0]
    for index, size in enumerate(sizes):
        grown = [*map(max, window, size)]
        if index > start and (index + 1 - start) * math.prod(grown) > budget:
            yield slice(start, index), window
            start, grown = index, size
        window = grown
    yield slice(start, None), window
