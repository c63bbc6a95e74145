"""What looking at a file finds."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slicewise_core.data.cache import digest
from slicewise_core.data.readers.dicom.series import Header
from slicewise_core.data.readers.files import File, UnreadableFile
from slicewise_core.data.readers.geometry import Grid, Kind
from slicewise_core.data.scans import Decoded, FileScan

# A slice is blank if under 1 in 200 of its pixels pass a tenth of the range.
SIGNAL_LEVEL, ONE_SIGNAL_PIXEL_IN = 25, 200
_NO_HEADER = Header()


class Summary(NamedTuple):
    """All that the table needs to know of a `Decoded`, with a hash and a flag for each slice."""

    grid: Grid
    stored: Grid
    hashes: list[str]
    blank: list[bool]
    order: list[int]
    volumes: int
    kind: Kind

    @classmethod
    def of(cls, decoded: Decoded) -> "Summary":
        _, height, width = decoded.pixels.shape
        hashes = [digest(str(width), pixels.tobytes()) for pixels in decoded.pixels]
        signal = (np.count_nonzero(pixels > SIGNAL_LEVEL) for pixels in decoded.pixels)
        blank = [bool(count * ONE_SIGNAL_PIXEL_IN < height * width) for count in signal]
        grid, stored = decoded.grid, decoded.stored
        return cls(grid, stored, hashes, blank, decoded.order, decoded.count, decoded.kind)

    @classmethod
    def from_json(cls, text: bytes) -> "Summary":
        grid, stored, *rest = json.loads(text)
        return cls(Grid.from_list(grid), Grid.from_list(stored), *rest)

    def to_json(self) -> bytes:
        return json.dumps([self.grid.to_list(), self.stored.to_list(), *self[2:]]).encode()

    @property
    def recut(self) -> bool:
        """Whether slices cut across DICOM frames, and so belong to no single one."""
        return len(self.order) > 1 and self.stored.plane_across(2) != self.grid.plane_across(0)


class Found(NamedTuple):
    """A scan that a file is, or is a part of.

    Attributes:
        family: Equal for the volumes of one file or one DICOM series.
        frames: Of a scan in several files, the frames that are this file's.
        sequence: The name that the user gave to this channel of the file.
    """

    scan: FileScan
    summary: Summary
    file: File
    family: str
    frames: Sequence[int] | None = None
    header: Header = _NO_HEADER
    sequence: str | None = None


# A file's scans, or what the file is instead (a plural noun), or why it cannot be read.
Result = list[Found] | str | UnreadableFile
