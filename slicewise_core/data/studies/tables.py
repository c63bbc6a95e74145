"""From listed files to a table with one row per slice of a study."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd

from slicewise_core.data.cache import Cache
from slicewise_core.data.indexing import Indexer, Listener
from slicewise_core.data.options import ReadOptions
from slicewise_core.data.readers.dicom.series import Pair
from slicewise_core.data.readers.geometry import select_slices
from slicewise_core.data.scans import FileScan, Study, keep_plane, row_key
from slicewise_core.data.sources.listing import Entry
from slicewise_core.data.studies.found import Summary
from slicewise_core.data.studies.listed import BadFile, Listed, Remark, Remarks, Use, list_scans
from slicewise_core.data.studies.samples import Sample, assemble
from slicewise_core.errors import SlicewiseError

# How Python marks the bytes of a file name that are not UTF-8. A table cannot hold them.
_UNDECODED = re.compile(r"[\ud800-\udfff]")
_SCANNER_COLUMNS = ("scanner_manufacturer", "scanner_model", "scanner_field_strength")


class Tabulated(NamedTuple):
    """The parts of a `SliceSet`. `studies` has each row's study, and `files` all that were read."""

    table: pd.DataFrame
    studies: list[Study]
    covariates: pd.DataFrame
    sequences: tuple[str, ...]
    failures: list[BadFile]
    notes: list[str]
    files: frozenset[str]
    remarks: tuple[Remark, ...]


def slice_row(entry: Entry, key: str, summary: Summary, index: int) -> dict[str, Any]:
    count, height, width = summary.grid.shape
    slice_mm, row_mm, column_mm = summary.grid.spacing
    return {
        "path": entry.path,
        "file": entry.file,
        "slice": index,
        "label": entry.label,
        "subject": entry.subject,
        "study": entry.study,
        "scan": "",
        "hint": entry.hint,
        "sequences": "",
        "mask": entry.mask,
        "split": entry.split,
        "fold": entry.fold,
        "key": row_key(key, index),
        "pixel_hash": summary.hashes[index],
        "width": width,
        "height": height,
        "slice_mm": slice_mm,
        "row_mm": row_mm,
        "column_mm": column_mm,
        "file_bytes": 0,
        "is_volume": count > 1,
        "blank": summary.blank[index],
    }


