"""Reading NRRD files that hold their own data."""

import bz2
import zlib
from io import BytesIO

import nrrd
import numpy as np

from slicewise_core.data.options import Channel
from slicewise_core.data.readers.geometry import LPS_TO_RAS, Volume
from slicewise_core.data.readers.intensity import CHANNEL_INDEX, to_grey
from slicewise_core.data.readers.limits import MAX_HEADER_BYTES, check_shape, check_unpacked
from slicewise_core.errors import SlicewiseError

_SPATIAL_KINDS = ("domain", "space", "???", "none")
_COLOUR_KINDS = ("rgb-color", "rgba-color", "3-color", "4-color")
_RAS, _LAS = np.array([1.0, 1.0, 1.0]), np.array([-1.0, 1.0, 1.0])
_TO_RAS = {
    "ras": _RAS,
    "right-anterior-superior": _RAS,
    "las": _LAS,
    "left-anterior-superior": _LAS,
}


def read_nrrd(data: bytes, channel: Channel) -> Volume:
    """A file that names no space is taken as LPS, as ITK takes it."""
    stream = BytesIO(data)
    header = nrrd.read_header(stream)
    if "data file" in header or "datafile" in header:
        raise SlicewiseError("its data lies in another file; save it as one .nrrd file")
    check_shape(header["sizes"], 4)
    if header["encoding"].startswith(("gz", "bz")):
        gzipped = header["encoding"].startswith("gz")
        unpacker = zlib.decompressobj(zlib.MAX_WBITS | 16) if gzipped else bz2.BZ2Decompressor()
        most = 8 * int(np.prod(header["sizes"])) + MAX_HEADER_BYTES
        check_unpacked(data[stream.tell() :], unpacker, most)
    values = nrrd.read_data(header, stream)

    kinds = [kind.lower() for kind in header.get("kinds", ["domain"] * values.ndim)]
    others = [axis for axis, kind in enumerate(kinds) if kind not in _SPATIAL_KINDS]
    if not others and values.ndim == 4:
        others = [3]
    spatial = [axis for axis in range(values.ndim) if axis not in others]
    if len(others) > 1 or len(spatial) not in (2, 3):
        raise SlicewiseError("it is neither a slice nor a volume")
    if others:
        values = np.moveaxis(values, others[0], -1)
        kind, count = kinds[others[0]], values.shape[-1]
        if kind in _COLOUR_KINDS or (kind == "vector" and count in (3, 4)):
            values = to_grey(values, channel)
        else:
            values = values[..., min(CHANNEL_INDEX.get(channel, 0), count - 1)]

    directions = np.eye(3)
    for row, axis in enumerate(spatial if "space directions" in header else ()):
        vector = header["space directions"][axis][:3]
        directions[row] = np.pad(vector, (0, 3 - len(vector)))
    if len(spatial) == 2:
        values, directions[2] = values[..., None], np.cross(directions[0], directions[1])
    return Volume(values, directions * _TO_RAS.get(header.get("space", "").lower(), LPS_TO_RAS))
