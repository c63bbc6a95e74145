"""A scan is what is decoded and scaled as a whole. A study is scans on one grid."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from slicewise_core.data.cache import digest
from slicewise_core.data.options import Channel, Plane
from slicewise_core.data.readers.dicom.series import stack
from slicewise_core.data.readers.files import File, Loaded, SharedContents, blaming, read, reload
from slicewise_core.data.readers.geometry import Contents, Grid, Kind, Volume
from slicewise_core.data.readers.intensity import COLOURS, to_raw, to_uint8
from slicewise_core.data.readers.placing import place_mask, resample, resample_labels
from slicewise_core.errors import SlicewiseError

# Raise it when the same file would give other pixels, so that cached ones are not used.
READER_VERSION = "2"


class Part(NamedTuple):
    """A file, and the number of one of its volumes or frames."""

    file: File
    number: int = 0


@dataclass
class Decoded:
    """A scan's slices.

    Attributes:
        values: The file's own values, shaped (slices, H, W).
        grid: Where those lie.
        stored: The same grid, with the axes as the file has them.
        masks: The labels of the user's mask, in that shape.
        order: For each frame of a DICOM volume, the number of its `Part`.
        count: How many volumes the file holds.
        kind: What the file's volumes are.
    """

    values: np.ndarray
    grid: Grid
    stored: Grid
    masks: np.ndarray | None = None
    order: list[int] = field(default_factory=list)
    count: int = 1
    kind: Kind = "other"

    @cached_property
    def pixels(self) -> np.ndarray:
        return to_uint8(self.values)

    def in_form(self, form: str) -> np.ndarray:
        """The uint8 `pixels`, the `raw` values, the mask's `labels` or the boolean `mask`."""
        if form in ("mask", "labels"):
            assert self.masks is not None
            return self.masks > 0 if form == "mask" else self.masks
        return self.pixels if form == "pixels" else self.values


def row_key(scan_key: str, index: int) -> str:
    return digest(scan_key, str(index))


@dataclass(frozen=True, eq=False)
class ArrayScan:
    """A (slices, H, W) array that is already in memory."""

    values: np.ndarray

    @cached_property
    def key(self) -> str:
        values = self.values
        return digest(READER_VERSION, f"{values.dtype} {values.shape}", values.tobytes())

    def decode(self, shared: SharedContents | None = None, with_masks: bool = True) -> Decoded:
        grid = Grid(self.values.shape)
        return Decoded(self.values, grid, grid)


@dataclass(frozen=True, eq=False)
class FileScan:
    """One volume of a file, or DICOM frames, with no mask, one mask, or one for each part."""

    parts: tuple[Part, ...]
    masks: tuple[File | None, ...]
    plane: Plane
    channel: Channel

    @cached_property
    def key(self) -> str:
        masks = (mask.digest if mask else "" for mask in self.masks)
        parts = (f"{file.digest}-{number}" for file, number in self.parts)
        return digest(READER_VERSION, self.plane, self.channel, *parts, "masks", *masks)

    def decode(
        self,
        shared: SharedContents,
        with_masks: bool = True,
        loaded: Mapping[str, Loaded] | None = None,
    ) -> Decoded:
        """Decode the files. `loaded` has the content of those that have just been read."""
        loaded, frames = loaded or {}, []
        for file, number in self.parts:
            contents = shared.read(file, self.channel, loaded.get(file.path))
            with blaming(file.path):
                frames.append(contents.volume(min(number, contents.count - 1)))
        with blaming(self.parts[0].file.path if len(frames) == 1 else ""):
            volume, order = stack(frames)
        plane = volume.grid.plane_for(self.plane)
        cut = volume.cut(plane)
        # Padding takes the least value, as in dcm2niix.
        padded = cut.grid.dicom and cut.values.dtype.kind == "f" and np.isnan(cut.values).any()
        values = to_raw(cut.values) if padded else cut.values
        masks = None
        if with_masks and len(self.masks) > 1:
            if volume.grid.plane_across(2) not in (None, plane):
                with blaming(""):
                    raise SlicewiseError(f"its files have a mask each; {keep_plane(volume.grid)}")
            masks = np.concatenate([_mask(self.masks[n], frames[n], plane, loaded) for n in order])
        elif with_masks and self.masks[0]:
            masks = _mask(self.masks[0], volume, plane, loaded)
        return Decoded(values, cut.grid, volume.grid, masks, order, contents.count, contents.kind)


