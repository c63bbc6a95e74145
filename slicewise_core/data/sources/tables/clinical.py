"""Clinical tables: a row per patient or visit, joined to scans by the IDs in their paths."""

import os
import re
from collections import defaultdict
from functools import cache
from typing import NamedTuple

from slicewise_core.data.sources.listing import Entry, some_of, split_named
from slicewise_core.data.sources.names import (
    has_digit,
    id_key,
    kind_of,
    parts_of,
    public_id,
    split_visit,
    visit_in,
)
from slicewise_core.data.sources.tables.columns import Table
from slicewise_core.data.sources.tables.labels import read_labels, same_numbers
from slicewise_core.errors import SlicewiseError

# In a table of patients these name the class, if only one of them is there.
_LIKELY_LABELS = "group|researchgroup|dxgroup|grade|whograde|condition|status|outcome"


class Match(NamedTuple):
    """An entry, the folder or file name that holds its ID, that ID, and the table's rows for it."""

    entry: Entry
    name: str
    spelling: str
    rows: list[int]


class Join(NamedTuple):
    """A table, its column of IDs, and the entries that it has rows for."""

    table: Table
    column: int
    matches: list[Match]


class Paths:
    """The entries, by every ID that their paths could hold."""

    def __init__(self, entries: list[Entry]) -> None:
        self.by_file = {entry.file: entry for entry in entries}
        self.by_id: dict[str, list[tuple[Entry, str, str]]] = defaultdict(list)
        self.by_number: dict[str, list[tuple[Entry, str, str]]] = defaultdict(list)
        ids_in = cache(_ids_in)
        for entry in entries:
            names = parts_of(entry.path)[: -1 if kind_of(entry.path) == "dicom" else None]
            folders = (n for n in names if entry.hint and entry.hint in ids_in(n))
            patient = next(folders, "")
            for name in names:
                for key, spelling in ids_in(name).items():
                    # In a patient's folder, a bare number counts slices or visits.
                    if patient in ("", name) or not key.replace("-", "").isdigit():
                        self.by_id[key].append((entry, name, spelling))
            # A table may have just the number of IXI002, sub-02 or BraTS2021_00002.
            own = split_visit(patient)[0] or public_id("/".join(names))
            if number := re.search(r"(?<=\D)\d+$", own):
                self.by_number[id_key(number[0])].append((entry, own, own))


def join(table: Table, paths: Paths) -> Join | None:
    """Join by the column of paths, or of IDs that paths hold, if the table is of these scans."""
    subject = table.found.get("subject")
    columns = [] if subject is None else [subject]
    if "subject" not in table.named:
        columns += table.id_columns()
    joins = [Join(table, c, _by_id(table.cells(c), paths, c == subject)) for c in columns]
    if "path" in table.found:
        joins.append(Join(table, table.found["path"], _by_path(table, paths)))

    def rank(found: Join) -> tuple[int, int]:
        return len(found.matches), len({match.rows[0] for match in found.matches})

    best = max(joins, key=rank, default=None)
    if not (best and best.matches):
        return None
    scans, rows = rank(best)
    return best if 2 * scans >= len(paths.by_file) or 2 * rows >= len(table.rows) else None


def describe(found: Join) -> str:
    """A note on a join, with the IDs that have no scan."""
    table, cells = found.table, found.table.cells(found.column)
    used = {row for match in found.matches for row in match.rows}
    absent = dict.fromkeys(cell for row, cell in enumerate(cells) if cell and row not in used)
    note = f"{table.file.name} is joined by its column {table.header[found.column]}"
    lacking = f"; no scan was found for {len(absent):,}: {some_of(absent, 3)}" if absent else ""
    return f"{note}{lacking}."


def find_label(table: Table, notes: list[str]) -> list[str] | None:
    """Each row's label, if the table has a column that is plainly the class."""
    likely = table.free(_LIKELY_LABELS)
    if len(likely) == 1 and "label" not in table.found | table.named:
        table.found["label"] = likely[0]
    labels = read_labels(table, notes)
    if labels and len(labels.columns) > 1:
        table.found |= {f"class {column}": column for column in labels.columns}
    return labels and labels.values


