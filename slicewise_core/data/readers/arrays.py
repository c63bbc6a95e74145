"""Reading NumPy files, whose axes have no stated meaning."""

from io import BytesIO

import numpy as np
from numpy.lib import format as npy

from slicewise_core.data.options import Channel
from slicewise_core.data.readers.geometry import Contents, Grid, Volume
from slicewise_core.data.readers.intensity import to_grey
from slicewise_core.data.readers.limits import check_bytes, check_shape
from slicewise_core.errors import SlicewiseError


def read_npy(data: bytes, channel: Channel) -> Contents:
    """Read (H, W), (H, W, 3 or 4), (slices, H, W) or NIfTI's (x, y, z), or several volumes."""
    stream = BytesIO(data)
    first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    sides = [side for side in shape if side != 1]
    if dtype.kind not in "buif" or len(sides) not in (2, 3, 4):
        raise SlicewiseError(f"an array of {dtype} shaped {shape} is neither a slice nor a volume")
    check_shape(sorted(sides)[-3:])
    check_bytes(int(np.prod(sides, dtype=float)) * dtype.itemsize)
    values = np.load(BytesIO(data), allow_pickle=False).squeeze()
    if values.ndim == 2:
        return Contents.of(Volume.shown(values[None]))
    if values.ndim == 3 and values.shape[2] in (3, 4):
        return from_vectors(values[None], Grid((1, *values.shape[:2])), channel)
    if values.ndim == 3:
        values = values[..., None]
    elif values.shape[0] < values.shape[3]:
        values = np.moveaxis(values, 0, -1)
    # Slices are mostly square, and fewer than their sides are long.
    first, middle, last = values.shape[:3]
    slices_first = middle == last or (first != middle and first < last)
    grid = Grid(values.shape[:3], None if slices_first else np.eye(4))
    return Contents.along_last_axis(values, grid)


def from_vectors(values: np.ndarray, grid: Grid, channel: Channel) -> Contents:
    """Take a last axis of 3 or 4 as colours, unless it holds only the two values of a mask."""
    if values.shape[-1] in (3, 4) and not ((values == 0) | (values == values.max())).all():
        return Contents.of(Volume(to_grey(values, channel), grid), colours=True)
    return Contents.along_last_axis(values, grid)
