"""Reading picture files of any depth."""

import sys
import warnings
from io import BytesIO

import numpy as np
from PIL import Image, ImageFile, ImageOps

from slicewise_core.data.options import Channel
from slicewise_core.data.readers.formats import FORMAT_NAMES
from slicewise_core.data.readers.geometry import Contents, Volume
from slicewise_core.data.readers.intensity import to_grey
from slicewise_core.data.readers.limits import MAX_SLICE_PIXELS, check_shape
from slicewise_core.errors import SlicewiseError

# Commonest first. Pillow's other plugins stay out of it: one of them runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000")
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GREY_MODES = ("1", "L", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_SUBFILE_TYPE, _BITS, _PLANAR, _SAMPLE_FORMAT = 254, 258, 284, 339  # TIFF tags

# Our own limit is lower, and refuses these images by name.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_image(data: bytes, channel: Channel) -> Contents:
    """Decode an image, upright. The pages of a TIFF are the slices of a volume."""
    try:
        image = Image.open(BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise SlicewiseError(f"it is past the limit of {MAX_SLICE_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        if data.startswith(_TIFF_MAGIC):
            return _read_scientific_tiff(data, channel)
        raise SlicewiseError(f"it is not a readable {FORMAT_NAMES} file") from error
    check_shape(image.size)
    colours = image.mode not in (*_GREY_MODES, "LA")
    if image.format == "TIFF":
        if _pillow_misreads(image, data):
            return _read_scientific_tiff(data, channel)
        return Contents.of(Volume.shown(_read_pages(image, data, channel)), colours)
    lossy = image.format in ("JPEG", "MPO")
    return Contents.of(Volume.shown(_read_frame(image, data, channel)[None], lossy), colours)


def _pillow_misreads(image: ImageFile.ImageFile, data: bytes) -> bool:
    """It scrambles big-endian signed and float values, and 16-bit colour stored plane by plane."""
    tags = image.getexif()
    deep_planes = tags.get(_PLANAR) == 2 and np.max(tags.get(_BITS, 1)) > 8
    return (image.mode in ("I", "F") and data.startswith(b"MM")) or (
        image.mode in ("RGB", "RGBA") and bool(deep_planes)
    )


def _read_pages(image: ImageFile.ImageFile, data: bytes, channel: Channel) -> np.ndarray:
    size, count = image.size, getattr(image, "n_frames", 1)
    check_shape((count, *size))
    pages = []
    for index in range(count):
        image.seek(index)
        tags = image.getexif()
        if index and tags.get(_SUBFILE_TYPE, 0) & 1:  # A thumbnail.
            continue
        if image.size != size:
            raise SlicewiseError("its pages differ in size; save them as separate files")
        signed = tags.get(_SAMPLE_FORMAT) in (2, (2,))
        page = _read_frame(image, data, channel)
        # Pillow has only unsigned 8-bit and signed 32-bit integers.
        if (page.dtype, signed) in ((np.uint8, True), (np.int32, False)):
            page = page.view(np.int8 if signed else np.uint32)
        pages.append(page)
    return np.stack(pages)


def _read_frame(image: ImageFile.ImageFile, data: bytes, channel: Channel) -> np.ndarray:
    if image.mode in ("RGB", "RGBA") and ";16" in _raw_mode(image):
        return to_grey(_read_deep_colour(image, data), channel)
    if channel == "luma":
        image.draft("L", None)  # A JPEG stores its luma, so the colours need no decoding.
    upright: Image.Image = image
    ImageOps.exif_transpose(upright, in_place=True)
    if upright.mode in _GREY_MODES:
        return np.asarray(upright.convert("L") if upright.mode == "1" else upright)
    if upright.mode not in ("RGB", "RGBA"):
        upright = upright.convert("RGBA")
    if channel == "luma":
        return np.asarray(upright.convert("L"))
    return to_grey(np.asarray(upright), channel)


def _raw_mode(image: ImageFile.ImageFile) -> str:
    arguments = image.tile[0].args if image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _read_deep_colour(image: ImageFile.ImageFile, data: bytes) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour; told the other byte order, it keeps the low."""

    def decode(raw_mode: str) -> np.ndarray:
        again = Image.open(BytesIO(data), formats=_FORMATS)
        again.seek(image.tell())
        again.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if type(tile.args) is tuple else raw_mode)
            for tile in again.tile
        ]
        ImageOps.exif_transpose(again, in_place=True)
        return np.asarray(again).astype(np.uint16)

    stored = _raw_mode(image)
    if stored.startswith("LA"):  # Grey and alpha have four bytes a pixel, as RGBA does.
        four = decode("RGBA")
        return (four[..., :1] << 8 | four[..., 1:2]).repeat(3, axis=-1)
    return decode(stored) << 8 | decode(stored[:-1] + _OTHER_BYTE[stored[-1]])


def _read_scientific_tiff(data: bytes, channel: Channel) -> Contents:
    """The kinds that Pillow lacks, such as float64 and floating-point colour."""
    import tifffile

    with tifffile.TiffFile(BytesIO(data)) as tiff:
        series = tiff.series[0]
        check_shape(series.shape, series.dtype.itemsize)
        values = series.asarray(squeeze=True)
        colours = "S" in series.axes
        if colours:
            values = to_grey(np.moveaxis(values, series.axes.index("S"), -1), channel)
    return Contents.of(Volume.shown(values.reshape(-1, *values.shape[-2:])), colours)
