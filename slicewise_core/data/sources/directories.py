"""Listing a folder: by the manifests that it holds, or by its layout and clinical tables."""

import dataclasses
import os
from collections import defaultdict
from pathlib import Path

from slicewise_core.data.options import Columns
from slicewise_core.data.readers.formats import FORMAT_NAMES
from slicewise_core.data.sources.layouts.decathlon import split_of
from slicewise_core.data.sources.layouts.folders import FOLDER_LEVELS, list_folder
from slicewise_core.data.sources.layouts.masks import looks_like_mask
from slicewise_core.data.sources.listing import Entry, left_out, some_of, split_in
from slicewise_core.data.sources.names import names_a_collection, parts_of
from slicewise_core.data.sources.tables import clinical
from slicewise_core.data.sources.tables.columns import Table
from slicewise_core.data.sources.tables.contents import is_sound
from slicewise_core.data.sources.tables.labels import read_labels
from slicewise_core.data.sources.tables.manifests import is_manifest, read_manifest
from slicewise_core.errors import SlicewiseError


def manifests_among(
    tables: list[Table], scans: list[str], labelled: bool, notes: list[str]
) -> list[Table]:
    """The tables that decide what a folder holds: one manifest, one for each split, or none."""
    manifests = [table for table in tables if table.file.stem.lower() == "manifest"][:1]
    manifests = [table for table in manifests if is_manifest(table) or not table.has_ids()]
    if not manifests and (listing := list(filter(is_manifest, tables))):
        names = {name.casefold() for scan in scans for name in parts_of(scan)}
        manifests = [table for table in listing if _labels_scans(table, names)]
        manifests = [table for table in manifests if is_sound(table, labelled, notes)]
    if len({*map(_split_of_table, manifests)} - {""}) == len(manifests) or len(manifests) == 1:
        return manifests
    files = some_of(table.file.name for table in manifests)
    if labelled:
        raise SlicewiseError(
            f"{manifests[0].file.parent} holds several manifests: {files}. "
            "Give one of them as the source."
        )
    notes.append(f"None of the manifests {files} is used. To use one, give it as the source.")
    return []


def list_by_manifests(
    root: Path, scans: list[str], manifests: list[Table], labelled: bool, notes: list[str]
) -> list[Entry]:
    """The manifests' rows. With no need of labels, the folder's other scans follow them."""
    inside = f"{root}{os.sep}"
    files = some_of(table.file.relative_to(root).as_posix() for table in manifests)
    notes.append(f"The scans are listed in {files}.")
    entries = []
    for table in manifests:
        for entry in read_manifest(table, labelled, notes):
            entry.split = entry.split or (_split_of_table(table) if manifests[1:] else "")
            if entry.file.startswith(inside):
                entry.path = entry.file.removeprefix(inside).replace(os.sep, "/")
            entries.append(entry)
    listed = {file for entry in entries for file in (entry.file, entry.mask)}
    unlisted = [path for path in scans if os.path.normpath(inside + path) not in listed]
    others = [path for path in unlisted if not looks_like_mask(path)]
    if others and labelled:
        notes.append(left_out(others, "that no row lists"))
    elif others:
        layout = list_folder(root, unlisted, Columns(), False, notes)
        entries += [dataclasses.replace(entry, label="", split="") for entry in layout.entries]
    return entries


def list_by_layout(
    root: Path,
    scans: list[str],
    tables: list[Table],
    columns: Columns,
    labelled: bool,
    notes: list[str],
    is_source: bool = False,
) -> list[Entry]:
    """The folder's scans, with what its folders' names and its clinical tables say of them.

    If the one table `is_source`, it decides the labels, and only its patients are listed.
    """
    if not scans:
        raise SlicewiseError(f"{root} holds no {FORMAT_NAMES} files.")
    entries, question = list_folder(root, scans, columns, labelled, notes)
    for entry in entries:
        if split := split_of(entry):  # The folder above imagesTr is the task's.
            entry.split, entry.label = entry.split or split, ""
    joins = _join(entries, tables, labelled, notes)
    if is_source:
        entries = _only_joined(entries, tables[0], joins, notes)
    if labelled:
        _check_named_columns(root, joins, columns, entries)
    sources = []
    for join in joins:
        if columns.label not in FOLDER_LEVELS and (
            labels := clinical.find_label(join.table, notes)
        ):
            sources.append((join, labels))
        clinical.fill_in(join)
    try:
        if sources:
            _take_labels(entries, sources, is_source or bool(columns.label), notes)
        elif question:
            raise SlicewiseError(
                f"{question} {_no_labels(root, joins, tables)}" if joins else question
            )
        elif not any(entry.label for entry in entries):
            raise _no_labels(root, joins, tables)
        elif columns.label and columns.label not in FOLDER_LEVELS:
            raise joins[0].table.missing("label") if joins else _no_labels(root, joins, tables)
    except SlicewiseError:
        if labelled:
            raise
    _drop_unscorable_split(entries)
    return entries


