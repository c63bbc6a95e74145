"""Finding the scans of a folder, and the tables that may describe them."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from slicewise_core.data.options import Columns
from slicewise_core.data.readers.formats import is_scan
from slicewise_core.data.sources.listing import files_under, split_in
from slicewise_core.data.sources.tables.columns import Table, read_table
from slicewise_core.data.sources.tables.sheets import SHEET_SUFFIXES, UNREAD_SHEET_SUFFIXES
from slicewise_core.errors import SlicewiseError

_TABLE_FOLDERS = {"metadata", "clinical", "labels", "annotations", "tables", "csv", "rawdata"}
_SESSIONS = "_sessions.tsv"


class Contents(NamedTuple):
    """The paths of a folder's scans, and its sheets."""

    scans: list[str]
    sheets: list[Path]


def folder_contents(root: Path) -> Contents:
    """Sheets count at the top, and in wrappers, split folders and folders such as `metadata`."""
    scans, sheets = [], {}
    for place, prefix, names in files_under(root):
        for name in names:
            if name.lower().endswith(SHEET_SUFFIXES + UNREAD_SHEET_SUFFIXES):
                sheets[prefix + name] = place / name
            elif is_scan(place, name):
                scans.append(prefix + name)
    folders = {scan.rpartition("/")[0] for scan in scans} - {""} if sheets else set()

    def is_near_top(path: str) -> bool:
        *names, name = path.split("/")
        while names and (split_in(names[-1]) or names[-1].lower() in _TABLE_FOLDERS):
            names.pop()
        wrapper = "".join(f"{name}/" for name in names)
        return name.endswith(_SESSIONS) or all(f"{f}/".startswith(wrapper) for f in folders)

    near = [file for path, file in sheets.items() if is_near_top(path) and file.is_file()]
    return Contents(scans, near)


def read_tables(
    sheets: list[Path], columns: Columns, labelled: bool, notes: list[str]
) -> list[Table]:
    """Read a folder's sheets. One that cannot be read may hold the labels, so training stops."""
    tables: list[Table] = []
    sessions: list[Table] = []
    for sheet in sheets:
        try:
            # Kaggle's sample submissions hold made-up labels.
            if sheet.stat().st_size and "submission" not in sheet.stem.lower():
                table = read_table(sheet, columns)
                (sessions if sheet.name.endswith(_SESSIONS) else tables).append(table)
        except SlicewiseError as error:
            _report(error, labelled, notes)
    return tables + _joined_sessions(sessions)


def is_sound(table: Table, labelled: bool, notes: list[str]) -> bool:
    """Whether a table's rows fit its header. If not, training stops."""
    try:
        table.check_shape()
    except SlicewiseError as error:
        _report(error, labelled, notes)
        return False
    return True


def _report(error: SlicewiseError, labelled: bool, notes: list[str]) -> None:
    if labelled:
        advice = "If it does not describe these scans, move it out of the folder."
        raise SlicewiseError(f"{error} {advice}") from error
    notes.append(f"A table is not used. {error}")


def _joined_sessions(tables: list[Table]) -> list[Table]:
    """BIDS keeps a table of sessions for each subject. Make one table of them."""
    if not tables:
        return []
    names = list(dict.fromkeys(name for table in tables for name in table.header))
    rows = []
    for table in tables:
        table.check_shape()
        for number, cells in table.rows:
            named = dict(zip(table.header, cells, strict=False))
            subject = table.file.name.removesuffix(_SESSIONS)
            rows.append((number, [*(named.get(name, "") for name in names), subject]))
    found = {role: names.index(t.header[c]) for t in tables for role, c in t.found.items()}
    found["subject"] = len(names)
    return [dataclasses.replace(tables[0], header=[*names, "(subject)"], rows=rows, found=found)]
