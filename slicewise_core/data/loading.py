"""Getting the pixels of a table's rows: from the cache if it has them, else from their files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from slicewise_core.data.cache import Cache
from slicewise_core.data.options import STANDARD_SIZE, View
from slicewise_core.data.readers.files import SharedContents
from slicewise_core.data.readers.intensity import resize, to_raw
from slicewise_core.data.scans import Scan, Study, row_key
from slicewise_core.data.threads import map_ahead

# How much of the cache one set's pixels may fill. A set that pushed out its own first rows would
# find none of them there on its next pass, and no features either.
SHARE_FOR_PIXELS = 0.7

_PIXELS_PER_JOB = 2**21
_LARGEST_THUMBNAIL = STANDARD_SIZE // 2


class Slice(NamedTuple):
    """A row's position, its (C, H, W) pixels and its (H, W) mask. A volume's have a depth too."""

    row: int
    pixels: np.ndarray
    mask: np.ndarray | None


class _Layer(NamedTuple):
    """A scan's `pixels`, `raw` values or `mask`, at the size at which they are stored."""

    scan: Scan
    form: str
    size: int | None

    def key(self, index: int) -> str:
        return pixels_key(row_key(self.scan.key, index), self.size, self.form)


def pixels_key(row_key: str, size: int | None, form: str = "pixels") -> str:
    return f"{row_key}-{form}-{size}"


class Loader:
    """Loads rows in one view. Fixed sizes are cached; a slice's own size is not.

    Args:
        studies: Each row's study.
        indices: Each row's slice of it.
        cache: Where pixels are kept.
        view: The form in which they are wanted.
    """

    def __init__(
        self, studies: Sequence[Study], indices: list[int], cache: Cache | None, view: View
    ) -> None:
        self.studies, self.indices, self.view = studies, indices, view
        self.cache = cache if view.size else None
        self.rows_of: dict[Study, list[int]] = defaultdict(list)
        for row, study in enumerate(studies):
            self.rows_of[study].append(row)
        self._kept: set[Study] = set()
        room = self.cache.limit * SHARE_FOR_PIXELS if self.cache else 0
        for study, rows in self.rows_of.items():
            room -= len(rows) * self._pixels_in(study) * (4 if view.raw else 1)
            if room < 0:
                break
            self._kept.add(study)

    def stream_all(self) -> Iterator[Slice]:
        """In order at a fixed size; else study by study, so that each is decoded once."""
        by_study = [row for rows in self.rows_of.values() for row in rows]
        return self.stream(range(len(self.studies)) if self.view.size else by_study)

    def stream(self, rows: Sequence[int]) -> Iterator[Slice]:
        for slices in map_ahead(partial(self._load, SharedContents()), self._jobs(rows)):
            yield from slices

    def _jobs(self, rows: Sequence[int]) -> Iterator[list[int]]:
        """Runs of rows that end only between studies, so that a volume is decoded once."""
        job: list[int] = []
        pixels = 0
        for row in rows:
            if pixels >= _PIXELS_PER_JOB and self.studies[row] is not self.studies[job[-1]]:
                yield job
                job, pixels = [], 0
            job.append(row)
            pixels += self._pixels_in(self.studies[row])
        if job:
            yield job

    def _pixels_in(self, study: Study) -> int:
        height, width = self._stored_shape(study)
        return len(study.channels) * height * width

    def _stored_size(self, study: Study) -> int | None:
        """Thumbnails are made from the standard size, so that they need no decoding."""
        size = self.view.size
        if size is None or size > _LARGEST_THUMBNAIL or self.view.raw:
            return size
        return size if study.grid.shape[1:] == (size, size) else STANDARD_SIZE

    def _stored_shape(self, study: Study) -> tuple[int, ...]:
        size = self._stored_size(study)
        return (size, size) if size else study.grid.shape[1:]

    def _layers(self, study: Study) -> list[_Layer]:
        form, size = "raw" if self.view.raw else "pixels", self._stored_size(study)
        masked = study.masked if self.view.masks else ()
        return [
            *(_Layer(scan, form, size) for scan in study.channels if scan),
            *(_Layer(scan, "mask", self.view.size) for scan in masked),
        ]

    def _load(self, shared: SharedContents, rows: list[int]) -> list[Slice]:
        layers = {study: self._layers(study) for study in (self.studies[row] for row in rows)}
        keys = {row: [x.key(self.indices[row]) for x in layers[self.studies[row]]] for row in rows}
        every_key = [key for row_keys in keys.values() for key in row_keys]
        stored = self.cache.get_many(every_key) if self.cache else {}
        new: dict[str, bytes] = {}
        wanted = set(every_key)
        for row in rows:
            study = self.studies[row]
            pairs = zip(layers[study], keys[row], strict=True)
            if not (missing := [layer for layer, key in pairs if key not in stored]):
                continue
            # Later jobs find the rest of a volume in the cache, in whatever order they ask.
            siblings = [r for r in self.rows_of[study] if study in self._kept or r in keys]
            encoded = _encode(missing, {self.indices[r] for r in siblings}, shared)
            stored |= {key: encoded[key] for key in wanted.intersection(encoded)}
            if self.cache and study in self._kept:
                new |= encoded
                if len(siblings) > 1:
                    self.cache.put_many(new)
                    new = {}
        if self.cache:
            self.cache.put_many(new)
        return [self._unpack(row, [stored[key] for key in keys[row]]) for row in rows]

    def _unpack(self, row: int, stored: list[bytes]) -> Slice:
        study, parts = self.studies[row], iter(stored)
        shape, dtype = self._stored_shape(study), np.float32 if self.view.raw else np.uint8
        channels = [
            np.frombuffer(next(parts), dtype).reshape(shape) if scan else np.zeros(shape, dtype)
            for scan in study.channels
        ]
        channels = [_resized(channel, self.view.size) for channel in channels]
        pixels = np.stack(channels) if channels[1:] else channels[0][None]
        masks = [np.frombuffer(bits, np.uint8) for bits in parts]
        if not masks:
            return Slice(row, pixels, None)
        mask = np.unpackbits(np.bitwise_or.reduce(masks), count=pixels[0].size).view(bool)
        return Slice(row, pixels, mask.reshape(pixels.shape[1:]))


def _encode(layers: list[_Layer], indices: set[int], shared: SharedContents) -> dict[str, bytes]:
    encoded = {}
    for scan in dict.fromkeys(layer.scan for layer in layers):
        own = [layer for layer in layers if layer.scan is scan]
        decoded = scan.decode(shared, with_masks=any(layer.form == "mask" for layer in own))
        for layer in own:
            values = decoded.in_form(layer.form)
            for index in indices:
                part = to_raw(values[index]) if layer.form == "raw" else values[index]
                part = _resized(part, layer.size)
                part = np.packbits(part) if layer.form == "mask" else part
                encoded[layer.key(index)] = part.tobytes()
    return encoded


def _resized(pixels: np.ndarray, size: int | None) -> np.ndarray:
    return resize(pixels, size) if size else pixels
