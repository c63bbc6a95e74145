"""Manifests: tables that list scans, with their labels and more."""

import dataclasses
from collections import Counter, defaultdict
from pathlib import Path

from slicewise_core.data.readers.formats import suffix_of
from slicewise_core.data.sources.layouts.bids import without_by_products
from slicewise_core.data.sources.layouts.masks import attach_masks, separate_masks
from slicewise_core.data.sources.layouts.patients import prefer_dicom_ids
from slicewise_core.data.sources.listing import Entry, left_out, scans_under, some_of, split_named
from slicewise_core.data.sources.names import (
    id_key,
    kind_of,
    names_a_person,
    parts_of,
    split_visit,
    subject_token,
    visit_in,
)
from slicewise_core.data.sources.sequences import canonical_names, sequence_named
from slicewise_core.data.sources.subjects import INFERRED, is_missing
from slicewise_core.data.sources.tables.columns import Table
from slicewise_core.data.sources.tables.finder import Finder
from slicewise_core.data.sources.tables.labels import read_labels, same_numbers
from slicewise_core.errors import SlicewiseError


def is_manifest(table: Table) -> bool:
    """Whether a table lists files, and is not one of patients."""
    return "path" in table.found or bool(_sequence_columns(table))


def read_manifest(table: Table, labelled: bool, notes: list[str]) -> list[Entry]:
    """The scans that a table lists. If `labelled`, it must have labels, though some be blank."""
    table = _with_a_row_per_file(table)
    # A row with neither path nor label is a note, or holds units.
    filled = map(any, zip(table.values("path"), table.values("label"), strict=True))
    rows = [row for row, is_filled in zip(table.rows, filled, strict=True) if is_filled]
    table = dataclasses.replace(table, rows=rows, found=dict(table.found))
    labels = read_labels(table, notes)
    for role in ("path", *table.named):
        if role not in table.found and not (role == "label" and labels):
            raise table.missing(role)
    if labelled and not labels:
        raise table.missing("label")
    table.check_shape()
    if not rows:
        raise SlicewiseError(f"{table.file} lists no files below its header.")
    _check_cells(table, labelled)
    _find_lesser_columns(table, notes)

    cells = {role: table.values(role) for role in ("path", "mask", "subject", "slice", "sequence")}
    cells |= {role: same_numbers(table.values(role), notes) for role in ("fold", "study")}
    cells["label"] = labels.values if labels else table.values("label")
    cells["split"] = list(map(split_named, table.values("split")))
    covariates = table.other_cells(labels.columns if labels else [])
    entries = [
        Entry(file="", covariates=others, **{role: cells[role][row] for role in cells})  # type: ignore[arg-type]
        for row, others in enumerate(covariates)
    ]
    _hint_from_groups(entries, table)
    _drop_false_subjects(entries, notes)
    _name_sequences(entries)
    return _find_files(entries, Finder(table.file.parent), notes)


def _sequence_columns(table: Table) -> list[int]:
    """The columns that are named for a sequence and hold the paths of scans."""
    named = [column for column in table.free() if sequence_named(table.header[column])]
    return [column for column in named if any(map(suffix_of, table.cells(column)))]


def _with_a_row_per_file(table: Table) -> Table:
    """Turn a table with a column for each sequence into one with a row for each."""
    columns = [] if "path" in table.found else _sequence_columns(table)
    if not columns:
        return table
    table.check_shape()
    kept = [column for column in range(len(table.header)) if column not in columns]
    subjects = Counter(zip(table.values("subject"), table.values("study"), strict=True))
    is_unique = "subject" in table.found and max(subjects.values()) == 1
    rows = []
    for (number, cells), study in zip(table.rows, table.values("study"), strict=True):
        cells = cells + [""] * (len(table.header) - len(cells))
        shared = [*(cells[column] for column in kept), study if is_unique else f"row{number}"]
        rows += [(number, [*shared, table.header[c], cells[c]]) for c in columns if cells[c]]
    found = {role: kept.index(column) for role, column in table.found.items()}
    found |= {"study": len(kept), "sequence": len(kept) + 1, "path": len(kept) + 2}
    header = [*(table.header[column] for column in kept), "(study)", "(sequence)", "(path)"]
    return dataclasses.replace(table, header=header, rows=rows, found=found)


def _check_cells(table: Table, labelled: bool) -> None:
    numbers = [number for number, _ in table.rows]
    paths, splits = (dict(zip(numbers, table.values(r), strict=True)) for r in ("path", "split"))
    table.refuse([number for number, path in paths.items() if not path], "no path")
    odd = {n: split for n, split in splits.items() if labelled and split and not split_named(split)}
    shown = some_of(map(repr, dict.fromkeys(odd.values())))
    table.refuse(list(odd), f"a split that is not train, val or test ({shown})")


def _find_lesser_columns(table: Table, notes: list[str]) -> None:
    """Give roles to columns whose names alone do not decide."""
    for column in table.free("modality|contrast|weighting|seriesdescription"):
        if "sequence" not in table.found and all(map(sequence_named, {*table.cells(column)})):
            table.found["sequence"] = column
    if "subject" in table.found:
        return
    groups, ids = table.free("group"), table.free("id|case")
    is_2d = any(kind_of(path) == "image" or not suffix_of(path) for path in table.values("path"))
    for column in ids:
        # On slices, an ID that never repeats numbers the rows.
        cells = list(filter(None, table.cells(column)))
        if "subject" not in table.found and (len({*cells}) < len(cells) or not is_2d):
            table.found["subject"] = column
            notes.append(f"The subjects are the column {table.header[column]}.")
    if "subject" not in table.found and groups:
        table.found["subject"] = groups[0]
    if "subject" not in table.found and (others := table.id_columns()):
        name = table.header[others[0]]
        notes.append(
            f"The column {name} is not taken for the subject. If it names patients, add "
            f"--data.columns.subject {name!r}."
        )


