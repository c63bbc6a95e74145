"""Laying a mask or a second sequence on a scan's grid."""

from dataclasses import replace
from itertools import product

import numpy as np

from slicewise_core.data.options import Plane
from slicewise_core.data.readers.geometry import Contents, Grid, Volume
from slicewise_core.errors import SlicewiseError

_SAME_VOXEL = 0.05  # Headers round their numbers.
_LEAST_OVERLAP = 0.25
_HIGHEST_LABEL = 2**16 - 1
_CORNERS = np.array(list(product((0, 1), repeat=3)))
_SAMPLES = np.array(list(product(np.linspace(1 / 16, 15 / 16, 8), repeat=3)))


def place_mask(contents: Contents, scan: Grid, plane: Plane, is_picture: bool) -> np.ndarray:
    """A mask's uint16 labels on a scan's slices. The background is 0.

    Args:
        contents: The mask's file.
        scan: The scan's grid, as its file stores it.
        plane: The plane in which the scan is cut.
        is_picture: Whether the mask is a picture, which lies on the slices as they are shown.
    """
    mask = _labels(contents, scan)
    own = mask.grid
    if not is_picture and _voxel_on_voxel(own, scan):
        return Volume(mask.values, scan).cut(plane).values
    target = _cut_grid(scan, plane)
    flat = 1 in own.shape and 1 in scan.shape
    if own.placed and scan.placed and not (flat and _is_default(own)):
        return _by_affine(mask, scan, target)
    if scan.affine is not None and not (own.placed or is_picture or flat):
        raise SlicewiseError(_NO_POSITION)
    shown = mask.cut(own.plane_for(plane) if flat else plane).values
    if shown.shape != target.shape:
        found, wanted = (" × ".join(map(str, s[::-1])) for s in (shown.shape, target.shape))
        raise SlicewiseError(f"it is {found}, but its scan is {wanted}")
    return shown


def voxel_map(stored: Grid, cut: Grid, onto_stored: Grid, onto: Grid) -> np.ndarray | None:
    """The matrix from an index of `onto` to one of `cut`; `None` if the two are one grid.

    Args:
        stored: A scan's grid in its file.
        cut: That grid as slices.
        onto_stored: The study's grid in its file.
        onto: That grid as slices.
    """
    if stored.affine is not None and onto_stored.affine is not None:
        if _voxel_on_voxel(stored, onto_stored):
            matrix = _between(stored, cut) @ _between(onto, onto_stored)
            return None if _changes_nothing(matrix, cut, onto) else matrix
        if cut.placed and onto.placed:
            if max(_share_inside(cut, onto), _share_inside(onto, cut)) < _LEAST_OVERLAP:
                raise SlicewiseError("by their headers the two hardly overlap")
            matrix = _between(onto, cut)
            return None if _changes_nothing(matrix, cut, onto) else matrix
    if cut.shape == onto.shape:
        return None
    if cut.shape[0] != 1 or onto.shape[0] != 1:
        raise SlicewiseError("their shapes differ, and no header says where they lie")
    scale = np.divide(cut.shape, onto.shape)
    matrix = np.diag([*scale, 1])
    matrix[:3, 3] = (scale - 1) / 2
    return matrix


def resample(
    values: np.ndarray, matrix: np.ndarray, shape: tuple[int, ...], outside: float = 0
) -> np.ndarray:
    """Interpolate linearly.

    Args:
        values: An array with three axes.
        matrix: From an index of the result to one of `values`.
        shape: The result's shape.
        outside: The value where the array does not reach.
    """
    from scipy.ndimage import affine_transform

    result = affine_transform(values, matrix, 0, shape, order=1, mode="nearest")
    result[resample_labels(np.ones(values.shape, np.uint8), matrix, shape) == 0] = outside
    return result


