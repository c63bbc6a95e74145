"""Parsing a DICOM file, and what its tags say."""

import re
import warnings
import zlib
from dataclasses import replace
from io import BytesIO
from typing import Any

import numpy as np
import pydicom
from pydicom import uid
from pydicom.filereader import read_dataset, read_preamble

from slicewise_core.data.cache import digest
from slicewise_core.data.readers.dicom.series import Header
from slicewise_core.data.readers.geometry import LPS_TO_RAS, Grid
from slicewise_core.data.readers.limits import check_shape, check_unpacked
from slicewise_core.errors import SlicewiseError

# Scanners bend the standard in tags that we do not use, and pydicom says so for every file. It also
# warns of files that are cut short, which we name as bad.
warnings.filterwarnings("ignore", module=r"pydicom\.(valuerep|filereader)")

_LOCALISER = re.compile(r"locali[sz]er|scout|survey|smartbrain|(?<![a-z])(loc|3.?plane)(?![a-z])")
_CAPTURE_TYPES = {"SCREEN SAVE", "SCREENSAVE", "SCREENSHOT", "CSA REPORT", "DOSE_INFO"}
_NOT_SCANS = {"SR", "PR", "KO", "DOC", "SEG", "REG", "RTSTRUCT", "RTPLAN", "RTDOSE"}
_UIH_TILES = (0x0065, 0x1050)
_SCANNER_TAGS = ("Manufacturer", "ManufacturerModelName", "MagneticFieldStrength")
# Where enhanced files keep each tag that tells two volumes of a series apart.
_CONTRAST_TAGS = (
    ("MREchoSequence", "EffectiveEchoTime"),
    ("MREchoSequence", "EchoTime"),
    ("MREchoSequence", "EchoNumbers"),
    ("MRDiffusionSequence", "DiffusionBValue"),
    ("FrameContentSequence", "TemporalPositionIndex"),
    ("FrameContentSequence", "TemporalPositionIdentifier"),
)


def parse(data: bytes, with_pixels: bool = True) -> pydicom.Dataset:
    stream = BytesIO(data)
    read_preamble(stream, force=True)
    meta = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        check_unpacked(stream.read(), zlib.decompressobj(-zlib.MAX_WBITS))
    dataset = pydicom.dcmread(BytesIO(data), force=True, stop_before_pixels=not with_pixels)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit = dataset.original_encoding[0]
        syntax = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def check_image(dataset: pydicom.Dataset) -> None:
    """Refuse a file that has no image, or too large a one."""
    if "Rows" not in dataset or "Columns" not in dataset:
        raise SlicewiseError("this DICOM file is cut short or holds no image")
    bytes_per_pixel = dataset.get("SamplesPerPixel", 1) * dataset.get("BitsAllocated", 8) // 8
    check_shape((dataset.Rows, dataset.Columns), bytes_per_pixel * frame_count(dataset))


def read_header(data: bytes) -> Header:
    dataset = parse(data)

    def text(name: str) -> str:
        return str(dataset.get(name) or "").strip()

    patient, study = text("PatientID"), text("StudyInstanceUID")
    descriptions = [text("SeriesDescription"), text("ProtocolName")]
    if left_out := _not_a_scan(dataset, descriptions[0] or descriptions[1]):
        return Header(patient, study, left_out)
    check_image(dataset)
    grid, mosaic = frame_grid(dataset, 0), is_mosaic(dataset)
    axes = None if grid.affine is None else (np.sign(grid.affine[:3, :2].round(1)) + 0).tolist()
    place = (corner_of(dataset, 0), text("SliceLocation"), text("InstanceNumber"))
    pixels, contrast = dataset.get("PixelData") or b"", contrast_of(dataset, 0)
    return Header(
        patient,
        study,
        series=text("SeriesInstanceUID"),
        alike=digest(str((patient, dataset.Rows, dataset.Columns, mosaic))),
        acquisition=digest(str((text("SeriesNumber"), descriptions, axes, contrast))),
        identity=digest(str((text("SOPInstanceUID"), place, contrast)), pixels),
        corner=place[0],
        place=str(place),
        shape=(dataset.Rows, dataset.Columns),
        frames=frame_count(dataset),
        mosaic=mosaic,
        secondary=text("SOPClassUID").startswith(uid.SecondaryCaptureImageStorage) and not place[0],
        descriptions=descriptions,
        contrast_agent=text("ContrastBolusAgent").lower() not in ("", "no", "none", "n"),
        scanner=[text(name) for name in _SCANNER_TAGS],
    )


