"""Reading NIfTI-1 and NIfTI-2 files, gzipped or not."""

import gzip
from io import BytesIO

import nibabel
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from slicewise_core.data.options import Channel
from slicewise_core.data.readers.formats import is_gzip
from slicewise_core.data.readers.geometry import Volume
from slicewise_core.data.readers.intensity import CHANNEL_INDEX, to_grey
from slicewise_core.data.readers.limits import MAX_HEADER_BYTES, check_bytes, check_shape
from slicewise_core.errors import SlicewiseError


def read_nifti(data: bytes, channel: Channel) -> Volume:
    """Of several volumes in one file, take the first, or the one that `channel` counts."""
    stream = gzip.GzipFile(fileobj=BytesIO(data)) if is_gzip(data) else BytesIO(data)
    kind = nibabel.Nifti2Header if stream.read(8)[4:] == b"n+2\0" else nibabel.Nifti1Header
    stream.seek(0)
    header = kind(stream.read(kind.sizeof_hdr), check=False)  # Extensions stay unread.
    if header["magic"].item() != kind.single_magic:
        raise SlicewiseError("it is not a NIfTI file")
    shape = header.get_data_shape()
    sides = (*shape, 1, 1)[:3]
    check_shape(sides, header.get_data_dtype().itemsize)
    check_bytes(header.get_data_offset(), MAX_HEADER_BYTES)
    header.set_data_offset(max(header.get_data_offset(), kind.single_vox_offset))
    if not header["pixdim"][0]:  # The standard reads this handedness as 1.
        header["pixdim"][0] = 1

    count = int(np.prod(shape[3:]))
    proxy = nibabel.arrayproxy.ArrayProxy(stream, header, mmap=False).reshape((*sides, count))
    values = proxy[..., min(CHANNEL_INDEX.get(channel, 0), count - 1)]
    if count == 1 and is_gzip(data):
        stream.read(1)  # At its end, gzip compares the checksum.
    if values.dtype.names:
        values = to_grey(structured_to_unstructured(values), channel)
    elif values.dtype.kind == "c":
        values = np.abs(values)

    affine = header.get_best_affine()
    unplaced = not (header["sform_code"] or header["qform_code"])
    if sides[2] == 1 and (unplaced or (len(shape) == 2 and np.array_equal(affine, np.eye(4)))):
        return Volume(values[None, ..., 0])  # A bare array of rows and columns.
    return Volume(values, affine[:3, :3].T)
