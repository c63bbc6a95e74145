"""Telling scans from other files, and one format from another."""

from pathlib import Path
from typing import Literal

Format = Literal["image", "dicom", "nifti", "nrrd"]

FORMAT_NAMES = "PNG, JPEG, TIFF, BMP, GIF, WebP, DICOM, NIfTI or NRRD"

_SCAN_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".tif", ".tiff", ".bmp", ".gif", ".webp"),
    *(".pgm", ".ppm", ".dcm", ".dicom", ".ima", ".nii", ".nii.gz", ".nrrd"),
)
_IMAGE_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*", b"GIF87a", b"GIF89a")
# DICOM without a preamble starts with a low-numbered tag of group 2 or 8.
_BARE_DICOM = tuple(bytes([group, 0, element, 0]) for group in (2, 8) for element in range(0x19))
_GZIP_MAGIC = b"\x1f\x8b"
_HEAD_BYTES = 348


def format_of(data: bytes) -> Format | None:
    """The format that a file's first bytes announce."""
    if data[128:132] == b"DICM" or data.startswith(_BARE_DICOM):
        return "dicom"
    if data.startswith(_IMAGE_MAGIC):
        return "image"
    if data.startswith(b"NRRD"):
        return "nrrd"
    if is_gzip(data) or data[344:348] == b"n+1\0" or data[4:8] == b"n+2\0":
        return "nifti"
    return None


def is_gzip(data: bytes) -> bool:
    return data.startswith(_GZIP_MAGIC)


def is_scan(folder: Path, name: str) -> bool:
    """Whether a file has a scan's suffix or, failing that, a scan's first bytes."""
    if name.lower().endswith(_SCAN_SUFFIXES):
        return True
    file = folder / name
    if name.upper() == "DICOMDIR" or not file.is_file():
        return False
    try:
        with file.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
    except OSError:
        return False
    return format_of(head) is not None and not is_gzip(head)


def without_suffix(name: str) -> str:
    """Drop a scan's suffix, and no other: dots are common in DICOM names."""
    lower = name.lower()
    if not lower.endswith(_SCAN_SUFFIXES):
        return name
    return name[: -len(".nii.gz")] if lower.endswith(".gz") else name.rpartition(".")[0]
