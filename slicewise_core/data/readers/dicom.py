"""Reading DICOM files: single or multi-frame, compressed or not."""

import warnings
import zlib
from io import BytesIO
from typing import Any

import numpy as np
import pydicom
from pydicom.filereader import read_dataset, read_preamble
from pydicom.pixels import apply_color_lut, apply_modality_lut, pixel_array
from pydicom.uid import (
    DeflatedExplicitVRLittleEndian,
    ExplicitVRLittleEndian,
    ImplicitVRLittleEndian,
)

from slicewise_core.data.cache import digest
from slicewise_core.data.options import Channel
from slicewise_core.data.readers.geometry import LPS_TO_RAS, Volume, nearest_axes
from slicewise_core.data.readers.intensity import to_grey
from slicewise_core.data.readers.limits import check_shape, check_unpacked
from slicewise_core.data.readers.series import Header
from slicewise_core.errors import SlicewiseError

# Scanners bend the standard in tags that we do not use, and pydicom says so for every file.
warnings.filterwarnings("ignore", module=r"pydicom\.valuerep")


def read_header(data: bytes) -> Header:
    dataset = _parse(data)
    directions = _directions(dataset)
    patient = str(dataset.get("PatientID") or "").strip()
    series = ""
    if dataset.get("SeriesInstanceUID") and _frame_count(dataset) == 1:
        axes = None if directions is None else np.round(directions).astype(int).tolist()
        shared = (dataset.SeriesInstanceUID, patient, dataset.Rows, dataset.Columns, axes)
        series = digest(*map(str, shared))
    position, instance = _position(dataset, 0, directions), int(dataset.get("InstanceNumber") or 0)
    return Header(patient, series, position, instance, dataset.Rows, dataset.Columns)


def read_dicom(data: bytes, channel: Channel) -> Volume:
    """The frames in order of position, in the modality's units, and with bright meaning more."""
    dataset = _parse(data)
    count, directions = _frame_count(dataset), _directions(dataset)
    stored = pixel_array(dataset)
    if dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        stored = to_grey(apply_color_lut(stored, dataset), channel)
    elif dataset.get("SamplesPerPixel", 1) > 1:
        stored = to_grey(stored, channel)
    frames = stored.reshape(-1, dataset.Rows, dataset.Columns)
    if dataset.get("PhotometricInterpretation") == "MONOCHROME1":
        signed = dataset.get("PixelRepresentation") == 1
        frames = ~frames if signed else (2**dataset.BitsStored - 1) - frames
    order = sorted(range(count), key=lambda frame: _position(dataset, frame, directions))
    values = np.stack([_rescale(frames[frame], dataset, frame) for frame in order])
    return Volume(values, directions, in_files=True)


def _parse(data: bytes) -> pydicom.Dataset:
    stream = BytesIO(data)
    read_preamble(stream, force=True)
    meta = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == DeflatedExplicitVRLittleEndian:
        check_unpacked(stream.read(), zlib.decompressobj(-zlib.MAX_WBITS))
    dataset = pydicom.dcmread(BytesIO(data), force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit = dataset.original_encoding[0]
        syntax = ImplicitVRLittleEndian if implicit else ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    if "Rows" not in dataset or "Columns" not in dataset:
        raise SlicewiseError("this DICOM file is cut short or holds no image")
    bytes_per_pixel = dataset.get("SamplesPerPixel", 1) * dataset.get("BitsAllocated", 8) // 8
    check_shape((_frame_count(dataset), dataset.Rows, dataset.Columns), bytes_per_pixel)
    return dataset


def _frame_count(dataset: pydicom.Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def _frame_value(dataset: pydicom.Dataset, frame: int, sequence: str, name: str) -> Any:
    """A tag that enhanced files keep per frame or for all frames, and classic ones at the top."""
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence") or ()
    shared = dataset.get("SharedFunctionalGroupsSequence") or ()
    for groups, index in ((per_frame, frame), (shared, 0)):
        if index < len(groups) and groups[index].get(sequence):
            return groups[index].get(sequence)[0].get(name)
    return dataset.get(name)


def _directions(dataset: pydicom.Dataset) -> np.ndarray | None:
    cosines = _frame_value(dataset, 0, "PlaneOrientationSequence", "ImageOrientationPatient")
    if not cosines or len(cosines) != 6:
        return None
    along_row, down_column = np.array(cosines, float).reshape(2, 3) * LPS_TO_RAS
    directions = np.array([np.cross(along_row, down_column), down_column, along_row])
    if not abs(np.linalg.det(directions)) > 0:
        return None
    # Slices are put in the order of this normal, so that `Volume.cut` keeps their order.
    directions[0] *= np.sign(directions[0, nearest_axes(directions)[0]])
    return directions


def _position(dataset: pydicom.Dataset, frame: int, directions: np.ndarray | None) -> float:
    corner = _frame_value(dataset, frame, "PlanePositionSequence", "ImagePositionPatient")
    if directions is None or not corner or len(corner) != 3:
        return float(dataset.get("SliceLocation") or 0)
    return round(float(np.array(corner, float) * LPS_TO_RAS @ directions[0]), 2)


def _rescale(values: np.ndarray, dataset: pydicom.Dataset, frame: int) -> np.ndarray:
    if dataset.get("ModalityLUTSequence"):
        return apply_modality_lut(values, dataset)
    slope, intercept = (
        _frame_value(dataset, frame, "PixelValueTransformationSequence", name)
        for name in ("RescaleSlope", "RescaleIntercept")
    )
    slope, intercept = float(slope or 1), float(intercept or 0)
    return values if (slope, intercept) == (1, 0) else values * slope + intercept
