"""The radiomics extractor: crop to the regions, bucket them by size, and measure each bucket."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from slicewise_core.data.options import View
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.base import Extractor
from slicewise_core.features.radiomics import names
from slicewise_core.features.radiomics.bins import check_bins
from slicewise_core.features.radiomics.images import Filter, apply_filter, band_names, wavelet_bands
from slicewise_core.features.radiomics.region import intensity_features, shape_features
from slicewise_core.features.radiomics.texture import texture_features
from slicewise_core.ops.checks import check_batch
from slicewise_core.ops.denoise import DENOISERS, DenoiserName
from slicewise_core.ops.outline import extents
from slicewise_core.ops.stationary import filter_reach
from slicewise_core.segmentation.solidity import SoliditySegmenter

MAX_GREY_LEVELS = 1024
MAX_WAVELET_LEVELS = 8

# Elements worked on at once: few enough for a CPU's cache, and enough to keep a GPU busy.
_CPU_BUCKET = 2**20
_GPU_BUCKET = 2**24


class Radiomics(Extractor):
    """Shape, first-order and texture features of a region, as PyRadiomics defines them.

    Slices keep their own size. The defaults give 474 features.

    Args:
        raw: Use the file's own values, as PyRadiomics does, and not the common 0–255 scale.
        bin_width: The width of a grey level. A region may span at most 1,024 levels.
        wavelet: The wavelet of the stationary transform.
        levels: Wavelet levels. The first adds 372 features, and each further one 279.
        filters: Further images to measure. Each adds 93 features.
        denoiser: A filter for the slices, applied before they are segmented and measured.
        denoiser_setting: The median's size (3), the cut-off of `ideal` and `butterworth` as a
            share of the Nyquist frequency (0.5), or the levels of `wavelet` (3).
        segmenter: Finds the region in slices that come with no mask.
    """

    bytes_per_pixel = 48  # Buckets have a fixed size; this is for the denoiser and the segmenter.

    def __init__(
        self,
        raw: bool = False,
        bin_width: float = 25.0,
        wavelet: str = "coif1",
        levels: int = 1,
        filters: Sequence[Filter] = (),
        denoiser: DenoiserName | None = None,
        denoiser_setting: float | None = None,
        segmenter: SoliditySegmenter | None = None,
    ) -> None:
        super().__init__()
        if not 0 < bin_width < math.inf:
            raise SlicewiseError(f"bin_width must be a positive number, not {bin_width}.")
        if not 0 <= levels <= MAX_WAVELET_LEVELS:
            raise SlicewiseError(f"levels must be from 0 to {MAX_WAVELET_LEVELS}, not {levels}.")
        if unknown := set(filters) - set(get_args(Filter)):
            known = ", ".join(get_args(Filter))
            raise SlicewiseError(f"Unknown filter {min(unknown)!r}. Choose from {known}.")
        try:
            self.margin = levels * filter_reach(wavelet)
        except ValueError as error:
            raise SlicewiseError(
                f"Unknown wavelet {wavelet!r}. Use a name such as coif1, haar, db2 or sym4."
            ) from error
        self.bin_width, self.wavelet, self.levels = bin_width, wavelet, levels
        self.filters = list(dict.fromkeys(filters))
        self.denoise = _checked_denoiser(denoiser, denoiser_setting)
        self.segmenter = segmenter or SoliditySegmenter()
        self.view = View(size=None, raw=raw, masks=True)
        self.images = ["original", *band_names(levels), *self.filters]
        self.feature_names = [f"original_{name}" for name in names.SHAPE] + [
            f"{image}_{name}" for image in self.images for name in names.PER_IMAGE
        ]

    @torch.no_grad()
    def forward(self, slices: Tensor, masks: Tensor | None = None) -> Tensor:
        check_batch(slices)
        if self.denoise is not None:
            slices = self.denoise(slices)
        if masks is None:
            masks = self.segmenter(slices)
        if masks.shape != slices.shape:
            raise SlicewiseError(
                f"The masks are shaped {tuple(masks.shape)} and the slices "
                f"{tuple(slices.shape)}. Give each slice a mask of its own size."
            )
        slices, masks = slices[:, 0], masks[:, 0].bool()
        boxes = _bounding_boxes(masks)
        features = slices.new_empty(len(slices), len(self.feature_names), dtype=torch.float32)
        sizes = (boxes[:, 2:] + 2 * self.margin).tolist()
        for members, height, width in _buckets(sizes, _bucket_size(slices) // len(self.images)):
            rows = torch.tensor(members, device=slices.device)
            images, regions = self._crop(slices[rows], masks[rows], boxes[rows], height, width)
            shape = shape_features(regions)
            features[rows] = torch.cat(
                [torch.stack([*shape.values()], 1), self._measure(images, regions)], 1
            ).float()
        if self.view.raw:
            ends = (f"original_firstorder_{end}" for end in ("Minimum", "Maximum"))
            low, high = (features[:, self.feature_names.index(name)] for name in ends)
            check_bins(low, high, self.bin_width)
        return features

    def _crop(
        self, slices: Tensor, masks: Tensor, boxes: Tensor, height: int, width: int
    ) -> tuple[Tensor, Tensor]:
        """Cut (B, images, h, w) values and (B, h, w) regions from windows that include margins."""
        batch = torch.arange(len(slices), device=slices.device)[:, None]
        y = boxes[:, :1] + torch.arange(height, device=slices.device) - self.margin
        x = boxes[:, 1:2] + torch.arange(width, device=slices.device) - self.margin
        rows, columns = slices.shape[1:]
        inside = ((y >= 0) & (y < rows))[:, :, None] & ((x >= 0) & (x < columns))[:, None, :]
        # PyRadiomics wraps a slice to an even size, and the transform wraps that again.
        y, x = y % (rows + rows % 2) % rows, x % (columns + columns % 2) % columns

        def window(planes: Tensor) -> Tensor:
            return planes[batch, y].gather(2, x[:, None].expand(-1, height, -1))

        def trim(planes: Tensor) -> Tensor:
            return planes[:, self.margin : height - self.margin, self.margin : width - self.margin]

        original = window(slices).double()
        images = [original, *wavelet_bands(original, self.wavelet, self.levels)]
        images += [window(apply_filter(slices.double(), name)) for name in self.filters]
        return torch.stack([trim(image) for image in images], 1), trim(window(masks) & inside)

    def _measure(self, images: Tensor, regions: Tensor) -> Tensor:
        """The 93 features of each image, in one batch unless they are huge: (B, images × 93)."""
        planes = images.flatten(0, 1)
        masks = regions.repeat_interleave(len(self.images), 0)
        step = max(1, _bucket_size(planes) // planes[0].numel())
        parts = map(self._measure_planes, planes.split(step), masks.split(step))
        return torch.cat([*parts]).view(len(images), -1)

    def _measure_planes(self, planes: Tensor, masks: Tensor) -> Tensor:
        intensity = intensity_features(planes.flatten(1), masks.flatten(1))
        lowest = (intensity["Minimum"] / self.bin_width).floor() - 1
        spans = (intensity["Maximum"] / self.bin_width).floor() - lowest
        widest = spans.max().item()
        if not widest <= MAX_GREY_LEVELS:
            raise SlicewiseError(
                f"A region spans {widest:,.0f} grey levels at bin_width {self.bin_width:g}, and "
                f"the limit is {MAX_GREY_LEVELS:,}. Raise bin_width, or turn raw off."
            )
        grey = (planes / self.bin_width).floor_().sub_(lowest[:, None, None])
        grey = grey.clamp_(0, widest).short().mul_(masks.view(torch.uint8))

        # With many levels the matrices outgrow the pixels, so fewer planes go at once.
        step = max(1, _bucket_size(grey) // int(widest * max(widest, *grey.shape[1:])))
        parts = [
            texture_features(part, int(span.max()))
            for part, span in zip(grey.split(step), spans.split(step), strict=True)
        ]
        columns = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        columns |= {f"firstorder_{name}": values for name, values in intensity.items()}
        return torch.stack([columns[name] for name in names.PER_IMAGE], 1)


def _checked_denoiser(name: str | None, value: float | None) -> Callable[[Tensor], Tensor] | None:
    if name is None:
        if value is not None:
            raise SlicewiseError("denoiser_setting has no effect unless you also set denoiser.")
        return None
    if name not in DENOISERS:
        raise SlicewiseError(f"Unknown denoiser {name!r}. Choose from {', '.join(DENOISERS)}.")
    denoiser = DENOISERS[name]
    value = denoiser.default if value is None else value
    if not denoiser.accepts(value):
        raise SlicewiseError(f"The {name} denoiser takes {denoiser.rule}, not {value:g}.")
    return partial(denoiser.apply, **{denoiser.setting: type(denoiser.default)(value)})


def _bucket_size(like: Tensor) -> int:
    return _CPU_BUCKET if like.is_cpu else _GPU_BUCKET


def _bounding_boxes(masks: Tensor) -> Tensor:
    """Each mask's (top, left, height, width). An empty mask gets a single pixel."""
    bytes_ = masks.view(torch.uint8)
    (top, bottom), (left, right) = extents(bytes_.amax(2)), extents(bytes_.amax(1))
    size = torch.stack([bottom - top, right - left], 1).clamp(min=0) + 1
    return torch.cat([torch.stack([top, left], 1) * (bottom >= 0)[:, None], size], 1).long()


def _buckets(sizes: list[list[int]], budget: int) -> Iterator[tuple[list[int], int, int]]:
    """Group boxes of like size; yield each group's positions and the window that holds them."""
    members: list[int] = []
    height = width = 0
    for index in sorted(range(len(sizes)), key=lambda index: max(sizes[index])):
        rows, columns = sizes[index]
        if members and (len(members) + 1) * max(height, rows) * max(width, columns) > budget:
            yield members, height, width
            members, height, width = [], 0, 0
        members.append(index)
        height, width = max(height, rows), max(width, columns)
    if members:
        yield members, height, width
