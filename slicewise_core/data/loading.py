"""Getting the pixels of a table's rows: from the cache if it has them, else from their files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from slicewise_core.data.cache import Cache
from slicewise_core.data.options import STANDARD_SIZE, View
from slicewise_core.data.readers.intensity import resize, to_raw
from slicewise_core.data.scans import ArrayScan, Decoded, FileScan
from slicewise_core.data.threads import map_ahead

Scan = FileScan | ArrayScan

_PIXELS_PER_JOB = 2**21
_LARGEST_THUMBNAIL = STANDARD_SIZE // 2


class Slice(NamedTuple):
    row: int
    pixels: np.ndarray
    mask: np.ndarray | None


def pixels_key(row_key: str, size: int | None, raw: bool = False) -> str:
    return f"{row_key}-{'raw' if raw else 'pixels'}-{size}"


class Loader:
    """Loads rows in one view. Fixed sizes are cached; a slice's own size is not."""

    def __init__(
        self, table: pd.DataFrame, scans: Sequence[Scan], cache: Cache | None, view: View
    ) -> None:
        self.scans, self.view = scans, view
        self.cache = cache if view.size else None
        self.keys: list[str] = table["key"].tolist()
        self.indices: list[int] = table["slice"].tolist()
        self.shapes = list(zip(table["height"].tolist(), table["width"].tolist(), strict=True))
        self.masked: list[bool] = ((table["mask"] != "") & view.masks).tolist()
        self.rows_of: dict[Scan, list[int]] = defaultdict(list)
        for row, scan in enumerate(scans):
            self.rows_of[scan].append(row)

    def stream_all(self) -> Iterator[Slice]:
        """In order at a fixed size; else scan by scan, so that each is decoded once."""
        by_scan = [row for rows in self.rows_of.values() for row in rows]
        return self.stream(range(len(self.keys)) if self.view.size else by_scan)

    def stream(self, rows: Sequence[int]) -> Iterator[Slice]:
        for slices in map_ahead(self._load, self._jobs(rows)):
            yield from slices

    def _jobs(self, rows: Sequence[int]) -> Iterator[list[int]]:
        """Runs of rows that end only between scans, so that a volume is decoded once."""
        job: list[int] = []
        pixels = 0
        for row in rows:
            if pixels >= _PIXELS_PER_JOB and self.scans[row] is not self.scans[job[-1]]:
                yield job
                job, pixels = [], 0
            job.append(row)
            height, width = self.shapes[row]
            size = self._stored_size(row)
            pixels += size * size if size else height * width
        if job:
            yield job

    def _stored_size(self, row: int) -> int | None:
        """Thumbnails are made from the standard size, so that they need no decoding."""
        size = self.view.size
        if size is None or size > _LARGEST_THUMBNAIL or self.view.raw:
            return size
        return size if self.shapes[row] == (size, size) else STANDARD_SIZE

    def _cache_keys(self, row: int) -> list[str]:
        keys = [pixels_key(self.keys[row], self._stored_size(row), self.view.raw)]
        return [*keys, f"{self.keys[row]}-mask-{self.view.size}"] if self.masked[row] else keys

    def _load(self, rows: list[int]) -> list[Slice]:
        keys = {row: self._cache_keys(row) for row in rows}
        every_key = [key for row_keys in keys.values() for key in row_keys]
        stored = self.cache.get_many(every_key) if self.cache else {}
        missing = {row for row in rows if not all(key in stored for key in keys[row])}
        new: dict[str, bytes] = {}
        for scan in dict.fromkeys(self.scans[row] for row in rows if row in missing):
            siblings = self.rows_of[scan]
            decoded = scan.decode(with_masks=any(self.masked[row] for row in siblings))
            # Later jobs find the rest of a volume in the cache, in whatever order they ask.
            for row in siblings:
                if row in missing or (self.cache and row not in keys):
                    encoded = self._encode(row, decoded)
                    new |= encoded
                    if row in missing:
                        stored |= encoded
            if self.cache and len(siblings) > 1:
                self.cache.put_many(new)
                new = {}
        if self.cache:
            self.cache.put_many(new)
        return [self._unpack(row, *(stored[key] for key in keys[row])) for row in rows]

    def _encode(self, row: int, decoded: Decoded) -> dict[str, bytes]:
        index = self.indices[row]
        pixels = to_raw(decoded.values[index]) if self.view.raw else decoded.pixels[index]
        parts = [_resized(pixels, self._stored_size(row))]
        if self.masked[row] and decoded.masks is not None:
            parts.append(np.packbits(_resized(decoded.masks[index], self.view.size)))
        return dict(zip(self._cache_keys(row), (part.tobytes() for part in parts), strict=True))

    def _unpack(self, row: int, data: bytes, bits: bytes | None = None) -> Slice:
        size = self._stored_size(row)
        pixels = np.frombuffer(data, np.float32 if self.view.raw else np.uint8)
        pixels = _resized(
            pixels.reshape((size, size) if size else self.shapes[row]), self.view.size
        )
        if bits is None:
            return Slice(row, pixels, None)
        mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=pixels.size).view(bool)
        return Slice(row, pixels, mask.reshape(pixels.shape))


def _resized(pixels: np.ndarray, size: int | None) -> np.ndarray:
    return resize(pixels, size) if size else pixels
