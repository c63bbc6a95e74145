"""The one pass over a source's files: hash the changed ones, and decode the new ones."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from slicewise_core.data.cache import Cache, digest
from slicewise_core.data.loading import SHARE_FOR_PIXELS, pixels_key
from slicewise_core.data.options import STANDARD_SIZE, Channel, ReadOptions
from slicewise_core.data.readers.dicom.series import (
    Frame,
    Header,
    Pair,
    find_captures,
    group_by,
    is_one_stack,
    sort_into_series,
)
from slicewise_core.data.readers.files import (
    File,
    Loaded,
    SharedContents,
    UnreadableFile,
    blaming,
    load,
    reload,
)
from slicewise_core.data.readers.intensity import CHANNEL_INDEX, COLOURS, resize
from slicewise_core.data.readers.limits import check_shape
from slicewise_core.data.scans import READER_VERSION, FileScan, Part, row_key
from slicewise_core.data.sources.listing import Entry
from slicewise_core.data.stamps import Stamps
from slicewise_core.data.studies.found import Found, Result, Summary
from slicewise_core.data.threads import map_ahead

_FILES_PER_JOB = 48
_BYTES_PER_JOB = 2**22
_SLICES_PER_WRITE = 256

# Takes pixels at the standard size, by their rows' keys.
Listener = Callable[[dict[str, np.ndarray]], None]


@dataclass
class _New:
    """What a job has found and not yet passed on: entries for the cache, and decoded slices."""

    entries: dict[str, bytes] = field(default_factory=dict)
    slices: dict[str, np.ndarray] = field(default_factory=dict)


class Indexer:
    """Looks at pairs of file and mask. Standard-size pixels go into the cache on the way.

    Args:
        entries: The first entry that lists each pair.
        options: How files are read.
        cache: Where summaries and pixels are kept.
        wanted: Given a scan and its number of slices, the slices worth caching.
        listener: Handed those slices as they are decoded, in batches that no timing decides.

    Attributes:
        files: Every file that was looked at, by its path.
    """

    def __init__(
        self,
        entries: Mapping[Pair, Entry],
        options: ReadOptions,
        cache: Cache,
        wanted: Callable[[FileScan, int], Sequence[int]],
        listener: Listener | None,
    ) -> None:
        self.entries, self.listener = entries, listener
        self.options, self.cache, self.wanted = options, cache, wanted
        self.files: dict[str, File] = {}
        self._results: dict[Pair, Result] = {}
        self._headers: dict[Pair, Header] = {}
        self._shared = SharedContents()
        # Past this, new pixels would only push out those that are read first.
        self._room = cache.limit * SHARE_FOR_PIXELS

    def run(self) -> dict[Pair, Result]:
        list(map_ahead(self._look_at_files, _jobs(list(self.entries))))
        headers = {pair: self._headers[pair] for pair in self.entries if pair in self._headers}
        series = [self._without_copies(pairs) for pairs in sort_into_series(headers)]
        captures = find_captures(series, headers)
        self._results |= dict.fromkeys(captures, "screen captures")
        list(map_ahead(self._look_at_series, (s for s in series if s[0] not in captures)))
        return self._results

    def _look_at_files(self, pairs: list[Pair]) -> None:
        loaded: dict[str, Loaded] = {}
        scans: dict[Pair, FileScan] = {}
        header_keys: dict[Pair, str] = {}
        stamps = Stamps({path for pair in pairs for path in pair if path}, self.cache)
        self.files |= stamps.known
        for pair in pairs:
            try:
                for path in filter(None, pair):
                    if path not in loaded and path not in stamps.known:
                        loaded[path] = load(path)
                        self.files[path] = loaded[path].file
            except UnreadableFile as error:
                self._fail(pair, error)
                continue
            file = self.files[pair[0]]
            if file.format == "dicom":
                header_keys[pair] = digest(READER_VERSION, "header", file.digest)
            else:
                scans[pair] = self._scan([pair], [CHANNEL_INDEX.get(self.options.channel, 0)])

        known = self.cache.get_many([*header_keys.values(), *(s.key for s in scans.values())])
        new = _New(stamps.entries(each.file for each in loaded.values()))
        for pair in (*scans, *header_keys):
            try:
                if pair in scans:
                    self._results[pair] = self._scans_in(pair, scans[pair], loaded, known, new)
                    continue
                key = header_keys[pair]
                if key not in known:
                    content = loaded.get(pair[0]) or reload(self.files[pair[0]])
                    known[key] = new.entries[key] = _encoded_header(content)
                header = Header(*json.loads(known[key]))
                if header.left_out:
                    self._results[pair] = header.left_out
                else:
                    self._headers[pair] = header
            except UnreadableFile as error:
                self._fail(pair, error)
        self._pass_on(new)

    def _scans_in(
        self,
        pair: Pair,
        first: FileScan,
        loaded: Mapping[str, Loaded],
        known: Mapping[str, bytes],
        new: _New,
    ) -> list[Found]:
        """One scan, or each named channel, or each volume of a time series."""
        summary, file = self._summarise(first, loaded, known, new), self.files[pair[0]]
        names: Sequence[str | None] = self.options.channels or self.entries[pair].channels
        count = len(COLOURS) if summary.kind == "colours" else summary.volumes
        if not names or count == 1:
            if summary.kind != "times" or self.options.channel != "luma":
                return [Found(first, summary, file, file.path)]
            names = [None] * count
        if len(names) != count:
            reason = f"it has {count} channels, but {len(names)} are named; leave a name blank ('')"
            raise UnreadableFile(file.path, f"{reason} for each that is not wanted")
        scans = [
            self._scan([pair], [0], COLOURS[n])
            if summary.kind == "colours"
            else self._scan([pair], [n])
            for n in range(count)
        ]
        known = {first.key: summary.to_json()} | self.cache.get_many([s.key for s in scans])
        return [
            Found(scan, self._summarise(scan, loaded, known, new), file, file.path, sequence=name)
            for scan, name in zip(scans, names, strict=True)
            if name != ""
        ]

    def _without_copies(self, series: list[Pair]) -> list[Pair]:
        def identity(pair: Pair) -> tuple[str, ...]:
            entry = self.entries[pair]
            return self._headers[pair].identity, entry.label, entry.subject, entry.split, pair[1]

        copies = group_by(series, identity)
        if len(copies) == 1:  # A lone file and its copies are as good as pictures.
            return series
        for _, *others in copies:
            self._results |= dict.fromkeys(others, "second copies of DICOM files")
        return [first for first, *_ in copies]

    def _look_at_series(self, pairs: list[Pair]) -> None:
        new = _New()
        found: dict[Pair, list[Found]] = {pair: [] for pair in pairs}
        try:
            volumes = self._volumes_of(pairs)
            owners = [[pairs[file] for file, _ in volume] for volume in volumes]
            scans = [
                self._scan(own, [frame for _, frame in volume])
                for own, volume in zip(owners, volumes, strict=True)
            ]
            known = self.cache.get_many([scan.key for scan in scans])
            for own, scan in zip(owners, scans, strict=True):
                header = self._headers[own[0]]
                with blaming(""):
                    check_shape((len(own), *header.shape))
                summary = self._summarise(scan, {}, known, new)
                files = group_by(enumerate(own[n] for n in summary.order), lambda item: item[1])
                for items in files:
                    pair, frames = items[0][1], [n for n, _ in items] if files[1:] else None
                    file, header = self.files[pair[0]], self._headers[pair]
                    found[pair].append(Found(scan, summary, file, pairs[0][0], frames, header))
        except UnreadableFile as error:
            # The rest of a series is still worth having, and may hold more bad files.
            for pair in pairs:
                if error.file in pair or not error.file:
                    self._fail(pair, UnreadableFile(error.file or pair[0], error.reason))
            if rest := [p for p in pairs if p not in self._results and self._decodes(p)]:
                self._look_at_series(rest)
            return
        self._pass_on(new)
        self._results |= found

    def _volumes_of(self, pairs: list[Pair]) -> list[list[Frame]]:
        headers = [self._headers[pair] for pair in pairs]
        are_copies = len({header.identity for header in headers}) == 1
        if headers[0].mosaic or (are_copies and headers[0].frames == 1):
            return [[(file, 0)] for file in range(len(pairs))]
        if is_one_stack(headers):
            return [[(file, 0) for file in range(len(pairs))]]
        from slicewise_core.data.readers.dicom.converter import find_volumes

        files = [self.files[file] for file, _ in pairs]
        key = digest(READER_VERSION, "volumes", *(file.digest for file in files))
        text = self.cache.get_many([key]).get(key)
        if not text:
            with blaming(""):
                text = json.dumps(find_volumes(reload(file).unpacked() for file in files)).encode()
            self.cache.put_many({key: text})
        return json.loads(text)

    def _decodes(self, pair: Pair) -> bool:
        try:
            self._scan([pair], [self._headers[pair].frames - 1]).decode(self._shared, False)
        except UnreadableFile as error:
            self._fail(pair, error)
        return pair not in self._results

    def _fail(self, pair: Pair, error: UnreadableFile) -> None:
        # A new exception, because the old one's traceback holds on to the file's content.
        self._results[pair] = UnreadableFile(error.file, error.reason)

    def _scan(
        self, pairs: list[Pair], numbers: list[int], channel: Channel | None = None
    ) -> FileScan:
        parts = tuple(Part(self.files[p[0]], n) for p, n in zip(pairs, numbers, strict=True))
        masks = tuple(self.files.get(mask) for _, mask in pairs)
        masks = masks[:1] if len(set(masks)) == 1 else masks
        return FileScan(parts, masks, self.options.plane, channel or self.options.channel)

    def _summarise(
        self,
        scan: FileScan,
        loaded: Mapping[str, Loaded],
        known: Mapping[str, bytes],
        new: _New,
    ) -> Summary:
        if scan.key in known:
            return Summary.from_json(known[scan.key])
        decoded = scan.decode(self._shared, loaded=loaded)
        for index in self.wanted(scan, len(decoded.pixels)):
            if self._room <= 0 and not self.listener:
                break
            key, pixels = row_key(scan.key, index), resize(decoded.pixels[index], STANDARD_SIZE)
            if self._room > 0:
                self._room -= pixels.size
                new.entries[pixels_key(key, STANDARD_SIZE)] = pixels.tobytes()
            if self.listener:
                new.slices[key] = pixels
            if max(len(new.entries), len(new.slices)) > _SLICES_PER_WRITE:
                self._pass_on(new)
        summary = Summary.of(decoded)
        new.entries[scan.key] = summary.to_json()
        return summary

    def _pass_on(self, new: _New) -> None:
        self.cache.put_many(new.entries)
        if self.listener and new.slices:
            self.listener(new.slices)
        new.entries, new.slices = {}, {}


def _encoded_header(loaded: Loaded) -> bytes:
    from slicewise_core.data.readers.dicom.tags import read_header

    with blaming(loaded.file.path):
        return json.dumps(read_header(loaded.unpacked())).encode()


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