def fill_in(found: Join) -> None:
    """Give the entries their subjects, splits, folds and covariates."""
    table = found.table
    covariates = table.other_cells([found.column])
    subjects, splits = table.values("subject"), table.values("split")
    folds = same_numbers(table.values("fold"), [])
    is_by_subject = found.column == table.found.get("subject")
    for entry, name, spelling, rows in found.matches:
        if name == entry.label:
            entry.label = ""
        is_slice = kind_of(entry.path) == "image" and spelling == parts_of(entry.path)[-1]
        if not is_by_subject and subjects[rows[0]]:
            entry.subject = subjects[rows[0]]
        elif spelling and (is_by_subject or not is_slice):
            subject, visit = split_visit(spelling)
            # Folders whose names add something to one ID are that patient's visits.
            is_folder = name != parts_of(entry.path)[-1]
            added = name.partition(spelling)[2].strip(" _-.") if is_folder else ""
            entry.subject, entry.study = subject, entry.study or visit or added
            entry.hint = entry.hint and id_key(subject)
        rows = rows_of_visit(table, entry, rows)
        entry.split = split_named(_agreed(splits, rows)) or entry.split
        entry.fold = _agreed(folds, rows) or entry.fold
        own = covariates[rows[0]]
        agreed = {n: c for n, c in own.items() if all(covariates[r][n] == c for r in rows[1:])}
        entry.covariates = dict.fromkeys(own, "") | entry.covariates | _filled(agreed)


def labels_of(found: Join, labels: list[str]) -> list[str]:
    """The label of each of the join's entries."""
    chosen = []
    for entry, _, spelling, rows in found.matches:
        given = {labels[row] for row in rows_of_visit(found.table, entry, rows)} - {""}
        if len(given) > 1:
            raise SlicewiseError(
                f"{found.table.file} gives {spelling} the labels {some_of(sorted(given))}, and no "
                f"visit tells which is that of {entry.path}. Name the column of visits with "
                "--data.columns.study NAME, or keep one row for each patient."
            )
        chosen.append("".join(given))
    return chosen


def rows_of_visit(table: Table, entry: Entry, rows: list[int]) -> list[int]:
    """Of a patient's rows, those of the entry's visit, or all if none is."""
    if len(rows) == 1 or "study" not in table.found:
        return rows
    visit = _visit_key(entry.study or visit_in(parts_of(entry.path)))
    column = table.found["study"]
    cells = {row: "".join(table.rows[row][1][column : column + 1]) for row in rows}
    return [row for row in rows if _visit_key(cells[row]) == visit] or rows


def _visit_key(visit: str) -> str:
    """The same for `ses-01`, `visit1` and `1`, and for `2020-01-31` and `20200131`."""
    return id_key(re.sub(r"^(session|ses|visit|tp|mr|v)|[\W_]", "", visit.casefold()))


def _ids_in(name: str) -> dict[str, str]:
    """The IDs that a name could hold, by their keys: each of its beginnings, up to a separator."""
    spellings = [name[: word.end()] for word in re.finditer(r"[^\W_]+", name)]
    ids = {id_key(spelling): spelling for spelling in spellings}
    if known := public_id(name):
        ids |= {id_key(known): known, id_key(known.removeprefix("sub-")): known}
    return ids


def _by_path(table: Table, paths: Paths) -> list[Match]:
    files = (table.file.parent / cell.replace("\\", "/") for cell in table.values("path"))
    entries = (paths.by_file.get(os.path.normpath(file)) for file in files)
    return [Match(entry, "", "", [row]) for row, entry in enumerate(entries) if entry]


def _by_id(cells: list[str], paths: Paths, are_subjects: bool) -> list[Match]:
    """For each entry, the outermost name in its path that holds one of these IDs."""
    rows, typed = defaultdict(list), defaultdict(list)
    for row, cell in enumerate(cells):
        if cell:
            rows[id_key(cell)].append(row)
            typed[cell].append(row)
    matches = []
    for key, numbers in rows.items():
        found = paths.by_id.get(key, [])
        if not found and len({own for _, own, _ in paths.by_number.get(key, [])}) == 1:
            found = paths.by_number[key]
        # If the table has both 007 and 7, each takes its own folder.
        matches += [Match(*where, typed.get(where[2]) or numbers) for where in found]
    # Folders 0 and 1 are classes, unless the table has few patients besides.
    numbered = {m.name for m in matches if m.name == m.entry.label and m.name.isdigit()}
    if not are_subjects or 2 * len(numbered) < len(rows):
        matches = [m for m in matches if not (m.name == m.entry.label and m.name in numbered)]
    # Where folders are named by the bare ID, 1_2 is not a visit of 1, nor 5.png a scan of 5.
    if any(m.name == m.spelling and _is_folder(m) for m in matches):
        matches = [m for m in matches if not _may_be_another(m)]
    matches.sort(key=lambda m: (-m.entry.path.find(m.name), len(m.spelling)))
    return list({match.entry.path: match for match in matches}.values())


def _is_folder(match: Match) -> bool:
    return match.name in match.entry.path.split("/")[:-1]


def _may_be_another(match: Match) -> bool:
    if not _is_folder(match):
        return match.spelling.isdigit()
    return has_digit(split_visit(match.name)[0][len(match.spelling) :])


def _agreed(cells: list[str], rows: list[int]) -> str:
    values = {cells[row] for row in rows}
    return values.pop() if len(values) == 1 else ""


def _filled(cells: dict[str, str]) -> dict[str, str]:
    return {name: cell for name, cell in cells.items() if cell}