def middle_slice(summary: Summary) -> int:
    """The slice that stands for a volume: the middle one of those that are not blank."""
    filled = [index for index, blank in enumerate(summary.blank) if not blank]
    return filled[len(filled) // 2] if filled else len(summary.blank) // 2


def tabulate(
    entries: list[Entry],
    options: ReadOptions,
    sequences: Sequence[str] | None,
    pattern: re.Pattern[str] | None,
    labelled: bool,
    cache: Cache,
    listener: Listener | None,
) -> Tabulated:
    """Read every entry. The arguments are those of `SliceSet.open`."""
    listing: dict[Pair, list[Entry]] = defaultdict(list)
    for entry in entries:
        if _UNDECODED.search(entry.file + entry.mask):
            entry.path = _UNDECODED.sub("?", entry.path)
            entry.problem = "its name is not valid text; rename it"
        if not entry.problem:
            listing[entry.file, entry.mask].append(entry)

    def wanted(scan: FileScan, count: int) -> Sequence[int]:
        pair = (scan.parts[0].file.path, scan.masks[0].path if scan.masks[0] else "")
        numbers = [_slice_number(entry.slice) for entry in listing[pair]]
        if count > 1 and len(scan.parts) == 1 and None not in numbers:
            return [number for number in numbers if number is not None and number < count]
        return select_slices(options.slices if count > 1 else "all", count)

    firsts = {pair: same[0] for pair, same in listing.items()}
    indexer, remarks = Indexer(firsts, options, cache, wanted, listener), Remarks()
    scans = list_scans(entries, indexer.run(), pattern, labelled, remarks)
    samples, names = assemble(scans, sequences, labelled, remarks)
    if options.volumes and samples and not any(sample.reference.is_volume for sample in samples):
        raise SlicewiseError(
            "This recipe measures whole volumes, and the source holds only single slices. Give "
            "NIfTI, NRRD or DICOM volumes, or choose a recipe for slices."
        )
    rows = _Rows(options, labelled, remarks)
    # A volume's rows are adjacent, so that a pass over the table decodes it once.
    for sample in sorted(samples, key=lambda sample: sample.reference.uses[0].position):
        rows.add(sample)
        for scan in sample.members:
            _remark_on(scan, scan is sample.reference, options, remarks)
    notes = remarks.lines()
    if rows.trimmed:
        notes.append(f"Left out {rows.trimmed:,} blank slices at the ends of volumes.")
    position = {entry.path: number for number, entry in enumerate(entries)}
    failures = sorted(dict.fromkeys(remarks.failures), key=lambda bad: position[bad.path])
    files = {path for file in indexer.files.values() for path in (file.path, file.partner)}
    files |= {path for pair in listing for path in pair}
    table = pd.DataFrame(rows.rows)
    covariates = pd.DataFrame(rows.covariates if any(rows.covariates) else None, table.index)
    covariates = covariates.fillna("")
    # A pattern may overrule the listed subject, and is applied to readable files only.
    subjects = {} if pattern else {entry.path: entry.subject for entry in entries}
    for scan in scans:
        subjects |= {scan.name: scan.subject} | {use.entry.path: use.subject for use in scan.uses}
    by_file = remarks.by_file(subjects)
    return Tabulated(
        table, rows.studies, covariates, names, failures, notes, frozenset(files - {""}), by_file
    )


def _slice_number(cell: str) -> int | None:
    match = re.fullmatch(r"(\d{1,9})(\.0*)?", cell)
    return int(match[1]) if match else None


def _remark_on(scan: Listed, is_reference: bool, options: ReadOptions, remarks: Remarks) -> None:
    """Say where a file was read in a way that its user might not expect."""
    found = scan.found
    summary, plane = found.summary, found.summary.grid.plane_across(0)
    is_dicom = found.file.format == "dicom"
    if is_reference and scan.is_volume and plane not in (None, options.plane):
        remarks.note(f"Kept {plane}, as too coarse for {options.plane} slices", scan.name)
    if scan.is_volume and not summary.grid.placed:
        if is_dicom and plane:
            remarks.note("DICOM series whose slices are not evenly spaced", scan.name)
        elif not is_dicom and found.file.format != "image":
            remarks.note("Volumes whose orientation is assumed, as they state none", scan.name)
    if is_dicom:
        if not scan.is_volume and (found.family != found.file.path or summary.volumes > 1):
            remarks.note("DICOM frames that form no volume, and are read singly", scan.name)
    elif summary.volumes > 1 and summary.kind != "times" and not found.sequence:
        remark = "Files of which one volume is read; name them all with --data.read.channels"
        remarks.note(remark, scan.name)


class _Rows:
    """Collects the rows that each sample stands for."""

    def __init__(self, options: ReadOptions, trim: bool, remarks: Remarks) -> None:
        self.selection, self.whole, self.remarks = options.slices, options.volumes, remarks
        self.trim = trim and self.selection == "all" and not self.whole
        self.rows: list[dict[str, Any]] = []
        self.studies: list[Study] = []
        self.covariates: list[dict[str, str]] = []
        self.trimmed = 0

    def add(self, sample: Sample) -> None:
        reference, key = sample.reference, sample.study.key
        summary = reference.found.summary
        if sample.members[1:]:  # A slice is blank if it is so in every sequence on its grid.
            on_grid = [m for m in sample.members if m.found.scan in sample.study.channels]
            flags = zip(*(member.found.summary.blank for member in on_grid), strict=True)
            summary = summary._replace(blank=list(map(all, flags)))
        shared = _covariates([*sample.members, reference])
        seen = set()
        for use, index in (self._volume if self.whole else self._slices)(reference, summary):
            entry = use.entry
            # A manifest that names a folder once for each of its volumes lists each slice once.
            if (identity := (index, entry.label, entry.split, entry.fold)) in seen:
                continue
            seen.add(identity)
            row = slice_row(entry, key, summary, index)
            crosses_files = (summary.recut or self.whole) and bool(use.found.frames)
            row["path"], row["file"] = use.where(whole=crosses_files)
            row["subject"], row["study"], row["scan"] = use.subject, reference.study, sample.name
            row["hint"], row["mask"] = entry.hint or reference.hint, entry.mask or sample.mask
            row["sequences"], row["file_bytes"] = sample.sequences, use.found.file.size
            self.rows.append(row)
            self.studies.append(sample.study)
            is_first = entry is reference.entry
            self.covariates.append(shared if is_first else shared | entry.covariates)

    def _volume(self, scan: Listed, summary: Summary) -> Iterator[tuple[Use, int]]:
        first = scan.uses[0]
        if not scan.is_volume:
            self.remarks.fail(first.entry.path, "it is one slice, and this recipe takes volumes")
        elif len({(use.entry.label, use.entry.split, use.entry.fold) for use in scan.uses}) > 1:
            reason = "its slices differ in label, split or fold, and this recipe takes it whole"
            self.remarks.fail(first.entry.path, reason)
        else:
            yield first, middle_slice(summary)

    def _slices(self, scan: Listed, summary: Summary) -> Iterator[tuple[Use, int]]:
        selected = self._select(summary) if any(not u.entry.slice for u in scan.uses) else range(0)
        for use in scan.uses:
            try:
                indices = self._indices(use, scan, selected) if scan.is_volume else [0]
            except SlicewiseError as error:
                self.remarks.fail(use.entry.path, str(error))
                continue
            yield from ((use, index) for index in indices)

    def _indices(self, use: Use, scan: Listed, selected: range) -> Sequence[int]:
        entry, summary, own = use.entry, use.found.summary, use.found.frames
        count = len(summary.hashes)
        if own and summary.recut:
            if entry.label != scan.entry.label and not entry.slice:
                reason = f"labels differ within its series; {keep_plane(summary.stored)}"
                raise SlicewiseError(reason)
            own = None if 0 in own else []
        own = range(count) if own is None else own
        if not entry.slice:
            if not selected:
                raise SlicewiseError(f"none of its {count} slices is in {self.selection}")
            return [index for index in own if index in selected]
        if len(own) == 1 and not entry.from_folder:
            return own
        number = _slice_number(entry.slice)
        if number is None or number >= count:
            raise SlicewiseError(f"it has no slice {entry.slice}, only 0 to {count - 1}")
        return [number] if number in own else []

    def _select(self, summary: Summary) -> range:
        blank = summary.blank
        if not self.trim or all(blank):
            return select_slices(self.selection, len(blank))
        selected = range(blank.index(False), len(blank) - blank[::-1].index(False))
        self.trimmed += len(blank) - len(selected)
        return selected


def _covariates(scans: Sequence[Listed]) -> dict[str, str]:
    """Of several values for a column, the last that is not blank."""
    merged: dict[str, str] = {}
    for scan in scans:
        scanner = zip(_SCANNER_COLUMNS, scan.found.header.scanner, strict=False)
        for name, value in (*scanner, *scan.entry.covariates.items()):
            merged[name] = value or merged.get(name, "")
    return merged
