"""Reading what nibabel knows: NIfTI-1 and -2, Analyze pairs and FreeSurfer's MGH."""

import gzip
import math
from io import BytesIO
from typing import Any

import nibabel
import numpy as np
from nibabel.freesurfer.mghformat import MGHHeader
from nibabel.volumeutils import apply_read_scaling
from numpy.lib.recfunctions import structured_to_unstructured

from slicewise_core.data.options import Channel
from slicewise_core.data.readers.formats import is_gzip
from slicewise_core.data.readers.geometry import Contents, Grid, Kind, Volume
from slicewise_core.data.readers.intensity import to_grey
from slicewise_core.data.readers.limits import MAX_HEADER_BYTES, check_bytes, check_shape
from slicewise_core.errors import SlicewiseError

_MILLIMETRES_IN = {1: 1000, 3: 0.001}  # By NIfTI's codes for metres and microns.
_SPACE_UNIT_BITS, _TIME_UNIT_BITS = 0o07, 0o70


def read_nifti(data: bytes, channel: Channel, voxels: bytes | None = None) -> Contents:
    """Read a `.nii` file, or a `.hdr` file whose `.img` file holds `voxels`."""
    start = _stream(data).read(nibabel.Nifti2Header.sizeof_hdr)  # Extensions stay unread.
    header: Any
    if start[4:8] in (b"n+2\0", b"ni2\0"):
        header = nibabel.Nifti2Header(start, check=False)
    elif start[344:348] in (b"n+1\0", b"ni1\0"):
        header = nibabel.Nifti1Header(start[:348], check=False)
    elif voxels is not None:
        header = nibabel.Spm2AnalyzeHeader(start[:348], check=False)
        return _contents(header, voxels, header.get_best_affine(), channel, placed=False)
    else:
        raise SlicewiseError("it is not a NIfTI file")

    if voxels is None:
        header.set_data_offset(max(header.get_data_offset(), header.single_vox_offset))
    if not header["pixdim"][0]:  # The standard reads this handedness as 1.
        header["pixdim"][0] = 1
    header["pixdim"][1:4][header["pixdim"][1:4] == 0] = 1
    units, affine = int(header["xyzt_units"]), header.get_best_affine()
    placed = bool(header["sform_code"] or header["qform_code"])
    shape = header.get_data_shape()
    flat = (*shape, 1, 1)[2] == 1
    bare = flat and (not placed or (len(shape) == 2 and np.array_equal(affine, np.eye(4))))
    if flat and not affine[:3, 2].any():
        affine[:3, 2] = np.cross(affine[:3, 0], affine[:3, 1])
    if not abs(np.linalg.det(affine)) > 0:
        affine, placed = header.get_base_affine(), False
    affine[:3] *= _MILLIMETRES_IN.get(units & _SPACE_UNIT_BITS, 1)
    kind: Kind = "times" if units & _TIME_UNIT_BITS and len(shape) == 4 else "other"
    stored = data if voxels is None else voxels
    return _contents(header, stored, None if bare else affine, channel, placed, kind)


def read_mgh(data: bytes, channel: Channel) -> Contents:
    header = MGHHeader(_stream(data).read(MGHHeader.template_dtype.itemsize), check=False)
    if header["version"] != 1:
        raise SlicewiseError("it is not an MGH file")
    if not header["goodRASFlag"]:
        raise SlicewiseError("its header gives no orientation")
    return _contents(header, data, header.get_affine(), channel, placed=True)


def _stream(data: bytes) -> Any:
    return gzip.GzipFile(fileobj=BytesIO(data)) if is_gzip(data) else BytesIO(data)


def _contents(
    header: Any,
    data: bytes,
    affine: np.ndarray | None,
    channel: Channel,
    placed: bool,
    kind: Kind = "other",
) -> Contents:
    """With no `affine`, the file is a bare array of rows and columns."""
    shape, dtype = [int(side) for side in header.get_data_shape()], header.get_data_dtype()
    sides, count = (*shape, 1, 1)[:3], math.prod(shape[3:])
    check_shape(sides, dtype.itemsize * count)
    check_bytes(header.get_data_offset(), MAX_HEADER_BYTES)
    # An Analyze header has no magic that rules out a gzip signature in raw voxels.
    stream = BytesIO(data) if len(data) == math.prod(shape) * dtype.itemsize else _stream(data)
    proxy = nibabel.arrayproxy.ArrayProxy(stream, header, mmap=False).reshape((*sides, count))
    stored = proxy.get_unscaled()
    stream.read(MAX_HEADER_BYTES)  # At its end, gzip compares the checksum.
    slope, intercept = np.float64(proxy.slope), np.float64(proxy.inter)
    grid = None if affine is None else Grid.of(sides, affine, placed)

    def volume(number: int) -> Volume:
        values = stored[..., number]
        if dtype.names:
            values = to_grey(structured_to_unstructured(values), channel)
        else:
            values = apply_read_scaling(values, slope, intercept)
        values = np.abs(values) if dtype.kind == "c" else values
        return Volume(values, grid) if grid else Volume.shown(values[None, ..., 0])

    return Contents(volume, count, "colours" if dtype.names and count == 1 else kind)
