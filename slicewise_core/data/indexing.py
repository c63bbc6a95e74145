"""The one pass over a source's files: hash each, and decode those that the cache does not know."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from slicewise_core.data.cache import Cache, digest
from slicewise_core.data.loading import pixels_key
from slicewise_core.data.options import STANDARD_SIZE, ReadOptions
from slicewise_core.data.readers.formats import format_of
from slicewise_core.data.readers.intensity import resize
from slicewise_core.data.readers.limits import check_shape
from slicewise_core.data.readers.series import Header, Pair, sort_into_series
from slicewise_core.data.scans import (
    READER_VERSION,
    Decoded,
    File,
    FileScan,
    UnreadableFile,
    blaming,
    read_file,
    row_key,
)
from slicewise_core.data.threads import map_ahead

_FILES_PER_JOB = 48
_BYTES_PER_JOB = 2**22
_SLICES_PER_WRITE = 256
# A slice is blank if under 1 in 200 of its pixels pass a tenth of the range.
_SIGNAL_LEVEL, _ONE_SIGNAL_PIXEL_IN = 25, 200

# Takes a row's key and its pixels at the standard size.
Listener = Callable[[str, np.ndarray], None]


class Summary(NamedTuple):
    """All that the table needs to know of a scan's pixels, with a hash and a flag per slice."""

    height: int
    width: int
    hashes: list[str]
    blank: list[bool]
    recut: bool

    @classmethod
    def of(cls, decoded: Decoded) -> "Summary":
        _, height, width = decoded.pixels.shape
        hashes = [digest(str(width), pixels.tobytes()) for pixels in decoded.pixels]
        signal = (np.count_nonzero(pixels > _SIGNAL_LEVEL) for pixels in decoded.pixels)
        blank = [bool(count * _ONE_SIGNAL_PIXEL_IN < height * width) for count in signal]
        return cls(height, width, hashes, blank, decoded.recut)


class Found(NamedTuple):
    """A readable file: its scan, its place among the scan's files, and its DICOM patient ID."""

    scan: FileScan
    summary: Summary
    position: int = 0
    patient: str = ""


