"""Volumes in the patient's frame, and how slices are cut from them."""

import re
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from slicewise_core.data.options import Plane
from slicewise_core.errors import SlicewiseError

# DICOM counts towards the left and the back; we count towards the right and the front.
LPS_TO_RAS = np.array([-1.0, -1.0, 1.0])

_PLANE_ACROSS: tuple[Plane, ...] = ("sagittal", "coronal", "axial")
_SLICE_ROW_COLUMN = {"axial": (2, 1, 0), "coronal": (1, 2, 0), "sagittal": (0, 2, 1)}
_BOUND = r"\s*(-?\d+|\d+(?:\.\d+)?%)?\s*"
_SELECTION = re.compile(rf"{_BOUND}(?:(:){_BOUND}(?::\s*([1-9]\d*)\s*)?)?")


@dataclass(frozen=True)
class Volume:
    """What a reader returns.

    Attributes:
        values: Grey values with three axes. A plain image is (1, H, W).
        directions: Per axis, a row that says where it points, as (right, anterior, superior).
            `None` if the file does not say; the first axis then counts slices.
        in_files: Whether the first axis counts DICOM files or frames.
        lossy: Whether compression may have left ripples around edges.
    """

    values: np.ndarray
    directions: np.ndarray | None = None
    in_files: bool = False
    lossy: bool = False

    def plane_across(self, axis: int) -> Plane | None:
        if self.directions is None:
            return None
        return _PLANE_ACROSS[nearest_axes(self.directions)[axis]]

    def cut(self, plane: Plane) -> np.ndarray:
        """(slices, H, W) as a radiologist views them. A lone slice stays in its own plane."""
        if self.directions is None:
            return self.values
        if 1 in self.values.shape:
            plane = self.plane_across(self.values.shape.index(1)) or plane
        axes = nearest_axes(self.directions)
        backwards = [axis for axis in range(3) if self.directions[axis, axes[axis]] < 0]
        order = [axes.index(anatomical) for anatomical in _SLICE_ROW_COLUMN[plane]]
        return np.flip(self.values, tuple(backwards)).transpose(order)[:, ::-1, ::-1]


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
