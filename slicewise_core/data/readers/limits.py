"""How large an input may be. Headers are checked, so a refusal comes before any unpacking."""

import gzip
import math
from collections.abc import Sequence
from io import BytesIO
from typing import Any

from slicewise_core.errors import SlicewiseError

MAX_SLICE_PIXELS = 6000 * 6000
MAX_VOLUME_SIDE = 6000
MAX_VOXELS = 512 * 512 * 1024
MAX_BYTES = 2**30
MAX_HEADER_BYTES = 2**24
MAX_MANIFEST_BYTES = 2**28

_UNPACK_STEP = 2**24


def check_shape(shape: Sequence[int], bytes_per_value: int = 1) -> None:
    """Refuse a slice or a volume that is too large. Axes of length 1 do not count."""
    sides = [int(side) for side in shape if side != 1]
    count, described = math.prod(sides), " × ".join(map(str, sides))
    if min(sides, default=1) < 1:
        raise SlicewiseError("it holds no pixels")
    if len(sides) <= 2 and count > MAX_SLICE_PIXELS:
        raise SlicewiseError(f"{described} is past the limit of {MAX_SLICE_PIXELS:,} pixels")
    if len(sides) > 2 and (count > MAX_VOXELS or max(sides) > MAX_VOLUME_SIDE):
        raise SlicewiseError(
            f"{described} is past the limit of {MAX_VOXELS:,} voxels and {MAX_VOLUME_SIDE:,} a side"
        )
    check_bytes(count * bytes_per_value)


def check_bytes(count: int, limit: int = MAX_BYTES) -> None:
    if count > limit:
        raise SlicewiseError(f"its content is past the limit of {limit // 2**20:,} MiB")


def gunzip(packed: bytes) -> bytes:
    """Unpack a gzipped file, but no more of it than the limit."""
    stream, parts = gzip.GzipFile(fileobj=BytesIO(packed)), []
    while part := stream.read(_UNPACK_STEP):
        parts.append(part)
        check_bytes((len(parts) - 1) * _UNPACK_STEP + len(part))
    return b"".join(parts)


def check_unpacked(packed: bytes, unpacker: Any, limit: int = MAX_BYTES) -> None:
    """Count what a zlib or bz2 `unpacker` gives, for libraries that would unpack it all at once."""
    total = 0
    while not unpacker.eof and (count := len(unpacker.decompress(packed, _UNPACK_STEP))):
        total += count
        check_bytes(total, min(limit, MAX_BYTES))
        packed = getattr(unpacker, "unconsumed_tail", b"")
