"""FESAE's colour, texture, shape and wavelet features."""

from collections.abc import Iterable, Iterator
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, one_hot

from slicewise_core.data.options import STANDARD_SIZE, View
from slicewise_core.features.base import Extractor
from slicewise_core.ops.colour import apply_colour_map, colour_table
from slicewise_core.ops.glcm import GLCM_PROPERTIES, glcm, glcm_properties
from slicewise_core.ops.head import BACKGROUND_LEVEL, crop_to_box, head_box, remove_skull
from slicewise_core.ops.median import median_filter
from slicewise_core.ops.moments import (
    MOMENTS,
    SHAPE_MOMENTS,
    histogram,
    shape_moments,
    weighted_moments,
)
from slicewise_core.ops.per_device import in_pieces
from slicewise_core.ops.pooling import grid_means
from slicewise_core.ops.wavelet import dwt2

CHANNELS = ("red", "green", "blue")
BANDS = ("horizontal", "vertical", "diagonal")
ANGLES = (0, 45, 90, 135)
GREY_LEVELS = 32
CHANNEL_LEVELS = 8
PERCENTILES = (2, 5, 10, 25, 50, 75, 90, 95, 98, 99.5)
# Regions are the pixels brighter than these percentages of the median tissue level.
REGION_LEVELS = (25, 70, 115, 140)
RANKS = (1, 2, 4, 8, 16, 32)
MAP_SIZE = 32
FRAME_GRID = 7

# Pixels that a CPU thread takes at once: of whole slices, and of heads, whose maps are floats.
_SLICE_PIECE, _HEAD_PIECE = 2**19, 2**17


def _names(*axes: str | Iterable[object]) -> list[str]:
    choices = [[axis] if isinstance(axis, str) else axis for axis in axes]
    return ["_".join(map(str, parts)) for parts in product(*choices)]


def _cells(side: int) -> list[str]:
    return [f"r{row}c{column}" for row, column in product(range(side), repeat=2)]


def _ranked(*maps: Tensor) -> Tensor:
    """The values at `RANKS` from the top of each map: they do not move when a lesion does."""
    top = torch.cat([each.flatten(2).topk(RANKS[-1]).values for each in maps], 1)
    return torch.stack([top.select(-1, rank - 1) for rank in RANKS], -1)


def _asymmetry(maps: Tensor) -> Tensor:
    left, right = maps.chunk(2, -1)
    return (left - right.flip(-1)).abs()


