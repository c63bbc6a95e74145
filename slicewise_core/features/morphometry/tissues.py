"""From a T1 volume to its brain and tissues: all the work on a scan that needs no template."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from slicewise_core.errors import SlicewiseError
from slicewise_core.features.morphometry import skull
from slicewise_core.features.morphometry.bias import correct_bias
from slicewise_core.features.morphometry.voxels import VOXEL_ML, VOXEL_MM, depth, to_cubes
from slicewise_core.ops.tissue import tissue_levels, tissue_maps

VERSION = 1  # Raise it when a `Brain`'s values change, so that cached ones are not used.
WHITE = 160  # White matter's level in a `Brain`'s image.

_FEWEST_SLICES, _THINNEST_MM, _WIDEST_MM, _THICKEST_SLICE_MM = 8, 20, 600, 7
_LEAST_ML, _MOST_ML, _SHORTEST_MM, _LONGEST_MM = 25, 2600, 90, 240
_FAINTEST = 0.005  # Below lie the ripples that spline interpolation leaves in a background.
_MOST_FAT = 0.03
_LEAST_CONTRAST = 1.04


@dataclass(frozen=True)
class Brain:
    """A scan on the grid of 2 mm cubes.

    Attributes:
        image: uint8, without its bias field, and 0 outside the brain. White matter is `WHITE`.
        mask: The brain, with its fluid.
        seen: Where the scan tells whether there is brain.
        levels: The intensities of pure CSF, grey matter and white matter.
    """

    image: np.ndarray
    mask: np.ndarray
    seen: np.ndarray
    levels: np.ndarray

    def tissues(self) -> np.ndarray:
        """The (3, D, H, W) shares of CSF, grey matter and white matter in each voxel."""
        image, mask = (torch.tensor(each).view(1, 1, 1, -1) for each in (self.image, self.mask))
        shares = tissue_maps(image, mask, torch.tensor(self.levels).view(1, 1, 3))
        return shares.view(3, *self.mask.shape).numpy()

    def millilitres(self) -> np.ndarray:
        """The volumes of CSF, grey matter and white matter."""
        return self.tissues().sum((1, 2, 3), dtype=float) * VOXEL_ML

    def to_bytes(self) -> bytes:
        np.savez_compressed(file := io.BytesIO(), **vars(self))
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls(**np.load(io.BytesIO(content)))


def _check_grid(shape: Sequence[int], spacing: Sequence[float]) -> None:
    """Refuse a grid on which tissue cannot be measured."""
    sides = np.multiply(shape, spacing)
    if np.isnan(sides).any():
        raise SlicewiseError("it states no voxel size")
    if min(shape) < _FEWEST_SLICES or sides.min() < _THINNEST_MM:
        raise SlicewiseError(f"it has under {_FEWEST_SLICES} slices, or under {_THINNEST_MM} mm")
    if max(spacing) > _THICKEST_SLICE_MM:
        raise SlicewiseError(f"its slices are more than {_THICKEST_SLICE_MM} mm apart")
    if sides.max() > _WIDEST_MM:
        raise SlicewiseError(f"it spans more than {_WIDEST_MM} mm; check its voxel size")


def find_brain(values: np.ndarray, spacing: Sequence[float]) -> Brain:
    """Extract the brain, correct its bias field and find its tissues, or say why that fails.

    Args:
        values: A (D, H, W) T1 scan on any scale, with or without the skull.
        spacing: Millimetres along each axis.
    """
    _check_grid(values.shape, spacing)
    image = to_cubes(_above_background(values), spacing)
    seen, core = skull.field_of_view(image), skull.head_core(image)
    # The first correction lets thresholds find the brain; the second is misled by nothing else.
    image = _levelled(image, core)
    unfaded = skull.without_faded_edge(image, core, seen)
    mask = skull.brain_mask(image, core, unfaded) & seen
    if mask.sum() > 0.85 * seen.sum():  # The skull is gone already.
        seen = skull.with_surroundings(image, seen)
    else:
        seen, mask = unfaded, mask & unfaded
    image = _levelled(image, mask & (image > skull.DARKEST_TISSUE))
    _check_brain(image, mask, seen)
    pixels = (image * mask * WHITE).clip(0, 255).round().astype(np.uint8)
    return Brain(pixels, mask, seen, _levels(pixels[mask]))


def _above_background(values: np.ndarray) -> np.ndarray:
    """Scale from 0 to about 1, with a constant background at exactly 0."""
    corners, counts = np.unique(values[np.ix_(*[[0, -1]] * 3)], return_counts=True)
    background = corners[counts.argmax()] if counts.max() >= 4 else values.min()
    if not (is_data := values != background).any():
        raise SlicewiseError("it is blank")
    sample = values[is_data][:: max(is_data.sum() // 100_000, 1)]
    low, high = np.percentile(sample, [0.1, 99.9], method="nearest")
    if background - low < 0.3 * (high - background):  # Else it lies amid z-scored tissues.
        low = background
    scaled = ((values - low) / (high - low or 1)).clip(0, 2)
    return scaled * (is_data & (scaled > _FAINTEST))


def _levelled(image: np.ndarray, tissue: np.ndarray) -> np.ndarray:
    """Take out the bias field, and scale white matter to 1."""
    if tissue.sum() * VOXEL_ML < _LEAST_ML or not np.ptp(image[tissue]):
        raise SlicewiseError("no brain was found in it; check its voxel size")
    image = correct_bias(image, tissue)
    return image / skull.white_level(image[tissue])


def _check_brain(image: np.ndarray, mask: np.ndarray, seen: np.ndarray) -> None:
    if not mask.any():
        raise SlicewiseError("no brain was found in it")
    length, volume = np.ptp(np.nonzero(mask), axis=1).max() * VOXEL_MM, mask.sum() * VOXEL_ML
    if not (_SHORTEST_MM < length < _LONGEST_MM and volume < _MOST_ML):
        raise SlicewiseError(
            f"what was found is no brain, at {length:.0f} mm long and {volume:,.0f} ml; "
            "check its voxel size"
        )
    if _contrast(image, mask, seen) < _LEAST_CONTRAST:
        raise SlicewiseError("it lacks T1 contrast: white matter is no brighter than its cortex")
    if (image[mask] > skull.BRIGHTEST_TISSUE).mean() > _MOST_FAT:
        raise SlicewiseError("its brain could not be parted from the fat of its skull and scalp")


def _contrast(image: np.ndarray, mask: np.ndarray, seen: np.ndarray) -> float:
    """How much brighter deep tissue is than the cortex. In T2, FLAIR and PD it is darker."""
    solid = mask & (image > skull.DARKEST_TISSUE)
    values, under = image[solid], depth(mask | ~seen)[solid]
    outer, inner = values[(under > 4) & (under <= 10)], values[(under > 14) & (under < 24)]
    return inner.mean() / outer.mean() if len(outer) and len(inner) else 0


def _levels(pixels: np.ndarray) -> np.ndarray:
    csf, grey, _ = tissue_levels(torch.tensor(np.bincount(pixels, minlength=256))).tolist()
    # Mixed voxels pull the clusters' centres inwards, so white matter keeps its peak.
    between = pixels[(pixels >= (csf + grey) / 2) & (pixels <= (grey + WHITE) / 2)]
    return np.array([csf, between.mean() if len(between) else grey, WHITE], np.float32)
