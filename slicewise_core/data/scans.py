"""A scan is what is decoded and scaled as a whole: an image, a volume or a DICOM series."""

import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from slicewise_core.data.cache import digest
from slicewise_core.data.options import Channel, Plane, ReadOptions
from slicewise_core.data.readers.formats import format_of
from slicewise_core.data.readers.geometry import Volume
from slicewise_core.data.readers.images import read_image
from slicewise_core.data.readers.intensity import to_uint8
from slicewise_core.data.readers.limits import check_bytes
from slicewise_core.errors import SlicewiseError

# Raise it when the same file would give other pixels, so that cached ones are not used.
READER_VERSION = "1"

# Axial is only the default, and a few thick slices in another plane would give a blur.
_FEWEST_FILES_FOR_AXIAL = 64


class UnreadableFile(SlicewiseError):
    def __init__(self, file: str, reason: str) -> None:
        super().__init__(file, reason)
        self.file, self.reason = file, reason

    def __str__(self) -> str:
        return f"Cannot read {self.file}: {self.reason}."


class File(NamedTuple):
    """A file as it was when the source was opened."""

    path: str
    digest: str
    size: int


class Decoded(NamedTuple):
    """(slices, H, W) arrays: the file's values, the intensity rule's, and the user's masks."""

    values: np.ndarray
    pixels: np.ndarray
    masks: np.ndarray | None = None
    recut: bool = False
    """Whether slices cut across DICOM files, and so belong to no single one."""


@contextmanager
def blaming(file: str) -> Iterator[None]:
    """Name `file` in whatever goes wrong. Decoders meet damage with every kind of exception."""
    try:
        yield
    except (UnreadableFile, ImportError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise UnreadableFile(file, "no such file") from error
    except SlicewiseError as error:
        raise UnreadableFile(file, str(error)) from error
    except Exception as error:
        cause = getattr(error, "strerror", None)
        detail = " ".join(str(error).split())[:160] or type(error).__name__
        raise UnreadableFile(file, cause or f"it is damaged or unsupported ({detail})") from error


def read_file(path: str) -> tuple[File, bytes]:
    with blaming(path):
        file = Path(path)
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            raise SlicewiseError("it is not a scan, nor a folder that holds one")
        if not status.st_size:
            raise SlicewiseError("the file is empty")
        check_bytes(status.st_size)
        data = file.read_bytes()
    return File(path, digest(data), len(data)), data


def row_key(scan_key: str, index: int) -> str:
    return digest(scan_key, str(index))


@dataclass(frozen=True, eq=False)
class ArrayScan:
    """A (slices, H, W) array that is already in memory."""

    values: np.ndarray

    def decode(self, with_masks: bool = True) -> Decoded:
        return Decoded(self.values, to_uint8(self.values))


@dataclass(frozen=True, eq=False)
class FileScan:
    """One file, or a DICOM series in order, with no mask, one mask, or one per file."""

    files: tuple[File, ...]
    masks: tuple[File | None, ...]
    options: ReadOptions

    @cached_property
    def key(self) -> str:
        masks = (mask.digest if mask else "" for mask in self.masks)
        files = (file.digest for file in self.files)
        plane, channel = self.options.plane, self.options.channel
        return digest(READER_VERSION, plane, channel, *files, "masks", *masks)

    def decode(self, with_masks: bool = True, loaded: Mapping[str, bytes] | None = None) -> Decoded:
        """Decode the files. `loaded` has the content of those that have just been read."""
        volume = self._read_volume(loaded or {})
        plane = self._plane_for(volume)
        values = volume.cut(plane)
        recut = volume.in_files and volume.plane_across(0) not in (None, plane)
        masks = None
        if with_masks and any(self.masks):
            masks = self._read_masks(loaded or {}, plane, values.shape)
        return Decoded(values, to_uint8(values), masks, recut)

    def _read_volume(self, loaded: Mapping[str, bytes]) -> Volume:
        volumes = [_read(file, loaded, self.options.channel) for file in self.files]
        if len(volumes) == 1:
            return volumes[0]
        values = np.concatenate([volume.values for volume in volumes])
        return Volume(values, volumes[0].directions, in_files=True)

    def _plane_for(self, volume: Volume) -> Plane:
        plane, depth = self.options.plane, len(volume.values)
        thin = depth == 1 or (plane == "axial" and depth < _FEWEST_FILES_FOR_AXIAL)
        return (volume.plane_across(0) or plane) if volume.in_files and thin else plane

    def _read_masks(
        self, loaded: Mapping[str, bytes], plane: Plane, shape: tuple[int, ...]
    ) -> np.ndarray:
        part = shape if len(self.masks) == 1 else (1, *shape[1:])
        masks = []
        for file in self.masks:
            if file is None:
                masks.append(np.zeros(part, bool))
                continue
            volume = _read(file, loaded, "luma")
            values = volume.cut(plane)
            if values.shape != part:
                found, wanted = (" × ".join(map(str, s[::-1])) for s in (values.shape, part))
                raise UnreadableFile(file.path, f"it is {found}, but its scan is {wanted}")
            masks.append(values > (values.max() / 2 if volume.lossy else 0))
        return np.concatenate(masks)


def _read(file: File, loaded: Mapping[str, bytes], channel: Channel) -> Volume:
    data = loaded.get(file.path)
    if data is None:
        now, data = read_file(file.path)
        if now != file:
            raise UnreadableFile(file.path, "it changed during the run; run the command again")
    with blaming(file.path):
        match format_of(data):
            case "dicom":
                from slicewise_core.data.readers.dicom import read_dicom

                return read_dicom(data, channel)
            case "nifti":
                from slicewise_core.data.readers.nifti import read_nifti

                return read_nifti(data, channel)
            case "nrrd":
                from slicewise_core.data.readers.nrrds import read_nrrd

                return read_nrrd(data, channel)
            case _:
                return read_image(data, channel)