def _hint_from_groups(entries: list[Entry], table: Table) -> None:
    """The audit writes `group` beside `subject`: an inferred group, or one of its subjects."""
    for column in table.free("group"):
        members = defaultdict(set)
        for entry, group in zip(entries, table.cells(column), strict=True):
            members[group].add(entry.subject)
        if all(g.startswith(INFERRED) or g in subjects for g, subjects in members.items()):
            for entry in entries:
                group = entry.covariates.pop(table.header[column])
                entry.hint = "" if members[group] == {group} else group


def _drop_false_subjects(entries: list[Entry], notes: list[str]) -> None:
    """Blank the subjects that are placeholders, or groups that an audit inferred."""
    labels = defaultdict(set)
    for entry in entries:
        labels[entry.subject].add(entry.label)
    missing = {name for name in labels if name and is_missing(name, len(labels[name]))}
    for entry in entries:
        if entry.subject.startswith(INFERRED):
            entry.subject, entry.hint = "", entry.subject
        elif entry.subject in missing:
            entry.subject = ""
    if missing:
        notes.append(f"The subject {some_of(sorted(missing))} is taken to mean unknown.")


def _name_sequences(entries: list[Entry]) -> None:
    studies = defaultdict(set)
    for entry in entries:
        studies[entry.subject or entry.path, entry.study].add(entry.sequence)
    names = canonical_names(studies.values())
    for entry in entries:
        entry.sequence = names[entry.sequence]
    # With no subjects, a study's name still joins its sequences, unless it only counts visits.
    unknown = [e for e in entries if e.study and e.sequence and not (e.subject or e.hint)]
    if len({(e.study, e.sequence) for e in unknown}) == len({e.path for e in unknown}):
        for entry in unknown:
            entry.hint = f"study {entry.study}"


def _find_files(rows: list[Entry], finder: Finder, notes: list[str]) -> list[Entry]:
    """One entry for each row, or for each scan where the row names a folder."""
    folders = []
    for row in rows:
        row.path, mask = row.path.replace("\\", "/"), row.mask.replace("\\", "/")
        row.mask = ""
        try:
            row.file, row.from_folder = finder.find(row.path, row.label, is_mask=False)
            row.mask = mask and finder.find(mask, row.label, is_mask=True)[0]
        except SlicewiseError as error:
            row.problem, row.from_folder = str(error), False
        if row.from_folder and not (row.subject or row.hint):
            folders.append(row)
    _name_by_folder(folders)
    masks = {row.mask for row in rows}
    inner_notes: list[str] = []
    inside = {id(row): _inside(row, masks, inner_notes) for row in rows if row.from_folder}
    prefer_dicom_ids([entry for row in folders for entry in inside[id(row)]])
    listed = {file for scans in inside.values() for e in scans for file in (e.file, e.mask)} | masks
    if inner_notes:
        files = (Path(r.file, name) for r in rows if r.from_folder for name in _names_in(r))
        unused = [file for file in files if str(file) not in listed]
        notes.append(left_out(unused, "in listed folders, as neither scan nor sole lesion mask"))
    return [entry for row in rows for entry in inside.get(id(row)) or [row]]


def _name_by_folder(rows: list[Entry]) -> None:
    """A row that names a folder is one subject: the patient in its path, or else the folder."""
    uses = Counter(Path(file).name for file in {row.file for row in rows})
    for row in rows:
        *outer, name = *row.path.rstrip("/").split("/")[:-1], Path(row.file).name
        person = next(filter(names_a_person, [name, *reversed(outer)]), "")
        if uses[name] == 1 and person in ("", name):
            row.subject, visit = split_visit(name)
            row.study = row.study or visit
        else:
            row.subject = "/".join([*outer, name])
        row.hint = id_key(subject_token(person) or row.subject)


def _names_in(row: Entry) -> list[str]:
    return list(scans_under(Path(row.file)))


def _inside(row: Entry, given_masks: set[str], notes: list[str]) -> list[Entry]:
    """The scans in the folder that a row names, with their visits and masks."""
    folder = Path(row.file)
    names = [name for name in _names_in(row) if str(folder / name) not in given_masks]
    scans, masks = separate_masks(names)
    entries = []
    for name in without_by_products([f"{folder.name}/{scan}" for scan in scans], notes):
        below = parts_of(name)[1 : None if kind_of(name) == "volume" else -1]
        study = row.study or visit_in([part.removeprefix(folder.name) for part in below])
        file = str(folder.parent / name)
        entries.append(dataclasses.replace(row, path=name, file=file, study=study))
    if not row.mask:
        attach_masks(folder.parent, entries, [f"{folder.name}/{m}" for m in masks], None, notes)
    for entry in entries:
        entry.path = f"{row.path.rstrip('/')}/{entry.path.partition('/')[2]}"
    return entries