def resample_labels(labels: np.ndarray, matrix: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Do as `resample`, but take the nearest voxel, and 0 where the array does not reach."""
    from scipy.ndimage import affine_transform

    return affine_transform(labels, matrix, 0, shape, order=0, mode="grid-constant")


_NO_POSITION = (
    "its header does not say where on its scan it lies; save it with the header of the volume "
    "that it was drawn on"
)


def _labels(contents: Contents, scan: Grid) -> Volume:
    """A file's own labels, or a label per layer. A layer for the background does not count."""
    first = contents.volume(0)
    if contents.count == 1:
        return Volume(_whole_numbers(first), first.grid)
    layers = np.stack([contents.volume(number).values for number in range(contents.count)])
    grid = first.grid
    if grid.shape != scan.shape and (*grid.shape[1:], contents.count) == scan.shape:
        layers, grid = (
            layers.transpose(1, 2, 3, 0),
            replace(grid, shape=scan.shape),
        )  # Layers first.
    are_shares = layers.dtype.kind == "f" and np.allclose(layers.sum(0), 1, atol=0.01)
    marked = layers > 0
    corners = layers[(slice(None), *(-_CORNERS.T))].sum(1, dtype=float)
    background = int(corners.argmax())
    others = np.delete(layers, background, 0)
    if are_shares:
        return Volume(
            np.where(layers[background] < 0.5, others.argmax(0) + 1, 0).astype("u2"), grid
        )
    if corners.any() and ((others > 0).any(0) != marked[background]).all():
        marked = others > 0
    labels = np.zeros(grid.shape, np.uint16)
    # Where layers overlap the smaller wins, so that a region inside another is kept.
    for number in np.argsort(-marked.sum((1, 2, 3)), kind="stable"):
        labels[marked[number]] = number + 1
    return Volume(labels, grid)


def _whole_numbers(mask: Volume) -> np.ndarray:
    """Values that cannot be labels, such as a JPEG's or fractions, mark the one label 1."""
    values, highest = mask.values, mask.values.max()
    inside = values > (highest / 2 if mask.lossy else 0)
    if mask.lossy or not highest <= _HIGHEST_LABEL or (values[inside] % 1).any():
        return inside.astype(np.uint16)
    return np.where(inside, values, 0).astype(np.uint16)


def _by_affine(mask: Volume, scan: Grid, target: Grid) -> np.ndarray:
    own = mask.grid
    matrix = _between(target, own)
    if _same_box(own, scan):
        turned = mask.cut(target.plane_across(0) or "axial")
        if _changes_nothing(_between(target, turned.grid), turned.grid, target):
            return turned.values
    elif np.allclose(_affine(own), _affine(scan), atol=1e-3):
        raise SlicewiseError("it has its scan's header but another shape, so its place is unknown")
    elif _is_default(own) and not (_at_origin(scan) and _same_directions(own, scan)):
        raise SlicewiseError(_NO_POSITION)
    elif mask.values.any() and _share_inside(target, own) < 1:
        marked = np.argwhere(mask.values)
        if _lands(marked, own, target).mean() < 0.5:
            raise SlicewiseError("by their headers, most of what it marks lies outside its scan")
    return resample_labels(mask.values, matrix, target.shape)


def _voxel_on_voxel(one: Grid, other: Grid) -> bool:
    """Whether two arrays of one shape lie on each other, because one has lost its header."""
    if one.shape != other.shape or one.dicom or other.dicom:
        return False
    if not (one.placed and other.placed):
        return True
    if _same_box(one, other) or not (_is_default(one) or _is_default(other)):
        return False
    steps = _affine(one)[:3, :3]
    is_unit = _is_default(one) and np.allclose(abs(steps), np.eye(3))
    return is_unit or not np.allclose(steps, _affine(other)[:3, :3], atol=1e-3)


def _is_default(grid: Grid) -> bool:
    """Whether the affine is what libraries write for a bare array."""
    steps = _affine(grid)[:3, :3]
    return not grid.dicom and _at_origin(grid) and not (steps - np.diag(np.diag(steps))).any()


def _at_origin(grid: Grid) -> bool:
    return not _affine(grid)[:3, 3].any()


def _same_directions(one: Grid, other: Grid) -> bool:
    return np.array_equal(np.sign(_affine(one)), np.sign(_affine(other)))


def _same_box(one: Grid, other: Grid) -> bool:
    """Whether two grids have the same corners, in whatever order they count their voxels."""
    corners = _moved(_CORNERS * one.shape - 0.5, _between(one, other))
    gaps = abs(corners[:, None] - (_CORNERS * other.shape - 0.5)).max(2)
    return bool((gaps.min(0) < _SAME_VOXEL).all())


def _changes_nothing(matrix: np.ndarray, source: Grid, target: Grid) -> bool:
    corners = _CORNERS * (np.array(target.shape) - 1)
    return (
        source.shape == target.shape and abs(_moved(corners, matrix) - corners).max() < _SAME_VOXEL
    )


def _share_inside(grid: Grid, other: Grid) -> float:
    return float(_lands(_SAMPLES * grid.shape - 0.5, grid, other).mean())


def _lands(indices: np.ndarray, grid: Grid, other: Grid) -> np.ndarray:
    moved = _moved(indices, _between(grid, other)) + 0.5
    return ((moved >= 0) & (moved <= other.shape)).all(1)


def _cut_grid(grid: Grid, plane: Plane) -> Grid:
    return Volume(np.broadcast_to(False, grid.shape), grid).cut(plane).grid


def _between(source: Grid, target: Grid) -> np.ndarray:
    return np.linalg.solve(_affine(target), _affine(source))


def _moved(indices: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return indices @ matrix[:3, :3].T + matrix[:3, 3]


def _affine(grid: Grid) -> np.ndarray:
    return np.eye(4) if grid.affine is None else grid.affine
