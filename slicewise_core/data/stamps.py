"""Recognising a file that has not changed, without reading it."""

import json
import os
import time
from collections.abc import Iterable
from pathlib import Path

from slicewise_core.data.cache import Cache, digest
from slicewise_core.data.readers.files import File
from slicewise_core.data.readers.formats import suffix_of
from slicewise_core.data.scans import READER_VERSION

# A second edit within one tick of the file system's clock would leave the stamp as it is.
_SETTLED_NS = 2 * 10**9
# FAT and some network drives count time in such steps, and keep no time of the last change.
_COARSE_NS = 10**7


class Stamps:
    """What the cache knows of some files, by their place, size and time of last change.

    The system sets that time on every write, and no program can set it back. A file is read anew
    wherever there is no such time to go by.

    Args:
        paths: The files. Make this before reading them, so that a later edit changes the stamp.
        cache: Where they are remembered.

    Attributes:
        known: Those that are as they were when last read, by path.
    """

    def __init__(self, paths: Iterable[str], cache: Cache) -> None:
        self._keys = {path: key for path in paths if cache.limit and (key := _stamp(path))}
        stored = cache.get_many(list(self._keys.values()))
        self.known = {
            path: File(path, *json.loads(stored[key]))
            for path, key in self._keys.items()
            if key in stored
        }

    def entries(self, files: Iterable[File]) -> dict[str, bytes]:
        """The cache entries that let a later run know these files, which have just been read."""
        return {
            self._keys[file.path]: json.dumps(file[1:]).encode()
            for file in files
            if file.path in self._keys and not file.partner
        }


def _stamp(path: str) -> str | None:
    # Windows gives the time of creation instead, and what an .img is depends on its neighbours.
    if os.name != "posix" or suffix_of(path) == ".img":
        return None
    try:
        if not Path(path).is_file():
            return None
        with Path(path).open("rb", buffering=0) as file:  # NFS asks its server only on opening.
            status = os.fstat(file.fileno())
    except (OSError, ValueError):
        return None
    changed = status.st_ctime_ns
    if time.time_ns() - changed < _SETTLED_NS or not changed % _COARSE_NS:
        return None
    facts = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed
    return digest(READER_VERSION, "stamp", path, str(facts))