@dataclass(frozen=True, eq=False)
class ResampledScan:
    """A scan on another grid. `matrix` leads from an index of that grid to one of the scan's."""

    scan: FileScan
    matrix: np.ndarray
    shape: tuple[int, ...]

    @cached_property
    def key(self) -> str:
        return digest(self.scan.key, str(self.shape), (self.matrix.round(6) + 0.0).tobytes())

    def decode(self, shared: SharedContents, with_masks: bool = True) -> "_Resampled":
        return _Resampled(self.scan.decode(shared, with_masks), self)


class _Resampled(NamedTuple):
    decoded: Decoded
    onto: ResampledScan

    def in_form(self, form: str) -> np.ndarray:
        """The intensity rule comes first, so that it does not depend on the study's grid."""
        if form in ("mask", "labels"):
            labels = resample_labels(
                self.decoded.in_form("labels"), self.onto.matrix, self.onto.shape
            )
            return labels > 0 if form == "mask" else labels
        values = self.decoded.in_form(form)
        values = to_raw(values) if form == "raw" else values
        outside = values.min() if form == "raw" else 0
        return resample(values, self.onto.matrix, self.onto.shape, outside)


@dataclass(frozen=True, eq=False)
class ComputedMask:
    """A study's mask that no file holds.

    Attributes:
        key: Stands for the study and the method.
        compute: Gives the (slices, H, W) labels.
        grid: The study's grid.
    """

    key: str
    compute: Callable[[], np.ndarray]
    grid: Grid

    def decode(self, shared: SharedContents, with_masks: bool = True) -> Decoded:
        labels = self.compute()
        return Decoded(labels, self.grid, self.grid, labels)


Scan = ArrayScan | FileScan | ResampledScan | ComputedMask


@dataclass(frozen=True, eq=False, slots=True)
class Study:
    """What the rows of one sample are cut from.

    Attributes:
        channels: A scan for each sequence, or `None` where the study lacks it.
        masked: The scans whose masks, joined, are the study's.
        grid: The grid of its slices.
        stored: That grid as its file stores it.
        files: For each channel, the `path` and `file` of its scan, if the row's are another's.
    """

    channels: tuple[Scan | None, ...]
    masked: tuple[Scan, ...]
    grid: Grid
    stored: Grid
    files: tuple[tuple[str, str] | None, ...] = (None,)

    @property
    def key(self) -> str:
        """With one scan, that scan's key, so that it is cached alike in any company."""
        keys = [scan.key if scan else f"missing {self.grid.shape}" for scan in self.channels]
        keys += [f"mask {scan.key}" for scan in self.masked if (scan,) != self.channels]
        return keys[0] if len(keys) == 1 else digest(*keys)


def keep_plane(stored: Grid) -> str:
    return f"keep the series' own plane with --data.read.plane {stored.plane_across(2)}"


def _may_be_one_hot(luma: Volume) -> bool:
    """Luma rounds a colour of 0 and 1 away, and takes a coloured background for the mask."""
    return not luma.lossy and bool(luma.values.max() <= 1 or luma.values.min() > 0)


def _mask(file: File | None, on: Volume, plane: Plane, loaded: Mapping[str, Loaded]) -> np.ndarray:
    if file is None:
        return np.zeros(on.cut(plane).values.shape, np.uint16)
    content = loaded.get(file.path) or reload(file)
    contents = read(content, "luma")
    with blaming(file.path):
        if contents.kind == "colours" and _may_be_one_hot(contents.volume(0)):
            layers = [read(content, colour).volume(0) for colour in COLOURS]
            contents = Contents(layers.__getitem__, len(layers))
        elif file.format == "dicom":
            contents = Contents.of(stack([contents.volume(n) for n in range(contents.count)])[0])
        return place_mask(contents, on.grid, plane, is_picture=file.format == "image")
