"""Manifests: tables that list scans, with their labels and more."""

import dataclasses
import logging
import re
from collections import Counter
from pathlib import Path

from slicewise_core.data.options import Columns
from slicewise_core.data.sources.finder import Finder
from slicewise_core.data.sources.listing import Entry, Listing, scans_under, some_of, split_named
from slicewise_core.data.sources.sheets import read_sheet
from slicewise_core.errors import SlicewiseError

logger = logging.getLogger(__name__)

# Best first. Case, spaces and punctuation do not count.
_USUAL_NAMES = {
    "path": "path filepath imagepath imgpath file filename imagefile imagename image imageid",
    "label": "label class classname diagnosis category target labels",
    "subject": "subject subjectid patient patientid participant participantid group",
    "mask": "maskpath maskfile mask",
    "split": "split",
    "fold": "fold",
    "slice": "slice",
}


def read_manifest(file: Path, columns: Columns, labelled: bool) -> Listing:
    named = {role: name for role, name in dataclasses.asdict(columns).items() if name}

    def header_score(cells: list[str]) -> int:
        found = _find_columns(cells, named)
        return len(found) + len(_USUAL_NAMES) * ("path" in found)

    header, rows = read_sheet(file, header_score)
    found = _find_columns(header, named)
    for role in dict.fromkeys(["path", *(["label"] if labelled else []), *named]):
        if role not in found:
            raise SlicewiseError(
                f"{file} has no column {named.get(role, role)!r}; it has {some_of(header, 20)}. "
                f"Name the right one with --data.columns.{role} NAME."
            )
    if twice := [header[index] for index in found.values() if header.count(header[index]) > 1]:
        raise SlicewiseError(f"{file} has two columns named {twice[0]!r}. Rename one.")
    _refuse(file, [n for n, cells in rows if len(cells) > len(header)], "more cells than columns")

    # A row with neither path nor label is a note, or holds units.
    records = {number: _record(cells, found) for number, cells in rows}
    records = {n: record for n, record in records.items() if record["path"] or record["label"]}
    if not records:
        raise SlicewiseError(f"{file} lists no files below its header.")
    _check_records(file, records, labelled)
    finder = Finder(file.parent)
    entries = [entry for record in records.values() for entry in _entries(record, finder)]
    return Listing(entries, "column" if any(entry.split for entry in entries) else "none", (file,))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def _find_columns(header: list[str], named: dict[str, str]) -> dict[str, int]:
    """Each role's column. One that the user named for a role is not guessed for another."""
    plain = [_plain(name) for name in header]
    found = {}
    for role, name in named.items():
        if name in header or _plain(name) in plain:
            found[role] = header.index(name) if name in header else plain.index(_plain(name))
    for role, usual in _USUAL_NAMES.items():
        indices = (plain.index(name) for name in usual.split() if name in plain)
        free = [index for index in indices if index not in found.values()]
        if role not in named and free:
            found[role] = free[0]
    return found


def _record(cells: list[str], found: dict[str, int]) -> dict[str, str]:
    present = {role: cells[index] for role, index in found.items() if index < len(cells)}
    return dict.fromkeys(_USUAL_NAMES, "") | present


def _check_records(file: Path, records: dict[int, dict[str, str]], labelled: bool) -> None:
    _refuse(file, [n for n, record in records.items() if not record["path"]], "no path")
    if not labelled:
        return
    _refuse(file, [n for n, record in records.items() if not record["label"]], "no label")
    odd = {n: r["split"] for n, r in records.items() if r["split"] and not split_named(r["split"])}
    splits = some_of(map(repr, dict.fromkeys(odd.values())))
    _refuse(file, list(odd), f"a split that is not train, val or test ({splits})")

    labels = sorted({record["label"] for record in records.values()})
    spellings = Counter(label.casefold() for label in labels)
    if alike := [label for label in labels if spellings[label.casefold()] > 1]:
        logger.warning("These labels differ only in case, and are separate: %s.", some_of(alike))


def _refuse(file: Path, numbers: list[int], fault: str) -> None:
    if numbers:
        rows = f"row {numbers[0]}" if len(numbers) == 1 else f"rows {some_of(numbers)}"
        raise SlicewiseError(f"{file} has {fault} in {rows}. Correct or remove the row.")


def _entries(record: dict[str, str], finder: Finder) -> list[Entry]:
    """One entry, or one per scan where the row names a folder, such as a DICOM series."""
    path, mask = (record[role].replace("\\", "/") for role in ("path", "mask"))
    entry = Entry(
        path,
        file="",
        label=record["label"],
        subject=record["subject"],
        split=split_named(record["split"]),
        fold=record["fold"],
        slice=record["slice"],
    )
    try:
        entry.file, is_folder = finder.find(path, entry.label, is_mask=False)
        entry.mask = mask and finder.find(mask, entry.label, is_mask=True)[0]
    except SlicewiseError as error:
        return [dataclasses.replace(entry, problem=str(error))]
    folder = Path(entry.file)
    inside = [
        dataclasses.replace(
            entry, path=f"{path.rstrip('/')}/{name}", file=str(folder / name), from_folder=True
        )
        for name in (scans_under(folder) if is_folder else ())
    ]
    return inside or [entry]
