"""Grids in the patient's frame, and how slices are cut from them."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, Literal, Self

import numpy as np

from slicewise_core.data.options import Plane
from slicewise_core.errors import SlicewiseError

# DICOM and ITK count towards the left and the back; we count towards the right and the front.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
UNKNOWN_SPACING = (math.nan, math.nan, math.nan)

_PLANE_ACROSS: tuple[Plane, ...] = ("sagittal", "coronal", "axial")
_SLICE_ROW_COLUMN = {"axial": (2, 1, 0), "coronal": (1, 2, 0), "sagittal": (0, 2, 1)}
# How many pixels thick a slice may be and still be recut. Axial is only the default, so it gives
# way sooner than a plane that the user asked for.
_THICKEST_FOR_AXIAL, _THICKEST_ON_REQUEST = 2.01, 3.01
_ALWAYS_THIN_MM = 2.01
# A stack whose other sides are this many times its depth is a slab.
_SLAB = 3
_BOUND = r"\s*(-?\d+|\d+(?:\.\d+)?%)?\s*"
_SELECTION = re.compile(rf"{_BOUND}(?:(:){_BOUND}(?::\s*([1-9]\d*)\s*)?)?")


@dataclass(frozen=True, eq=False, slots=True)
class Grid:
    """Where the voxels of an array with three axes lie.

    Attributes:
        shape: The array's shape.
        affine: The 4 × 4 matrix from an index to millimetres towards the right, front and top.
            `None` for a picture, whose axes are slice, row and column as it is shown.
        spacing: Millimetres between voxels along each axis; NaN where the file does not say.
        placed: Whether the affine gives true positions, and not only directions.
        dicom: Whether the affine is a scanner's. The last axis of a DICOM volume counts frames.
    """

    shape: tuple[int, ...]
    affine: np.ndarray | None = None
    spacing: tuple[float, ...] = UNKNOWN_SPACING
    placed: bool = False
    dicom: bool = False

    @classmethod
    def of(cls, shape: Sequence[int], affine: np.ndarray, placed: bool = True) -> Self:
        """The grid of a file whose affine also gives its spacing."""
        if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
            raise SlicewiseError("the orientation in its header is not valid")
        spacing = np.linalg.norm(affine[:3, :3], axis=0).round(6)
        return cls(tuple(map(int, shape)), affine.astype(float), tuple(spacing.tolist()), placed)

    @classmethod
    def from_list(cls, items: list[Any]) -> Self:
        shape, affine, spacing, *flags = items
        return cls(tuple(shape), affine and np.array(affine), tuple(spacing), *flags)

    def to_list(self) -> list[Any]:
        """Plain data, for JSON."""
        affine = None if self.affine is None else self.affine.tolist()
        return [self.shape, affine, self.spacing, self.placed, self.dicom]

    def plane_across(self, axis: int) -> Plane | None:
        if self.affine is None:
            return None
        return _PLANE_ACROSS[nearest_axes(self.affine[:3, :3].T)[axis]]

    def plane_for(self, wanted: Plane) -> Plane:
        """`wanted`, unless cutting across this volume's own slices would only smear them."""
        if self.affine is None:
            return wanted
        if 1 in self.shape:
            return self.plane_across(self.shape.index(1)) or wanted
        if self.dicom and not self.placed:  # Slices are missing, or were never placed.
            return self.plane_across(2) or wanted
        steps = np.linalg.norm(self.affine[:3, :3], axis=0)
        _, middle, thickest = np.sort(steps)
        most = _THICKEST_FOR_AXIAL if wanted == "axial" else _THICKEST_ON_REQUEST
        if thickest > max(most * middle, _ALWAYS_THIN_MM):
            return self.plane_across(int(steps.argmax())) or wanted
        sides = steps * self.shape
        if wanted == "axial" and _SLAB * sides.min() < np.median(sides):
            return self.plane_across(int(sides.argmin())) or wanted
        return wanted


@dataclass(frozen=True, slots=True)
class Volume:
    """Grey values with three axes, and their grid.

    Attributes:
        lossy: Whether compression may have left ripples around edges.
    """

    values: np.ndarray
    grid: Grid
    lossy: bool = False

    @classmethod
    def shown(cls, values: np.ndarray, lossy: bool = False) -> Self:
        """(slices, H, W) values that are already the way up that they are viewed."""
        return cls(values, Grid(values.shape), lossy)

    def cut(self, plane: Plane) -> "Volume":
        """The same voxels as (slices, H, W), the way that a radiologist views them."""
        grid = self.grid
        if grid.affine is None:
            return self
        axes = nearest_axes(grid.affine[:3, :3].T)
        order = [axes.index(anatomical) for anatomical in _SLICE_ROW_COLUMN[plane]]
        values, affine = self.values.transpose(order), grid.affine[:, [*order, 3]]
        # Slices count along the patient's axes; rows and columns count against them.
        for axis, sign in enumerate((1, -1, -1)):
            if sign * affine[axes[order[axis]], axis] < 0:
                values = np.flip(values, axis)
                affine[:, 3] += affine[:, axis] * (values.shape[axis] - 1)
                affine[:, axis] *= -1
        spacing = tuple(grid.spacing[axis] for axis in order)
        turned = replace(grid, shape=values.shape, affine=affine, spacing=spacing)
        return Volume(values, turned, self.lossy)


Kind = Literal["colours", "times", "other"]


@dataclass(frozen=True)
class Contents:
    """What a reader returns: the volumes of one file.

    Attributes:
        volume: Gives the volume of a number.
        count: How many there are.
        kind: `colours` for one volume that was made grey, and `times` where the header says
            that the volumes follow each other in time.
    """

    volume: Callable[[int], Volume]
    count: int = 1
    kind: Kind = "other"

    @classmethod
    def of(cls, volume: Volume, colours: bool = False) -> Self:
        return cls(lambda _: volume, 1, "colours" if colours else "other")

    @classmethod
    def along_last_axis(cls, values: np.ndarray, grid: Grid) -> Self:
        return cls(lambda number: Volume(values[..., number], grid), values.shape[-1])


def nearest_axes(directions: np.ndarray) -> tuple[int, ...]:
    """The anatomical axis that each array axis lies closest to, each used once."""
    lengths = np.linalg.norm(directions, axis=1, keepdims=True)
    cosines = np.abs(directions) / np.where(lengths > 0, lengths, 1)
    return max(permutations(range(3)), key=lambda axes: cosines[range(3), axes].sum())


def select_slices(selection: str, count: int) -> range:
    """The positions that `ReadOptions.slices` picks out of `count`; it may pick none."""
    selection = str(selection).strip()
    if selection == "all":
        return range(count)
    match = _SELECTION.fullmatch(selection)
    if not match or not selection:
        raise SlicewiseError(
            f"Cannot understand the slices {selection!r}. Use all, 60, 50%, 40:80:2 or 25%:75%."
        )
    first, is_range, last, step = match.groups()

    def position(bound: str | None) -> int | None:
        if bound is None:
            return None
        return int(float(bound[:-1]) * count / 100) if bound.endswith("%") else int(bound)

    if is_range:
        return range(count)[position(first) : position(last) : int(step or 1)]
    index = count - 1 if first == "100%" else position(first) or 0
    return range(index % count, index % count + 1) if -count <= index < count else range(0)
