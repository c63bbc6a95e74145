"""Listing a source: a folder, a table or one file."""

import os
from pathlib import Path

from slicewise_core.data.options import Columns
from slicewise_core.data.sources.directories import (
    list_by_layout,
    list_by_manifests,
    manifests_among,
)
from slicewise_core.data.sources.hints import hint_from_paths, link_similar_ids
from slicewise_core.data.sources.layouts.decathlon import describe_cases
from slicewise_core.data.sources.listing import (
    Entry,
    Listing,
    SplitOrigin,
    check_classes_are_trained,
    left_out,
)
from slicewise_core.data.sources.studies import form_studies
from slicewise_core.data.sources.tables.columns import Table, read_table
from slicewise_core.data.sources.tables.contents import folder_contents, read_tables
from slicewise_core.data.sources.tables.manifests import is_manifest, read_manifest
from slicewise_core.data.sources.tables.sheets import SHEET_SUFFIXES, UNREAD_SHEET_SUFFIXES
from slicewise_core.errors import SlicewiseError


def list_source(source: Path | str, columns: Columns, labelled: bool) -> Listing:
    """List the scans of a source, with all that is known of them before they are read.

    Args:
        source: A folder, a manifest, a clinical table beside its scans, or one scan.
        columns: The user's own names for the columns of tables.
        labelled: Whether labels are needed. Scans without one are then left out.
    """
    place = Path(os.path.normpath(Path(source).expanduser().absolute()))
    try:
        if not str(source) or not place.exists():
            raise SlicewiseError(f"No such file or folder: {source}")
        if place.is_dir():
            return _list_directory(place, columns, labelled)
        if place.suffix.lower() in (*SHEET_SUFFIXES, *UNREAD_SHEET_SUFFIXES, ".txt"):
            return _list_table(read_table(place, columns), columns, labelled)
        if labelled:
            raise SlicewiseError(
                f"{source} is one file, with no label. Give class folders, or a manifest "
                "(CSV or xlsx). Unpack an archive first."
            )
        return _complete([Entry(place.name, str(place))], [], [], False, False, [])
    except OSError as error:
        raise SlicewiseError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _list_directory(root: Path, columns: Columns, labelled: bool) -> Listing:
    notes: list[str] = []
    scans, sheets = folder_contents(root)
    # A file named manifest decides alone, whatever the state of the tables beside it.
    named = [sheet for sheet in sheets if sheet.stem.lower() == "manifest"][:1]
    tables = [read_table(named[0], columns)] if named else []
    tables = tables or read_tables(sheets, columns, labelled, notes)
    if manifests := manifests_among(tables, scans, labelled, notes):
        entries = list_by_manifests(root, scans, manifests, labelled, notes)
    else:
        tables = [table for table in tables if not (is_manifest(table) and "label" in table.found)]
        entries = list_by_layout(root, scans, tables, columns, labelled, notes)
    used = [table.file for table in manifests] or sheets
    return _complete(entries, manifests or tables, used, labelled, bool(manifests), notes)


def _list_table(table: Table, columns: Columns, labelled: bool) -> Listing:
    notes: list[str] = []
    if is_manifest(table):
        entries = read_manifest(table, labelled, notes)
    else:
        root = table.file.parent
        scans = folder_contents(root).scans if table.has_ids() else []
        if not scans:
            raise table.missing("path")
        entries = list_by_layout(root, scans, [table], columns, labelled, notes, is_source=True)
    return _complete(entries, [table], [table.file], labelled, is_manifest(table), notes)


def _complete(
    entries: list[Entry],
    tables: list[Table],
    files: list[Path],
    labelled: bool,
    is_listed: bool,
    notes: list[str],
) -> Listing:
    """Add what holds for every kind of source."""
    descriptions = describe_cases(entries, notes)
    if labelled:
        entries = _only_labelled(entries, notes)
        check_classes_are_trained(entries)
    hint_from_paths(entries)
    link_similar_ids(entries, notes)
    entries = form_studies(entries, is_listed, notes)
    origin: SplitOrigin = "column" if any("split" in t.found for t in tables) else "folders"
    if not any(entry.split for entry in entries):
        origin = "none"
    return Listing(entries, origin, (*files, *descriptions), tuple(dict.fromkeys(notes)))


def _only_labelled(entries: list[Entry], notes: list[str]) -> list[Entry]:
    unlabelled = [entry.path for entry in entries if not entry.label]
    if len(unlabelled) == len(entries):
        raise SlicewiseError(f"No scan has a label: the label of {unlabelled[0]} is blank.")
    if unlabelled:
        notes.append(left_out(unlabelled, "with no label"))
    return [entry for entry in entries if entry.label]
