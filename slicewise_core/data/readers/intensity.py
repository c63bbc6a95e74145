"""The one rule each for colour, intensity and size, whatever the file's format."""

import numpy as np
from PIL import Image

from slicewise_core.data.options import Channel

COLOURS: tuple[Channel, ...] = ("red", "green", "blue")
CHANNEL_INDEX = {colour: index for index, colour in enumerate(COLOURS)}

_ONE_OUTLIER_IN = 1000
# Just over a half. Levels that fall on an exact tie would otherwise round up or down with the
# float error of a rescaling. The excess is less than the gap to any other 8-bit level.
_HALF = 0.500987
_LEVELS = np.arange(256)


def to_grey(colours: np.ndarray, channel: Channel) -> np.ndarray:
    """Reduce (..., 3 or 4) colours to their luma (ITU-R 601) or one channel. Alpha is ignored."""
    if channel != "luma":
        return colours[..., CHANNEL_INDEX[channel]]
    if colours.dtype == np.uint8:
        rows = colours.reshape(-1, *colours.shape[-2:])
        return np.asarray(Image.fromarray(rows).convert("L")).reshape(colours.shape[:-1])
    red, green, blue = (colours[..., index].astype(np.float64) for index in range(3))
    return green + 0.299 * (red - green) + 0.114 * (blue - green)  # Exact where all are equal.


def to_uint8(values: np.ndarray) -> np.ndarray:
    """Stretch a slice or a whole volume so that its 0.1 and 99.9 percentiles become 0 and 255.

    Both are values that occur in it, so that bit depth and linear rescaling change nothing.
    Where they are equal, the minimum and maximum serve. NaN, and a constant image, become 0.
    """
    if values.dtype == np.uint8:
        return _stretch_bytes(values)
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values.ravel()
    pixels = np.zeros(values.shape, np.uint8)
    if finite.size:
        low, high = _window(np.sort(finite)[_ranks(finite.size)])
        for index in np.ndindex(values.shape[:-2]):  # Slice by slice, to keep float64 small.
            pixels[index] = _stretch(values[index], low, high)
    return pixels


def to_raw(values: np.ndarray) -> np.ndarray:
    """The file's own values as float32, with its least value in place of NaN and infinity."""
    raw = values.astype(np.float32)
    finite = np.isfinite(raw)
    if not finite.all():
        raw[~finite] = raw[finite].min() if finite.any() else 0
    return raw


def resize(pixels: np.ndarray, size: int) -> np.ndarray:
    """Stretch an (H, W) uint8 or float32 slice to a square: bilinear, with antialiasing.

    A boolean mask takes its nearest pixels.
    """
    if pixels.shape == (size, size):
        return pixels
    method = Image.Resampling.NEAREST if pixels.dtype == bool else Image.Resampling.BILINEAR
    return np.asarray(Image.fromarray(pixels).resize((size, size), method))


def _ranks(count: int) -> list[int]:
    outliers = count // _ONE_OUTLIER_IN
    return [0, outliers, count - 1 - outliers, count - 1]


def _window(ranked: np.ndarray) -> tuple[float, float]:
    least, low, high, most = map(float, ranked)
    return (low, high) if low < high else (least, most)


def _stretch(values: np.ndarray, low: float, high: float) -> np.ndarray:
    if low == high:
        return np.zeros(values.shape, np.uint8)
    scaled = np.subtract(values, low, dtype=np.float64)
    scaled *= 255 / (high - low)
    scaled += _HALF
    return np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled).astype(np.uint8)


def _stretch_bytes(values: np.ndarray) -> np.ndarray:
    """The same rule by a histogram and a lookup table."""
    values = np.ascontiguousarray(values)
    image = Image.fromarray(values.reshape(-1, values.shape[-1]))
    low, high = _window(np.cumsum(image.histogram()).searchsorted(_ranks(values.size), "right"))
    if (low, high) == (0, 255):
        return values
    stretched = bytearray(values.data).translate(_stretch(_LEVELS, low, high).tobytes())
    return np.frombuffer(stretched, np.uint8).reshape(values.shape)
