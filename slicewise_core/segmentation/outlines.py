"""Running a segmenter over a set of slices, and measuring what it finds."""

import base64
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from slicewise_core.data.readers.geometry import Grid
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.stacks import SliceStack, stream_stacks
from slicewise_core.progress import progress_bar


class Segmenter(Protocol):
    """Outlines lesions.

    Attributes:
        labels: The values that its masks hold beside 0.
    """

    @property
    def labels(self) -> Sequence[int]: ...

    def outline(self, slices: Tensor, is_volume: bool) -> Tensor:
        """Map (N, C, H, W) uint8 slices, of one volume or unrelated, to (N, H, W) labels."""


def outline_stacks(
    segmenter: Segmenter, slices: SliceSet, device: torch.device | str
) -> Iterator[tuple[SliceStack, np.ndarray]]:
    """Yield each volume, or some lone slices, with the (N, H, W) labels that were found."""
    with progress_bar("Outlining", len(slices)) as advance:
        for stack in stream_stacks(slices):
            found = segmenter.outline(torch.from_numpy(stack.pixels).to(device), stack.is_volume)
            yield stack, found.cpu().numpy()
            advance(len(stack.rows))


def measure(
    slices: SliceSet, stack: SliceStack, found: np.ndarray, labels: Sequence[int]
) -> pd.DataFrame:
    """Describe each slice of a stack, indexed by its row.

    Args:
        slices: The set that the stack is from.
        stack: The slices, with the user's masks if there are any.
        found: The labels that were found.
        labels: Those that the segmenter knows. Several are also measured one by one.

    Returns:
        `area`, `true_area` and `overlap` in pixels, and the same with `_<label>`; `voxel_ml`;
        `hd95` of the slice's whole scan, and `hd95_unit`; and the packed `outline`.
    """
    truth, grids = stack.labels, [slices.grid(row) for row in stack.rows]
    columns: dict[str, Any] = _areas(found > 0, None if truth is None else truth > 0, "")
    for label in labels if len(labels) > 1 else ():
        columns |= _areas(found == label, None if truth is None else truth == label, f"_{label}")
    columns["voxel_ml"] = voxel_millilitres(grids[0]) if stack.is_volume else np.nan
    columns["hd95"], columns["hd95_unit"] = np.nan, ""
    if truth is not None:
        scans = [(found, truth, grids[0].spacing)]
        if not stack.is_volume:
            scans = list(zip(found, truth, (grid.spacing[1:] for grid in grids), strict=True))
        distances = (_distance(one > 0, other > 0, steps) for one, other, steps in scans)
        repeats = len(found) // len(scans)
        columns["hd95"], columns["hd95_unit"] = (
            np.repeat(each, repeats) for each in zip(*distances, strict=True)
        )
        columns["outline"] = [pack(each > 0) for each in found]
    return pd.DataFrame(columns, stack.rows)


def _areas(found: np.ndarray, truth: np.ndarray | None, suffix: str) -> dict[str, Any]:
    masks = {"area": found, "true_area": truth, "overlap": None if truth is None else found & truth}
    return {
        name + suffix: np.nan if mask is None else np.count_nonzero(mask, (1, 2))
        for name, mask in masks.items()
    }


def _distance(found: np.ndarray, truth: np.ndarray, spacing: Sequence[float]) -> tuple[float, str]:
    if np.isfinite(spacing).all():
        return hausdorff_95(found, truth, spacing), "mm"
    return hausdorff_95(found, truth, [1.0] * found.ndim), "pixels"


def voxel_millilitres(grid: Grid) -> float:
    """Return the volume of a voxel, or NaN if the file does not state its spacing."""
    steps = np.eye(3) if grid.affine is None else grid.affine[:3, :3]
    # Below 1 where a tilted gantry shears the voxels.
    upright = abs(np.linalg.det(steps / np.linalg.norm(steps, axis=0)))
    return float(np.prod(grid.spacing) * upright / 1000)


def hausdorff_95(found: np.ndarray, truth: np.ndarray, spacing: Sequence[float]) -> float:
    """Return the larger of the 95th percentiles of the distances from each surface to the other.

    It is NaN if there is no lesion, and infinite if the lesion was missed.

    Args:
        found: A boolean slice or volume.
        truth: Another of that shape.
        spacing: The length of a step along each axis.
    """
    from scipy import ndimage, spatial

    if not (truth.any() and found.any()):
        return np.inf if truth.any() else np.nan
    (box,) = ndimage.find_objects((found | truth).view(np.uint8))
    one, other = (
        np.argwhere(mask[box] & ~ndimage.binary_erosion(mask[box])) * spacing
        for mask in (found, truth)
    )
    directed = (spatial.KDTree(b).query(a)[0] for a, b in ((one, other), (other, one)))
    return float(max(np.percentile(each, 95) for each in directed))


def pack(mask: np.ndarray) -> str:
    """Turn a boolean mask into short text."""
    return base64.b64encode(zlib.compress(np.packbits(mask).tobytes(), 1)).decode()


def unpack(text: str, shape: Sequence[int]) -> np.ndarray:
    """Undo `pack`."""
    bits = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    return np.unpackbits(bits, count=int(np.prod(shape))).view(bool).reshape(shape)


def with_names(slices: SliceSet, measured: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Join `measure`'s tables in the order of the rows, after `path`, `slice` and `subject`.

    `scan` is equal for the slices of one volume, and for no others.
    """
    table = slices.table[["path", "slice", "subject"]]
    keys = {study: study.key for study in set(slices.studies)}
    names = slices.table["scan"].where(slices.table["is_volume"], slices.table["path"])
    scans = [f"{name} {keys[study]}" for name, study in zip(names, slices.studies, strict=True)]
    return table.assign(scan=scans).join(pd.concat(measured))
