"""Telling scans from other files, and one format from another."""

import zlib
from pathlib import Path
from typing import Literal

Format = Literal["image", "dicom", "nifti", "analyze", "mgh", "nrrd", "metaimage", "numpy"]

FORMAT_NAMES = (
    "PNG, JPEG, TIFF, BMP, GIF, WebP, DICOM, NIfTI, Analyze, MGH, NRRD, MetaImage or NumPy"
)

_READ_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".tif", ".tiff", ".bmp", ".gif", ".webp"),
    *(".pgm", ".ppm", ".dcm", ".dicom", ".ima", ".nii", ".hdr", ".img", ".mgh", ".mgz"),
    *(".nrrd", ".nhdr", ".mha", ".mhd", ".npy"),
)
# These are listed too, so that they are named as unreadable and not passed over.
UNREAD_SUFFIXES = {
    ".mnc": "MINC",
    ".par": "Philips PAR/REC",
    ".head": "AFNI",
    ".mif": "MRtrix",
    ".gipl": "GIPL",
    ".heic": "HEIC",
    ".avif": "AVIF",
    ".jxl": "JPEG XL",
}
# These may hold scans, but as often a model or a table.
CONTAINER_SUFFIXES = (".h5", ".hdf5", ".mat", ".npz", ".vtk", ".vti", ".raw", ".zraw")
_SUFFIXES = tuple(
    suffix + gz
    for suffix in (*_READ_SUFFIXES, *UNREAD_SUFFIXES, *CONTAINER_SUFFIXES)
    for gz in ("", ".gz")
)
_IMAGE_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*", b"GIF87a", b"GIF89a")
# DICOM without a preamble starts with a low-numbered tag of group 2 or 8.
_BARE_DICOM = tuple(bytes([group, 0, element, 0]) for group in (2, 8) for element in range(0x19))
_ANALYZE_SIZE = ((348).to_bytes(4, "little"), (348).to_bytes(4, "big"))
_GZIP_MAGIC = b"\x1f\x8b"
_HEAD_BYTES = 348
_PACKED_HEAD_BYTES = 4096


def format_of(data: bytes) -> Format | None:
    """The format that a file's first bytes announce, gzipped or not."""
    if is_gzip(data):
        try:
            data = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(
                data[:_PACKED_HEAD_BYTES], _HEAD_BYTES
            )
        except zlib.error:
            return None
    if data[128:132] == b"DICM" or data.startswith(_BARE_DICOM):
        return "dicom"
    if data.startswith(_IMAGE_MAGIC):
        return "image"
    if data.startswith(b"NRRD"):
        return "nrrd"
    if data.startswith(b"\x93NUMPY"):
        return "numpy"
    if data.startswith((b"ObjectType", b"NDims")):
        return "metaimage"
    if data[344:348] == b"n+1\0" or data[4:8] == b"n+2\0":
        return "nifti"
    if data.startswith(_ANALYZE_SIZE) or data[4:8] == b"ni2\0":
        return "analyze"
    return None


def is_gzip(data: bytes) -> bool:
    return data.startswith(_GZIP_MAGIC)


def is_scan(folder: Path, name: str) -> bool:
    """Whether a file has a scan's suffix or, failing that, a scan's first bytes.

    Of a header and its data file, such as `.hdr` and `.img`, only the header counts.
    """
    if suffix := suffix_of(name):
        return not _accompanies_a_header(folder, name, suffix)
    file = folder / name
    if name.upper() == "DICOMDIR" or not file.is_file():
        return False
    try:
        with file.open("rb") as stream:
            head = stream.read(_PACKED_HEAD_BYTES)
    except OSError:
        return False
    return format_of(head) is not None


def suffix_of(name: str) -> str:
    """A scan's suffix in lower case and without `.gz`, or "" if the name has none."""
    lower = name.lower()
    return "." + lower.removesuffix(".gz").rpartition(".")[2] if lower.endswith(_SUFFIXES) else ""


def without_suffix(name: str) -> str:
    """Drop a scan's suffix, and no other: dots are common in DICOM names."""
    suffix = suffix_of(name)
    return name[: name.lower().rindex(suffix)] if suffix else name


def beside(file: Path, suffix: str) -> Path | None:
    """The file of the same name with another suffix, in either case, gzipped or not."""
    stem = without_suffix(file.name)
    endings = (case + gz for case in (suffix, suffix.upper()) for gz in ("", ".gz"))
    return next(filter(Path.is_file, (file.with_name(stem + end) for end in endings)), None)


def _accompanies_a_header(folder: Path, name: str, suffix: str) -> bool:
    if suffix == ".img":
        return beside(folder / name, ".hdr") is not None
    if suffix in (".raw", ".zraw"):
        return any(beside(folder / name, header) for header in (".mhd", ".nhdr"))
    # SPM and FSL keep transforms in .mat files, which are far smaller than any scan.
    return suffix == ".mat" and _is_tiny(folder / name)


def _is_tiny(file: Path) -> bool:
    return file.is_file() and file.stat().st_size < _PACKED_HEAD_BYTES