class Indexer:
    """Looks at pairs of file and mask. Standard-size pixels go into the cache on the way.

    Args:
        options: How files are read.
        cache: Where summaries and pixels are kept.
        wanted: Given a scan and its number of slices, the slices worth caching.
        listener: Told of each of those slices as it is decoded.
    """

    def __init__(
        self,
        options: ReadOptions,
        cache: Cache,
        wanted: Callable[[FileScan, int], Sequence[int]],
        listener: Listener | None,
    ) -> None:
        self.listener = listener
        self.options, self.cache, self.wanted = options, cache, wanted
        self._results: dict[Pair, Found | UnreadableFile] = {}
        self._headers: dict[Pair, Header] = {}
        self._files: dict[str, File] = {}

    def run(self, pairs: Sequence[Pair]) -> dict[Pair, Found | UnreadableFile]:
        list(map_ahead(self._look_at_files, _jobs(pairs)))
        headers = {pair: self._headers[pair] for pair in pairs if pair in self._headers}
        list(map_ahead(self._look_at_series, sort_into_series(headers)))
        return self._results

    def _look_at_files(self, pairs: list[Pair]) -> None:
        loaded: dict[str, bytes] = {}
        scans: dict[Pair, FileScan] = {}
        header_keys: dict[Pair, str] = {}
        for pair in pairs:
            try:
                for path in filter(None, pair):
                    if path not in loaded:
                        self._files[path], loaded[path] = read_file(path)
            except UnreadableFile as error:
                self._fail(pair, error)
                continue
            if format_of(loaded[pair[0]]) == "dicom":
                header_keys[pair] = digest(READER_VERSION, "header", self._files[pair[0]].digest)
            else:
                scans[pair] = self._scan([pair])

        known = self.cache.get_many([*header_keys.values(), *(s.key for s in scans.values())])
        new: dict[str, bytes] = {}
        for pair in (*scans, *header_keys):
            try:
                if pair in scans:
                    summary = self._summarise(scans[pair], loaded, known, new)
                    self._results[pair] = Found(scans[pair], summary)
                else:
                    key = header_keys[pair]
                    if key not in known:
                        known[key] = new[key] = _encoded_header(pair[0], loaded[pair[0]])
                    self._headers[pair] = Header(*json.loads(known[key]))
            except UnreadableFile as error:
                self._fail(pair, error)
        self.cache.put_many(new)

    def _look_at_series(self, pairs: list[Pair]) -> None:
        if len(pairs) > 1:
            try:
                with blaming(pairs[0][0]):
                    header = self._headers[pairs[0]]
                    check_shape((len(pairs), header.height, header.width))
            except UnreadableFile as error:
                for pair in pairs:
                    self._fail(pair, UnreadableFile(pair[0], f"its series of {error.reason}"))
                return
        scan = self._scan(pairs)
        new: dict[str, bytes] = {}
        try:
            summary = self._summarise(scan, {}, self.cache.get_many([scan.key]), new)
        except UnreadableFile as error:
            # The rest of a series is still worth having, and may hold more bad files.
            for pair in pairs:
                if error.file in pair:
                    self._fail(pair, error)
            if rest := [pair for pair in pairs if error.file not in pair and self._decodes(pair)]:
                self._look_at_series(rest)
            return
        self.cache.put_many(new)
        for position, pair in enumerate(pairs):
            self._results[pair] = Found(scan, summary, position, self._headers[pair].patient)

    def _decodes(self, pair: Pair) -> bool:
        try:
            self._scan([pair]).decode(with_masks=False)
        except UnreadableFile as error:
            self._fail(pair, error)
        return pair not in self._results

    def _fail(self, pair: Pair, error: UnreadableFile) -> None:
        # A new exception, because the old one's traceback holds on to the file's content.
        self._results[pair] = UnreadableFile(error.file, error.reason)

    def _scan(self, pairs: list[Pair]) -> FileScan:
        files = tuple(self._files[file] for file, _ in pairs)
        masks = tuple(self._files.get(mask) for _, mask in pairs)
        return FileScan(files, masks[:1] if len(set(masks)) == 1 else masks, self.options)

    def _summarise(
        self,
        scan: FileScan,
        loaded: Mapping[str, bytes],
        known: Mapping[str, bytes],
        new: dict[str, bytes],
    ) -> Summary:
        if scan.key in known:
            return Summary(*json.loads(known[scan.key]))
        decoded = scan.decode(loaded=loaded)
        for index in self.wanted(scan, len(decoded.pixels)):
            key, pixels = row_key(scan.key, index), resize(decoded.pixels[index], STANDARD_SIZE)
            new[pixels_key(key, STANDARD_SIZE)] = pixels.tobytes()
            if self.listener:
                self.listener(key, pixels)
            if len(new) > _SLICES_PER_WRITE:
                self.cache.put_many(new)
                new.clear()
        summary = Summary.of(decoded)
        new[scan.key] = json.dumps(summary).encode()
        return summary


def _encoded_header(path: str, data: bytes) -> bytes:
    from slicewise_core.data.readers.dicom import read_header

    with blaming(path):
        return json.dumps(read_header(data)).encode()


def _jobs(pairs: Sequence[Pair]) -> Iterator[list[Pair]]:
    """Small files share a job, and so a visit to the cache. A volume is a job by itself."""
    job: list[Pair] = []
    size = 0
    for pair in pairs:
        job.append(pair)
        with suppress(OSError, ValueError):
            size += Path(pair[0]).stat().st_size
        if len(job) == _FILES_PER_JOB or size >= _BYTES_PER_JOB:
            yield job
            job, size = [], 0
    if job:
        yield job