def _count(head: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The head's histogram, its co-occurrence matrices, and a small map of it."""
    pairs = glcm(head >> 3, levels=GREY_LEVELS)
    return histogram(head, 256).float(), pairs.float(), grid_means(head.float(), MAP_SIZE)


class FESAEFeatures(Extractor):
    """Named colour, texture, shape and wavelet features of the colour-mapped head.

    Args:
        size: The side of the square that slices are read at.
        head_size: The side that the head's bounding box is stretched to; a multiple of 32.
        median_size: The median filter's window; 1 switches it off.
        skull_removal: Blank the outer shell of the head first.
        colour_map: A matplotlib colour map; `gray` copies grey three times.
        wavelet: A PyWavelets name, for the two-level transform of each channel.
        grid: Cells per side of the wavelet approximation.
    """

    colours: Tensor
    channel_levels: Tensor
    shares: Tensor
    region_levels: Tensor

    def __init__(
        self,
        size: int = STANDARD_SIZE,
        head_size: int = 128,
        median_size: int = 3,
        skull_removal: bool = False,
        colour_map: str = "jet",
        wavelet: str = "haar",
        grid: int = 8,
    ) -> None:
        super().__init__()
        if head_size < 64 or head_size % MAP_SIZE:
            raise ValueError(f"head_size must be 64, 96, 128 and so on, got {head_size}.")
        if min(size, grid) < 1:
            raise ValueError("size and grid must be positive.")
        self.view = View(size)
        self.head_size, self.median_size, self.skull_removal = head_size, median_size, skull_removal
        self.wavelet, self.grid = wavelet, grid
        self.bytes_per_pixel = 10 + 64 * head_size**2 // size**2

        colours = colour_table(colour_map)
        self.register_buffer("colours", colours / 255)
        step = 256 // GREY_LEVELS
        levels = colours[:, step // 2 :: step].long() * CHANNEL_LEVELS // 256
        self.register_buffer("channel_levels", one_hot(levels, CHANNEL_LEVELS).float())
        self.register_buffer("shares", torch.tensor(PERCENTILES).view(-1, 1) / 100)
        self.register_buffer("region_levels", torch.tensor(REGION_LEVELS).view(-1, 1, 1) / 100)

        self.feature_names = [
            *_names("colour", CHANNELS, MOMENTS),
            *_names("colour_share", range(GREY_LEVELS)),
            *_names("colour_percentile", PERCENTILES),
            *_names("colour_frame", CHANNELS, _cells(FRAME_GRID)),
            *_names("texture_grey", ANGLES, GLCM_PROPERTIES),
            *_names("texture", CHANNELS, ANGLES, GLCM_PROPERTIES),
            *_names("shape_box", ("top", "bottom", "left", "right")),
            *_names("shape_above", REGION_LEVELS, SHAPE_MOMENTS),
            *_names("shape", ("peak", "spot"), ("fine", "coarse"), "rank", RANKS),
            *_names("shape_asymmetry", ("fine", "coarse"), "rank", RANKS),
            *_names("wavelet_approximation", CHANNELS, _cells(grid)),
            *_names("wavelet", ("peak", "asymmetry"), CHANNELS, "rank", RANKS),
            *_names("wavelet", ("level2", "level1"), BANDS, CHANNELS, _cells(2)),
            *_names("wavelet", ("level2", "level1"), "detail", CHANNELS, _cells(4)),
        ]
        self(torch.zeros(1, 1, 8, 8, dtype=torch.uint8))  # Fails now on a bad wavelet or window.

    def forward(self, slices: Tensor, masks: Tensor | None = None) -> Tensor:
        with torch.autocast(slices.device.type, enabled=False):
            return torch.cat([block.flatten(1) for block in self._blocks(slices)], 1)

    def _blocks(self, slices: Tensor) -> Iterator[Tensor]:
        head, box, frame = in_pieces(self._find_head, slices, _SLICE_PIECE)
        counts, pairs, grey = in_pieces(_count, head, 2 * _HEAD_PIECE)

        # A colour is a function of grey, so one histogram and one GLCM serve all channels.
        yield weighted_moments(self.colours, counts)
        yield (counts.unflatten(-1, (GREY_LEVELS, -1)).sum(-1) / self.head_size**2).sqrt()
        percentiles = self._tissue_percentiles(counts)
        yield percentiles
        yield frame

        yield glcm_properties(pairs)
        yield glcm_properties(
            self.channel_levels.mT[:, None] @ pairs @ self.channel_levels[:, None]
        )

        yield box / slices.shape[-1]
        median = percentiles.select(-1, PERCENTILES.index(50)).view(-1, 1, 1, 1)
        yield from self._shape(grey / median)
        yield from self._wavelets(head)

    def _find_head(self, slices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The cropped head, its box, and the mean colours of the whole frame."""
        slices = median_filter(slices, self.median_size)
        if self.skull_removal:
            slices = remove_skull(slices)
        box = head_box(slices)
        # The uncropped frame keeps position and size, which matter on registered scans.
        step = max(slices.shape[-1] // (8 * FRAME_GRID), 1)
        sample = slices.unfold(-2, 1, step).unfold(-2, 1, step).flatten(-3)
        frame = grid_means(apply_colour_map(sample, self.colours), FRAME_GRID)
        return crop_to_box(slices, box, self.head_size), box, frame

    def _tissue_percentiles(self, counts: Tensor) -> Tensor:
        first = BACKGROUND_LEVEL + 1
        tissue = counts.narrow(-1, first, 256 - first).long().cumsum(-1)
        return first + (tissue < self.shares * tissue.amax(-1, keepdim=True)).sum(-1).float()

    def _shape(self, relative: Tensor) -> Iterator[Tensor]:
        yield shape_moments(relative > self.region_levels)
        scales = (relative, avg_pool2d(relative, 2))
        spots = (scale - avg_pool2d(scale, 3, 1, 1) for scale in scales)
        yield _ranked(*scales, *spots, *map(_asymmetry, scales))

    def _wavelets(self, head: Tensor) -> Iterator[Tensor]:
        cells, coarse, strength = in_pieces(self._pooled_bands, head, _HEAD_PIECE)
        yield cells
        yield _ranked(coarse, _asymmetry(coarse))
        yield grid_means(strength, 2).sqrt()
        yield strength.unflatten(1, (2, len(BANDS), len(CHANNELS))).sum(2).sqrt()

    def _pooled_bands(self, head: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The approximation on two grids, and the mean strength of each detail band."""
        colour = apply_colour_map(head, self.colours)
        approximation, details = dwt2(colour, wavelet=self.wavelet, levels=2)
        strength = torch.cat([grid_means(torch.cat(level, 1).abs_(), 4) for level in details], 1)
        return grid_means(approximation, self.grid), grid_means(approximation, 16), strength
