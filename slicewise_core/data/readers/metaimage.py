"""Reading ITK's MetaImage files: `.mha`, or `.mhd` with its data beside it."""

import math
import re
import tempfile
import zlib
from pathlib import Path

import numpy as np
import SimpleITK

from slicewise_core.data.options import Channel
from slicewise_core.data.readers.arrays import from_vectors
from slicewise_core.data.readers.geometry import LPS_TO_RAS, Contents, Grid
from slicewise_core.data.readers.limits import check_shape
from slicewise_core.errors import SlicewiseError

# The last line of a header.
_DATA_FILE = re.compile(
    rb"^[ \t]*ElementDataFile[ \t]*=[ \t]*(.*?)[ \t]*\r?(?:\n|\Z)", re.MULTILINE
)
_COMPRESSED = re.compile(rb"CompressedData\s*=\s*[Tt1]")


def data_file_of(data: bytes) -> str:
    """The name of the file that holds a `.mhd` header's voxels, or ""."""
    name = _last_line(data)[1].decode()
    return "" if name.upper() == "LOCAL" else name


def read_metaimage(data: bytes, channel: Channel, voxels: bytes | None = None) -> Contents:
    line = _last_line(data)
    header, voxels = data[: line.start()], data[line.end() :] if voxels is None else voxels
    # ITK reads only from disk. A copy is sure to be the content that was hashed.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "scan.mha")
        copy.write_bytes(header + b"ElementDataFile = LOCAL\n" + voxels)
        reader = SimpleITK.ImageFileReader()
        reader.SetImageIO("MetaImageIO")
        reader.SetFileName(str(copy))
        reader.ReadImageInformation()
        size, components = reader.GetSize(), reader.GetNumberOfComponents()
        check_shape(size[:3], 4 * components * math.prod(size[3:]))
        if _COMPRESSED.search(header):
            _check_complete(voxels, 8 * components * math.prod(size))
        image = reader.Execute()
    axes = min(len(size), 3)
    affine = np.eye(4)
    steps = np.reshape(image.GetDirection(), (len(size), -1)) * image.GetSpacing()
    affine[:axes, :axes], affine[:axes, 3] = steps[:axes, :axes], image.GetOrigin()[:axes]
    grid = Grid.of((*size, 1)[:3], LPS_TO_RAS @ affine)
    values = SimpleITK.GetArrayFromImage(image).reshape(-1, *grid.shape[::-1], components).T
    if components > 1:
        return from_vectors(np.moveaxis(values[..., 0], 0, -1), grid, channel)
    return Contents.along_last_axis(values[0], grid)


def _last_line(data: bytes) -> re.Match[bytes]:
    line = _DATA_FILE.search(data)
    if not line:
        raise SlicewiseError("it is not a MetaImage file")
    return line


def _check_complete(packed: bytes, most: int) -> None:
    """ITK fills what a cut stream lacks with whatever was in memory."""
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)
    unpacker.decompress(packed, most + 1)
    if not unpacker.eof:
        raise SlicewiseError("its compressed data is cut short, or longer than its header says")
