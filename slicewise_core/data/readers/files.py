"""Reading a file's bytes, and handing them to the reader of its format."""

import stat
import threading
from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from slicewise_core.data.cache import digest
from slicewise_core.data.options import Channel
from slicewise_core.data.readers.formats import (
    UNREAD_SUFFIXES,
    Format,
    beside,
    format_of,
    is_gzip,
    suffix_of,
)
from slicewise_core.data.readers.geometry import Contents
from slicewise_core.data.readers.images import read_image
from slicewise_core.data.readers.limits import check_bytes, gunzip
from slicewise_core.errors import SlicewiseError

# For files whose first bytes tell nothing.
_FORMAT_BY_SUFFIX: dict[str, Format] = {
    ".mgh": "mgh",
    ".mgz": "mgh",
    ".mha": "metaimage",
    ".mhd": "metaimage",
    ".nii": "nifti",
}


class UnreadableFile(SlicewiseError):
    def __init__(self, file: str, reason: str) -> None:
        super().__init__(file, reason)
        self.file, self.reason = file, reason

    def __str__(self) -> str:
        return f"Cannot read {self.file}: {self.reason}."


class File(NamedTuple):
    """A file as it was when the source was opened. `partner` is the other half of a pair."""

    path: str
    digest: str
    size: int
    format: Format = "image"
    partner: str = ""


class Loaded(NamedTuple):
    """A file and its bytes. Of a pair, `data` is the header and `voxels` the rest."""

    file: File
    data: bytes
    voxels: bytes | None = None

    def unpacked(self) -> bytes:
        return gunzip(self.data) if is_gzip(self.data) else self.data


@contextmanager
def blaming(file: str) -> Iterator[None]:
    """Name `file` in whatever goes wrong. Decoders meet damage with every kind of exception."""
    try:
        yield
    except (UnreadableFile, ImportError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise UnreadableFile(file, "no such file") from error
    except SlicewiseError as error:
        raise UnreadableFile(file, str(error)) from error
    except Exception as error:
        cause = getattr(error, "strerror", None)
        detail = " ".join(str(error).split())[:160] or type(error).__name__
        raise UnreadableFile(file, cause or f"it is damaged or unsupported ({detail})") from error


def load(path: str) -> Loaded:
    """Read and hash a file, with the other half if it is one of a pair."""
    with blaming(path):
        file, suffix = Path(path), suffix_of(path)
        data = _bytes_of(file)
        if suffix == ".img" and (header := beside(file, ".hdr")):
            return _pair(path, "analyze", _bytes_of(header), data, header)
        kind = format_of(data) or _FORMAT_BY_SUFFIX.get(suffix)
        if not kind and suffix in UNREAD_SUFFIXES:
            raise SlicewiseError(
                f"{UNREAD_SUFFIXES[suffix]} files are not read; convert it to NIfTI or PNG"
            )
        if not kind and suffix == ".img":
            raise SlicewiseError("its .hdr file is missing")
        if partner := _data_file(file, kind, data):
            if not partner.is_file():
                raise SlicewiseError(f"its data file {partner.name} is missing")
            return _pair(path, kind or "image", data, _bytes_of(partner), partner)
    return Loaded(File(path, digest(data), len(data), kind or "image"), data)


def reload(file: File) -> Loaded:
    loaded = load(file.path)
    if loaded.file != file:
        raise UnreadableFile(file.path, "it changed during the run; run the command again")
    return loaded


def read(loaded: Loaded, channel: Channel) -> Contents:
    """Decode a file. A DICOM file gives its frames, each as a volume."""
    file, data, voxels = loaded
    with blaming(file.path):
        match file.format:
            case "dicom":
                from slicewise_core.data.readers.dicom.pixels import read_dicom

                return read_dicom(loaded.unpacked(), channel)
            case "nifti" | "analyze":
                from slicewise_core.data.readers.nifti import read_nifti

                return read_nifti(data, channel, voxels)
            case "mgh":
                from slicewise_core.data.readers.nifti import read_mgh

                return read_mgh(data, channel)
            case "nrrd":
                from slicewise_core.data.readers.nrrds import read_nrrd

                return read_nrrd(loaded.unpacked(), channel, voxels)
            case "metaimage":
                from slicewise_core.data.readers.metaimage import read_metaimage

                return read_metaimage(loaded.unpacked(), channel, voxels)
            case "numpy":
                from slicewise_core.data.readers.arrays import read_npy

                return read_npy(loaded.unpacked(), channel)
            case _:
                return read_image(loaded.unpacked(), channel)


class SharedContents:
    """Lets the volumes of one file share one decoding, in whichever threads they are read.

    Each thread holds on to the last file of several volumes that it asked for, and no other.
    """

    def __init__(self) -> None:
        self._open: MutableMapping[tuple[File, Channel], Contents] = WeakValueDictionary()
        self._turns: dict[File, threading.Lock] = defaultdict(threading.Lock)
        self._held = threading.local()

    def read(self, file: File, channel: Channel, loaded: Loaded | None = None) -> Contents:
        with self._turns[file]:
            contents = self._open.get((file, channel)) or read(loaded or reload(file), channel)
            if contents.count > 1:
                self._held.contents = self._open[file, channel] = contents
        return contents


def _bytes_of(file: Path) -> bytes:
    status = file.stat()
    if not stat.S_ISREG(status.st_mode):
        raise SlicewiseError("it is not a scan, nor a folder that holds one")
    if not status.st_size:
        raise SlicewiseError("the file is empty")
    check_bytes(status.st_size)
    return file.read_bytes()


def _pair(path: str, kind: Format, header: bytes, voxels: bytes, partner: Path) -> Loaded:
    file = File(path, digest(header, voxels), len(header) + len(voxels), kind, str(partner))
    return Loaded(file, header, voxels)


def _data_file(file: Path, kind: Format | None, data: bytes) -> Path | None:
    if kind == "analyze":
        return beside(file, ".img") or file.with_suffix(".img")
    if kind not in ("nrrd", "metaimage") or is_gzip(data):
        return None
    if kind == "nrrd":
        from slicewise_core.data.readers.nrrds import data_file_of
    else:
        from slicewise_core.data.readers.metaimage import data_file_of
    name = data_file_of(data)
    if name.startswith("LIST") or "%" in name:
        raise SlicewiseError("its data lies in several files; save it as one")
    # A header from elsewhere must not pull in whatever file it likes.
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise SlicewiseError(f"its data file {name} is outside its folder; move it there")
    return file.parent / name if name else None
