"""What dcm2niix knows of each vendor: which frames form a volume, and how mosaics are tiled.

dcm2niix does not say which file became which slice, yet labels and masks may belong to single
files. So it is given the files' own tags with tiny frames that hold their own number, and the
volumes that it writes are then lists of frames.
"""

import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import dcm2niix
import nibabel
import numpy as np
import pydicom
from pydicom import uid

from slicewise_core.data.readers.dicom.series import Frame, group_by
from slicewise_core.data.readers.dicom.tags import (
    contrast_of,
    corner_of,
    frame_count,
    frame_grid,
    parse,
)
from slicewise_core.data.readers.geometry import Grid, Volume
from slicewise_core.errors import SlicewiseError

# No settings file of the user's, no sidecars, no reorientation, and values as they are stored.
_OPTIONS = ("-g", "i", "-b", "n", "-z", "n", "-x", "i", "-l", "o", "-p", "o", "-f", "v")
_PATIENCE_SECONDS = 600
_SIDE = 4
# Its names for the copies that it interpolates, of tilted or unevenly spaced slices.
_INTERPOLATED = ("_Eq_", "_Tilt_")


class _Place(NamedTuple):
    """A frame's corner, or else its slice location and numbers; and its plane and contrast."""

    position: tuple[float, ...]
    contrast: tuple[str | float, ...]
    instance: int
    acquisition: int


def find_volumes(files: Iterable[bytes]) -> list[list[Frame]]:
    """Sort the frames of one series into volumes. Those that fit no volume come singly.

    Args:
        files: The content of the series' files.
    """
    places: dict[Frame, _Place] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, data in enumerate(files):
            dataset = parse(data, with_pixels=False)
            first, count = len(places), frame_count(dataset)
            places |= {(file, frame): _place(dataset, frame) for frame in range(count)}
            # Each half of the number fills a column, because dcm2niix flips the rows.
            numbers = np.arange(first, first + count)
            pixels = np.zeros((count, _SIDE, _SIDE), np.uint16)
            pixels[:, :, 0], pixels[:, :, 1] = np.divmod(numbers[:, None], 2**15)
            dataset.SeriesInstanceUID = "2.25.1"
            _write(dataset, pixels, folder / f"{file}.dcm")
        frames = list(places)
        volumes = [
            [frames[number] for number in numbers if 0 <= number < len(frames)]
            for numbers in _numbers_in(_convert(folder))
        ]
    if not _is_sound(volumes, places) or len(volumes) == len(places):
        volumes = _by_contrast(places)
    volumes = [sorted(volume, key=lambda frame: places[frame].position) for volume in volumes]
    return sorted(volumes, key=lambda v: (places[v[0]].contrast, places[v[0]].instance, v[0]))


def unpack_mosaic(dataset: pydicom.Dataset, stored: np.ndarray) -> Volume:
    with tempfile.TemporaryDirectory() as name:
        _write(dataset, stored[None], Path(name, "mosaic.dcm"))
        images = _convert(Path(name))
        if len(images) != 1 or images[0].ndim != 3 or images[0].shape[2] == 1:
            raise SlicewiseError("it is a mosaic whose tags do not say how it is tiled")
        values = np.asarray(images[0].dataobj)
    return Volume(values, replace(Grid.of(values.shape, images[0].affine), dicom=True))


def _place(dataset: pydicom.Dataset, frame: int) -> _Place:
    instance = int(dataset.get("InstanceNumber") or 0)
    acquisition = int(dataset.get("AcquisitionNumber") or 0)
    position = corner_of(dataset, frame) or (
        float(dataset.get("SliceLocation") or 0),
        instance,
        frame,
    )
    plane = frame_grid(dataset, frame).plane_across(2) or ""
    return _Place(tuple(position), (plane, *contrast_of(dataset, frame)), instance, acquisition)


def _write(dataset: pydicom.Dataset, frames: np.ndarray, file: Path) -> None:
    """Save the tags with these uncompressed grey frames, which dcm2niix is sure to decode."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax.is_private or syntax.is_compressed or syntax.is_deflated:
        syntax = dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.preamble = bytes(128)
    _, dataset.Rows, dataset.Columns = frames.shape
    dataset.SamplesPerPixel, dataset.PhotometricInterpretation = 1, "MONOCHROME2"
    dataset.BitsAllocated = dataset.BitsStored = 8 * frames.itemsize
    dataset.HighBit = dataset.BitsStored - 1
    dataset.PixelRepresentation = int(frames.dtype.kind == "i")
    for name in ("PixelPaddingValue", "IconImageSequence", "PixelData"):
        dataset.pop(name, None)
    stored = frames.dtype.newbyteorder("<" if syntax.is_little_endian else ">")
    dataset.add_new("PixelData", "OW", frames.astype(stored).tobytes())
    dataset.save_as(file)


def _convert(folder: Path) -> list[nibabel.Nifti1Image]:
    out = folder / "out"
    out.mkdir()
    try:
        arguments = [*_OPTIONS, "-o", str(out), str(folder)]
        dcm2niix.main(arguments, capture_output=True, timeout=_PATIENCE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlicewiseError(f"dcm2niix did not run ({error})") from error
    files = [f for f in sorted(out.glob("*.nii")) if not any(x in f.name for x in _INTERPOLATED)]
    return [nibabel.Nifti1Image.from_bytes(file.read_bytes()) for file in files]


def _numbers_in(images: list[nibabel.Nifti1Image]) -> Iterator[list[int]]:
    for image in images:
        stored = np.asarray(image.dataobj.get_unscaled())  # type: ignore[attr-defined]
        if stored.dtype.kind in "iu" and stored.shape[:2] == (_SIDE, _SIDE):
            numbers = stored[0, 0].astype(int) * 2**15 + stored[1, 0]
            yield from np.reshape(numbers, ((*numbers.shape, 1)[0], -1)).T.tolist()


def _is_sound(volumes: list[list[Frame]], places: dict[Frame, _Place]) -> bool:
    """Whether each frame is used once, and no volume repeats a position or mixes contrasts."""
    if sorted(frame for volume in volumes for frame in volume) != list(places):
        return False
    if len({place.position for place in places.values()}) == len(places):
        return True
    return all(
        len({places[frame].position for frame in volume}) == len(volume)
        and len({places[frame].contrast for frame in volume}) == 1
        for volume in volumes
    )


def _by_contrast(places: dict[Frame, _Place]) -> list[list[Frame]]:
    """For series that dcm2niix gives up on, such as those with few tags or missing slices."""

    def stacks(frames: list[Frame]) -> bool:
        return len({places[frame].position for frame in frames}) == len(frames)

    volumes = []
    for same in group_by(places, lambda frame: places[frame].contrast):
        parts = [same] if stacks(same) else group_by(same, lambda frame: places[frame].acquisition)
        for part in parts:
            volumes += [part] if stacks(part) else [[frame] for frame in part]
    return volumes
