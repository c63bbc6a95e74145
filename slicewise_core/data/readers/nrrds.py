"""Reading NRRD files with their data inside or beside them."""

import bz2
import zlib
from dataclasses import replace
from io import BytesIO

import nrrd
import numpy as np

from slicewise_core.data.options import Channel
from slicewise_core.data.readers.arrays import from_vectors
from slicewise_core.data.readers.geometry import LPS_TO_RAS, UNKNOWN_SPACING, Contents, Grid, Volume
from slicewise_core.data.readers.intensity import to_grey
from slicewise_core.data.readers.limits import MAX_HEADER_BYTES, check_shape, check_unpacked
from slicewise_core.errors import SlicewiseError

_SPATIAL_KINDS = ("domain", "space", "???", "none")
_COLOUR_KINDS = ("rgb-color", "rgba-color", "3-color", "4-color")
_RAS, _LAS = np.eye(4), np.diag([-1.0, 1.0, 1.0, 1.0])
_TO_RAS = {
    "ras": _RAS,
    "right-anterior-superior": _RAS,
    "las": _LAS,
    "left-anterior-superior": _LAS,
}


def data_file_of(data: bytes) -> str:
    """The name of the file that holds a `.nhdr` header's voxels, or ""."""
    header = nrrd.read_header(BytesIO(data))
    return header.get("data file") or header.get("datafile") or ""


def read_nrrd(data: bytes, channel: Channel, voxels: bytes | None = None) -> Contents:
    """A file that names no space is taken as LPS, as ITK takes it."""
    stream = BytesIO(data)
    header = nrrd.read_header(stream)
    if voxels is not None:
        header = {key: item for key, item in header.items() if key not in ("data file", "datafile")}
        data, stream = voxels, BytesIO(voxels)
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
    values = np.moveaxis(values, others[0], -1) if others else values[..., None]
    if len(spatial) == 2:
        values = values[:, :, None]
    grid = _grid(header, spatial, values.shape[:3])
    kind = kinds[others[0]] if others else ""
    if kind in _COLOUR_KINDS:
        return Contents.of(Volume(to_grey(values, channel), grid), colours=True)
    if kind == "vector":
        return from_vectors(values, grid, channel)
    contents = Contents.along_last_axis(values, grid)
    return replace(contents, kind="times") if kind == "time" else contents


def _grid(header: dict, spatial: list[int], shape: tuple[int, ...]) -> Grid:
    affine, placed = np.eye(4), "space directions" in header
    for column, axis in enumerate(spatial):
        if placed:
            vector = header["space directions"][axis][:3]
            affine[:3, column] = np.pad(vector, (0, 3 - len(vector)))
        elif "spacings" in header:
            affine[column, column] = np.nan_to_num(header["spacings"][axis], nan=1)
    if len(spatial) == 2:
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / np.linalg.norm(normal)
    origin = header.get("space origin", ())[:3]
    affine[: len(origin), 3] = origin
    grid = Grid.of(shape, _TO_RAS.get(header.get("space", "").lower(), LPS_TO_RAS) @ affine, placed)
    known = len(spatial) if placed or "spacings" in header else 0
    return replace(grid, spacing=(*grid.spacing[:known], *UNKNOWN_SPACING[known:]))
