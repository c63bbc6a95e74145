"""From listed files to a table with one row per slice."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from slicewise_core.data.cache import Cache
from slicewise_core.data.indexing import Found, Indexer, Listener, Summary
from slicewise_core.data.options import ReadOptions
from slicewise_core.data.readers.geometry import select_slices
from slicewise_core.data.readers.series import Pair
from slicewise_core.data.scans import FileScan, UnreadableFile, row_key
from slicewise_core.data.sources.listing import Entry
from slicewise_core.errors import SlicewiseError

logger = logging.getLogger(__name__)

# How Python marks the bytes of a file name that are not UTF-8. A table cannot hold them.
_UNDECODED = re.compile(r"[\ud800-\udfff]")


class BadFile(NamedTuple):
    path: str
    reason: str


class Tabulated(NamedTuple):
    """The table, each row's scan, and the files that gave no row."""

    table: pd.DataFrame
    scans: list[FileScan]
    failures: list[BadFile]


def slice_row(entry: Entry, scan_key: str, summary: Summary, index: int) -> dict[str, Any]:
    return {
        "path": entry.path,
        "file": entry.file,
        "slice": index,
        "label": entry.label,
        "subject": entry.subject,
        "scan": "",
        "mask": entry.mask,
        "split": entry.split,
        "fold": entry.fold,
        "key": row_key(scan_key, index),
        "pixel_hash": summary.hashes[index],
        "width": summary.width,
        "height": summary.height,
        "file_bytes": 0,
        "is_volume": len(summary.hashes) > 1,
        "blank": summary.blank[index],
    }


def tabulate(
    entries: list[Entry], options: ReadOptions, cache: Cache, trim: bool, listener: Listener | None
) -> Tabulated:
    """Read every entry. `trim` leaves out the blank ends of volumes that are taken whole.

    The table has two more columns, `patient` and `volume`, from which subjects are made.
    """
    cells: dict[Pair, list[str]] = defaultdict(list)
    for entry in entries:
        if _UNDECODED.search(entry.file + entry.mask):
            entry.path = _UNDECODED.sub("?", entry.path)
            entry.problem = "its name is not valid text; rename it"
        if not entry.problem:
            cells[entry.file, entry.mask].append(entry.slice)

    def wanted(scan: FileScan, count: int) -> Sequence[int]:
        pair = (scan.files[0].path, scan.masks[0].path if scan.masks[0] else "")
        numbers = [_slice_number(cell) for cell in cells[pair]]
        if count > 1 and len(scan.files) == 1 and None not in numbers:
            return [number for number in numbers if number is not None and number < count]
        return select_slices(options.slices if count > 1 else "all", count)

    results = Indexer(options, cache, wanted, listener).run(list(cells))
    rows = _Rows(options.slices, trim)
    failures = []
    for entry in entries:
        try:
            if entry.problem:
                raise SlicewiseError(entry.problem)
            rows.add(entry, results[entry.file, entry.mask])
        except SlicewiseError as error:
            failures.append(BadFile(entry.path, str(error)))
    if rows.trimmed:
        logger.info("Left out %d blank slices at the ends of volumes.", rows.trimmed)
    return Tabulated(pd.DataFrame(rows.rows), rows.scans, list(dict.fromkeys(failures)))


def _slice_number(cell: str) -> int | None:
    match = re.fullmatch(r"(\d{1,9})(\.0*)?", cell)
    return int(match[1]) if match else None


class _Rows:
    """Collects the rows that each entry stands for."""

    def __init__(self, selection: str, trim: bool) -> None:
        self.selection, self.trim = selection, trim and selection == "all"
        self.rows: list[dict[str, Any]] = []
        self.scans: list[FileScan] = []
        self.trimmed = 0
        self._first_entry: dict[FileScan, Entry] = {}
        self._selected: dict[FileScan, range] = {}

    def add(self, entry: Entry, found: Found | UnreadableFile) -> None:
        if isinstance(found, UnreadableFile):
            of_mask = f"its mask {found.file}: " if found.file != entry.file else ""
            raise SlicewiseError(of_mask + found.reason)
        scan, summary = found.scan, found.summary
        first = self._first_entry.setdefault(scan, entry)
        is_volume = len(summary.hashes) > 1
        extra = {
            "file_bytes": scan.files[found.position].size,
            "patient": found.patient,
            "volume": first.path if is_volume else "",
            "scan": first.path if is_volume else "",
        }
        if summary.recut and len(scan.files) > 1:
            if entry.label != first.label and not entry.slice:
                raise SlicewiseError("labels differ within its series; keep the series' own plane")
            if found.position:
                return
            if "/" in entry.path:  # These slices cross all the files, so they are the folder's.
                extra["path"] = entry.path.rpartition("/")[0]
                extra["file"] = str(Path(entry.file).parent)
        for index in self._indices(entry, found) if is_volume else [0]:
            self.rows.append(slice_row(entry, scan.key, summary, index) | extra)
            self.scans.append(scan)

    def _indices(self, entry: Entry, found: Found) -> Sequence[int]:
        count = len(found.summary.hashes)
        is_one_slice = len(found.scan.files) > 1 and not found.summary.recut
        if not entry.slice:
            selected = self._select(found)
            if is_one_slice:
                return [found.position] if found.position in selected else []
            return selected
        if is_one_slice and not entry.from_folder:
            return [found.position]
        number = _slice_number(entry.slice)
        if number is None or number >= count:
            raise SlicewiseError(f"it has no slice {entry.slice}, only 0 to {count - 1}")
        return [] if is_one_slice and number != found.position else [number]

    def _select(self, found: Found) -> range:
        if found.scan not in self._selected:
            blank = found.summary.blank
            selected = select_slices(self.selection, len(blank))
            if not selected:
                raise SlicewiseError(f"none of its {len(blank)} slices is in {self.selection}")
            if self.trim and not all(blank):
                selected = range(blank.index(False), len(blank) - blank[::-1].index(False))
                self.trimmed += len(blank) - len(selected)
            self._selected[found.scan] = selected
        return self._selected[found.scan]