def _drop_unscorable_split(entries: list[Entry]) -> None:
    """Challenges publish their test part with no labels or masks. That leaves no split."""
    held_out = [entry for entry in entries if entry.split in ("val", "test")]
    has_patients = any(entry.subject or entry.hint or split_of(entry) for entry in entries)
    if has_patients and not any(entry.label or entry.mask for entry in held_out):
        for entry in entries:
            entry.split = ""


def _split_of_table(table: Table) -> str:
    """The split of `train.csv`, `train_labels.csv` or `train/_classes.csv`."""
    stem = table.file.stem
    return split_in(stem) or split_in(stem.partition("_")[0]) or split_in(table.file.parent.name)


def _labels_scans(table: Table, names: set[str]) -> bool:
    """Whether a table gives labels, or could, to files or folders with these names."""
    paths = table.values("path") if "path" in table.found else table.rows[0][1]
    listed = {parts_of(path.replace("\\", "/").rstrip("/"))[-1].casefold() for path in paths}
    if not ({*listed, *(name.lstrip("0") for name in listed)} & _with_bare_numbers(names)):
        return False
    labels = read_labels(table, [])
    promises_labels = any(word in table.file.stem.lower() for word in ("label", "class", "truth"))
    return any(labels.values) if labels else promises_labels


def _with_bare_numbers(names: set[str]) -> set[str]:
    return names | {name.lstrip("0") for name in names if name.isdigit()}


def _join(
    entries: list[Entry], tables: list[Table], labelled: bool, notes: list[str]
) -> list[clinical.Join]:
    paths = clinical.Paths(entries if tables else [])
    joins, unused = [], []
    for table in tables:
        join = clinical.join(table, paths)
        if not join:
            unused.append(table.file.name)
        elif is_sound(table, labelled, notes):
            joins.append(join)
            notes.append(clinical.describe(join))
    if unused:
        notes.append(
            f"Not used, since no column of IDs fits the scans' paths: {some_of(unused)}. "
            "Name one with --data.columns.subject NAME."
        )
    return joins


def _only_joined(
    entries: list[Entry], table: Table, joins: list[clinical.Join], notes: list[str]
) -> list[Entry]:
    if not joins:
        raise table.missing("path")
    joined = {match.entry.path for match in joins[0].matches}
    if others := [entry.path for entry in entries if entry.path not in joined]:
        notes.append(left_out(others, f"that {table.file.name} has no row for"))
    return [entry for entry in entries if entry.path in joined]


def _check_named_columns(
    root: Path, joins: list[clinical.Join], columns: Columns, entries: list[Entry]
) -> None:
    for role, name in dataclasses.asdict(columns).items():
        is_used = role == "label" and (name in FOLDER_LEVELS or joins)
        is_used = is_used or (role == "mask" and any(entry.mask for entry in entries))
        if name and not is_used and not any(role in join.table.found for join in joins):
            raise SlicewiseError(
                f"{root} holds no table of its scans with the column {name!r}. "
                "Give the manifest itself as the source."
            )


def _take_labels(
    entries: list[Entry],
    sources: list[tuple[clinical.Join, list[str]]],
    is_decided: bool,
    notes: list[str],
) -> None:
    """Label the entries from the tables, unless class folders already say the same."""
    given: dict[str, str] = {}
    names = []
    for join, labels in sources:
        table = join.table
        column = table.header[table.found["label"]] if "label" in table.found else "one-hot"
        names.append(f"the column {column} of {table.file.name}")
        for match, label in zip(join.matches, clinical.labels_of(join, labels), strict=True):
            if label and given.setdefault(match.entry.path, label) != label:
                raise SlicewiseError(
                    f"The labels could be {' or '.join(names)}, which differ for {match.spelling}. "
                    "Give one of the tables as the source."
                )
    by_folder = defaultdict(set)
    for entry in entries:
        if entry.label and entry.path in given and not names_a_collection(entry.label):
            by_folder[entry.label].add(given[entry.path])
    if by_folder and not is_decided:
        classes = set.union(*by_folder.values())
        if len(classes) == len(by_folder) == sum(map(len, by_folder.values())):
            return
        if len(by_folder) > 1:
            raise SlicewiseError(
                f"The classes could be the folders {some_of(sorted(by_folder))}, or {names[0]} "
                f"({some_of(sorted(classes))}). Say which with --data.columns.label folder or "
                "--data.columns.label COLUMN."
            )
    for entry in entries:
        entry.label = given.get(entry.path, "")
    notes.append(f"The labels are {' and '.join(names)}.")


def _no_labels(root: Path, joins: list[clinical.Join], tables: list[Table]) -> SlicewiseError:
    if joins:
        columns = dict.fromkeys(name for join in joins for name in join.table.header)
        return SlicewiseError(
            f"Which column of {some_of(join.table.file.name for join in joins)} is the class? "
            f"Name it with --data.columns.label NAME. The columns are {some_of(columns, 30)}."
        )
    names = some_of(table.file.name for table in tables)
    unused = f" No row of {names} has a label and the path or ID of a scan." if tables else ""
    return SlicewiseError(
        f"{root} has no labels.{unused} Put each class in a folder of its own, give a manifest "
        "with the columns path and label, or add a table with the columns subject and label. If "
        "the classes are folders named like patients or sequences, add --data.columns.label folder."
    )
