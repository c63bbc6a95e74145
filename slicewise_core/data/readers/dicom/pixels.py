"""The values of a DICOM file's frames, compressed or not."""

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import get_frame
from pydicom.pixels import apply_color_lut, apply_modality_lut, pixel_array

from slicewise_core.data.options import Channel
from slicewise_core.data.readers.dicom.converter import unpack_mosaic
from slicewise_core.data.readers.dicom.tags import (
    check_image,
    frame_count,
    frame_grid,
    frame_value,
    is_mosaic,
    parse,
)
from slicewise_core.data.readers.geometry import Contents, Volume
from slicewise_core.data.readers.intensity import to_grey
from slicewise_core.errors import SlicewiseError

# pydicom's own plugin for these is under the GPL.
_DEEP_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)


def read_dicom(data: bytes, channel: Channel) -> Contents:
    """Each frame, in the modality's units and with bright meaning more; or a mosaic's volume."""
    dataset = parse(data)
    check_image(dataset)
    if dataset.get("Modality") == "SEG":
        raise SlicewiseError("DICOM segmentations are not read; export it as NIfTI or NRRD")
    if is_mosaic(dataset):
        return Contents.of(unpack_mosaic(dataset, _stored(dataset, 0)))

    def frame(number: int) -> Volume:
        values, grid = _values(dataset, number, channel)[None], frame_grid(dataset, number)
        return Volume(values if grid.affine is None else values.T, grid)

    return Contents(frame, frame_count(dataset))


def _values(dataset: pydicom.Dataset, frame: int, channel: Channel) -> np.ndarray:
    values, photometric = _stored(dataset, frame), dataset.get("PhotometricInterpretation")
    if photometric == "PALETTE COLOR":
        return to_grey(apply_color_lut(values, dataset), channel)
    if values.ndim == 3:
        return to_grey(values, channel)
    padding = _padding(dataset, values)
    if photometric == "MONOCHROME1":
        signed = dataset.get("PixelRepresentation") == 1
        values = ~values if signed else (2**dataset.BitsStored - 1) - values
    values = _rescale(values, dataset, frame)
    if padding is not None and padding.any():
        # NaN has no part in the intensity rule, and becomes the least value.
        return np.where(padding, np.float32("nan"), values)
    return values


def _stored(dataset: pydicom.Dataset, frame: int) -> np.ndarray:
    if dataset.file_meta.TransferSyntaxUID not in _DEEP_JPEG:
        return pixel_array(dataset, index=frame)
    import imagecodecs

    packed = get_frame(dataset.PixelData, frame, number_of_frames=frame_count(dataset))
    if b"\xff\xd9" not in packed[-16:]:
        raise SlicewiseError("its JPEG data is cut short")
    samples = dataset.get("SamplesPerPixel", 1)
    values = imagecodecs.jpeg_decode(packed)
    values = values.reshape(dataset.Rows, dataset.Columns, *[samples] * (samples > 1))
    if dataset.get("PixelRepresentation") != 1:
        return values
    spare = 8 * values.itemsize - dataset.BitsStored
    return (values << spare).view(f"i{values.itemsize}") >> spare


def _padding(dataset: pydicom.Dataset, stored: np.ndarray) -> np.ndarray | None:
    """Where the scanner filled the frame outside its field of view. A fill of 0 is background."""
    first = dataset.get("PixelPaddingValue")
    if not isinstance(first, int) or not first:
        return None
    # Files often give a signed value as unsigned, or the other way round.
    ends = np.array([first, dataset.get("PixelPaddingRangeLimit") or first]).astype(stored.dtype)
    return (stored >= ends.min()) & (stored <= ends.max())


def _rescale(values: np.ndarray, dataset: pydicom.Dataset, frame: int) -> np.ndarray:
    if dataset.get("ModalityLUTSequence"):
        return apply_modality_lut(values, dataset)
    slope, intercept = (
        frame_value(dataset, frame, "PixelValueTransformationSequence", name)
        for name in ("RescaleSlope", "RescaleIntercept")
    )
    slope, intercept = float(slope or 1), float(intercept or 0)
    return values if (slope, intercept) == (1, 0) else values * slope + intercept
