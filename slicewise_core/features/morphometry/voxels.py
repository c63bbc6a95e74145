"""The grid of 2 mm cubes on which scans are measured, and morphology on it."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch.nn.functional import grid_sample

VOXEL_MM = 2.0
VOXEL_ML = VOXEL_MM**3 / 1000


def to_cubes(values: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """Resample a volume to cubes of `VOXEL_MM`, keeping its centre."""
    steps = VOXEL_MM / np.asarray(spacing, float)
    shape = np.maximum(np.round(values.shape / steps), 1).astype(int)
    return _resample(values, steps, shape.tolist())


def from_cubes(cubes: np.ndarray, spacing: Sequence[float], shape: Sequence[int]) -> np.ndarray:
    """Resample what `to_cubes` gave back to the volume's own spacing and shape."""
    return _resample(cubes, np.asarray(spacing, float) / VOXEL_MM, shape)


def _resample(values: np.ndarray, steps: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Each new voxel is the mean of the old ones under it, so that volumes are kept."""
    for axis, (step, count) in enumerate(zip(steps, shape, strict=True)):
        length, width = values.shape[axis], max(step, 1)
        centres = (np.arange(count) - (count - 1) / 2) * step + (length - 1) / 2
        gaps = np.abs(centres.clip(0, length - 1)[:, None] - np.arange(length))
        weights = ((width + 1) / 2 - gaps).clip(0, 1).astype(np.float32)
        weights /= weights.sum(1, keepdims=True)
        values = np.moveaxis(np.tensordot(weights, values, (1, axis)), 0, axis)
    return np.ascontiguousarray(values, np.float32)


def sample(layers: np.ndarray, indices: np.ndarray, beyond: str) -> np.ndarray:
    """Interpolate (C, D, H, W) layers linearly at (N, 3) indices, to (C, N).

    Args:
        layers: float32.
        indices: They may be fractions.
        beyond: What lies outside the array: `zeros`, or its `border`.
    """
    grid = torch.from_numpy(((2 * indices + 1) / layers.shape[1:] - 1).astype(np.float32))
    grid = grid.flip(-1).view(1, 1, 1, -1, 3)
    found = grid_sample(torch.from_numpy(layers)[None], grid, "bilinear", beyond, False)
    return found.view(len(layers), -1).numpy()


def depth(mask: np.ndarray) -> np.ndarray:
    """Millimetres to the nearest voxel outside a mask. The array's faces do not count."""
    if mask.all():
        return np.full(mask.shape, np.inf)
    return ndimage.distance_transform_edt(mask, VOXEL_MM)


def shrink(mask: np.ndarray, mm: float) -> np.ndarray:
    """Erode a mask by a ball."""
    if mm > 2 * VOXEL_MM:  # Where a distance transform becomes the quicker way.
        return depth(mask) > mm
    reach = int(mm // VOXEL_MM)
    ball = np.linalg.norm(np.indices((2 * reach + 1,) * 3) - reach, axis=0) * VOXEL_MM <= mm
    return ndimage.binary_erosion(mask, ball, border_value=1)


def grow(mask: np.ndarray, mm: float) -> np.ndarray:
    """Dilate a mask by a ball."""
    return ~shrink(~mask, mm)


def close(mask: np.ndarray, mm: float) -> np.ndarray:
    """Fill the gaps that a ball does not fit into."""
    pad = int(mm / VOXEL_MM) + 1
    return shrink(grow(np.pad(mask, pad, "edge"), mm), mm)[(slice(pad, -pad),) * 3]


def fill(mask: np.ndarray) -> np.ndarray:
    """Fill what a mask encloses in any axial, coronal or sagittal slice.

    A slab cuts the ventricles open, so they are no holes in three dimensions.
    """
    for axis in range(3):
        in_plane = ndimage.generate_binary_structure(3, 1)
        np.moveaxis(in_plane, axis, 0)[[0, 2]] = False
        pieces, _ = ndimage.label(~mask, in_plane)
        rims = [pieces.take([0, -1], other).ravel() for other in range(3) if other != axis]
        mask = mask | ~np.isin(pieces, np.concatenate(rims))
    return mask


def main_pieces(mask: np.ndarray, share: float) -> np.ndarray:
    """Keep the connected pieces that have at least this share of the largest one's volume."""
    pieces, _ = ndimage.label(mask)
    sizes = np.bincount(pieces[mask], minlength=1)
    return mask & (sizes >= share * sizes.max())[pieces]


def nearest_in(mask: np.ndarray) -> tuple[np.ndarray, ...]:
    """Indices that give every voxel the value of its nearest one in a mask."""
    return tuple(ndimage.distance_transform_edt(~mask, return_distances=False, return_indices=True))


def blur(values: np.ndarray, mm: float) -> np.ndarray:
    """A Gaussian filter with this deviation, and zeros beyond the array."""
    return ndimage.gaussian_filter(
        values.astype(np.float32), mm / VOXEL_MM, mode="constant", truncate=3
    )