def frame_count(dataset: pydicom.Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def is_mosaic(dataset: pydicom.Dataset) -> bool:
    """Whether the one frame is a sheet of tiles, as Siemens and UIH store a volume."""
    tiled = "MOSAIC" in _image_type(dataset) or _UIH_TILES in dataset
    return tiled and frame_count(dataset) == 1


def frame_value(dataset: pydicom.Dataset, frame: int, sequence: str, name: str) -> Any:
    """A tag that enhanced files keep per frame or for all frames, and classic ones at the top."""
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence") or ()
    shared = dataset.get("SharedFunctionalGroupsSequence") or ()
    for groups, index in ((per_frame, frame), (shared, 0)):
        if index < len(groups) and groups[index].get(sequence):
            return groups[index].get(sequence)[0].get(name)
    return dataset.get(name)


def contrast_of(dataset: pydicom.Dataset, frame: int) -> tuple[float, ...]:
    """A frame's echo, b-value and time point, as far as the standard's own tags give them."""
    values = (frame_value(dataset, frame, *tag) for tag in _CONTRAST_TAGS)
    return tuple(float(value) if isinstance(value, int | float) else 0 for value in values)


def corner_of(dataset: pydicom.Dataset, frame: int) -> list[float]:
    corner = frame_value(dataset, frame, "PlanePositionSequence", "ImagePositionPatient")
    return [round(float(x), 3) for x in corner] if corner and len(corner) == 3 else []


def frame_grid(dataset: pydicom.Dataset, frame: int) -> Grid:
    """A frame's grid as (column, row, 1), or as a picture's if it has no orientation."""
    pixel = frame_value(dataset, frame, "PixelMeasuresSequence", "PixelSpacing")
    thickness = frame_value(dataset, frame, "PixelMeasuresSequence", "SliceThickness")
    down, across = pixel if pixel and np.size(pixel) == 2 else (0, 0)
    spacing = tuple(abs(float(mm or 0)) or np.nan for mm in (across, down, thickness))
    picture = Grid((1, dataset.Rows, dataset.Columns), spacing=spacing[::-1], dicom=True)
    cosines = frame_value(dataset, frame, "PlaneOrientationSequence", "ImageOrientationPatient")
    if not cosines or len(cosines) != 6:
        return picture
    along_row, down_column = np.array(cosines, float).reshape(2, 3)
    axes = np.column_stack([along_row, down_column, np.cross(along_row, down_column)])
    if not abs(np.linalg.det(axes)) > 0:
        return picture
    affine, corner = np.eye(4), corner_of(dataset, frame)
    affine[:3, :3], affine[:3, 3] = axes * np.nan_to_num(spacing, nan=1), corner or 0
    shape = picture.shape[::-1]
    return replace(
        picture, shape=shape, affine=LPS_TO_RAS @ affine, spacing=spacing, placed=bool(corner)
    )


def _image_type(dataset: pydicom.Dataset) -> set[str]:
    types = dataset.get("ImageType") or ()
    return {str(word).upper() for word in ([types] if isinstance(types, str) else types)}


def _not_a_scan(dataset: pydicom.Dataset, description: str) -> str:
    """What the file is instead of a scan, as a plural noun, or ""."""
    kind = uid.UID(
        str(dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID"))
    )
    # A class that is neither the standard's nor Siemens' for raw data may be a cut one.
    is_known = kind.keyword.endswith("Storage") or kind == "1.3.12.2.1107.5.9.1"
    has_no_image = is_known and "Image" not in kind.keyword and "PixelData" not in dataset
    if has_no_image or dataset.get("Modality") in _NOT_SCANS:
        return "DICOM reports and other objects"
    if "LOCALIZER" in _image_type(dataset) or _LOCALISER.search(description.lower()):
        return "localisers"
    return "screen captures" if _CAPTURE_TYPES & _image_type(dataset) else ""
