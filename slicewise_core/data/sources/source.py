"""Listing a source: a folder, a manifest or one file."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from slicewise_core.data.options import Columns
from slicewise_core.data.readers.formats import FORMAT_NAMES
from slicewise_core.data.sources.folders import list_folder, looks_like_mask
from slicewise_core.data.sources.listing import (
    Entry,
    Listing,
    check_classes_are_trained,
    is_clutter,
    scans_under,
    some_of,
)
from slicewise_core.data.sources.manifests import read_manifest
from slicewise_core.data.sources.sheets import SHEET_SUFFIXES
from slicewise_core.errors import SlicewiseError

logger = logging.getLogger(__name__)


def list_source(source: Path | str, columns: Columns, labelled: bool) -> Listing:
    place = Path(os.path.normpath(Path(source).expanduser().absolute()))
    try:
        if not str(source) or not place.exists():
            raise SlicewiseError(f"No such file or folder: {source}")
        if place.is_dir():
            listing = _list_directory(place, columns, labelled)
        elif place.suffix.lower() in (*SHEET_SUFFIXES, ".txt"):
            listing = read_manifest(place, columns, labelled)
        elif place.suffix.lower() in (".xls", ".ods"):
            raise SlicewiseError(f"Cannot read {source}. Save it as xlsx or CSV.")
        elif labelled:
            raise SlicewiseError(
                f"{source} is one file, with no label. Give class folders, or a manifest "
                "(CSV or xlsx). Unpack an archive first."
            )
        else:
            listing = Listing([Entry(place.name, str(place))])
    except OSError as error:
        raise SlicewiseError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if labelled:
        check_classes_are_trained(listing.entries)
    return listing


def _list_directory(root: Path, columns: Columns, labelled: bool) -> Listing:
    paths = list(scans_under(root))
    manifests = _manifests_in(root, columns, labelled)
    if len(manifests) > 1 and labelled:
        raise SlicewiseError(
            f"{root} holds several manifests: {some_of(file.name for file in manifests)}. "
            "Give one of them as the source."
        )
    if len(manifests) == 1:
        return _list_by_manifest(root, paths, *manifests.popitem(), labelled)
    if not paths:
        raise SlicewiseError(f"{root} holds no {FORMAT_NAMES} files.")
    if labelled and columns != Columns():
        raise SlicewiseError(
            f"{root} holds no manifest with the columns that were named. "
            "Give the manifest itself as the source."
        )
    return list_folder(root, paths, labelled)


def _manifests_in(root: Path, columns: Columns, labelled: bool) -> dict[Path, Listing]:
    """The manifests at the top of a folder, or of the folders that wrap it."""
    children = sorted(child for child in root.iterdir() if not is_clutter(child.name))
    sheets = [c for c in children if c.suffix.lower() in SHEET_SUFFIXES and c.is_file()]
    for sheet in sheets:
        if sheet.stem.lower() == "manifest":
            return {sheet: read_manifest(sheet, columns, labelled)}
    # Any other table counts only if it gives labels to files that exist.
    manifests = {}
    for sheet in sheets:
        with suppress(SlicewiseError):
            listing = read_manifest(sheet, columns, labelled=False)
            if any(entry.label and Path(entry.file).is_file() for entry in listing.entries):
                manifests[sheet] = listing
    if labelled and len(manifests) == 1:
        return {sheet: read_manifest(sheet, columns, labelled) for sheet in manifests}
    folders = [child for child in children if child.is_dir()]
    if not manifests and len(folders) == 1 and not folders[0].is_symlink():
        return _manifests_in(folders[0], columns, labelled)
    return manifests


def _list_by_manifest(
    root: Path, paths: list[str], manifest: Path, listing: Listing, labelled: bool
) -> Listing:
    """The manifest's rows. With no need of labels, the folder's other scans follow them."""
    logger.info("Using the manifest %s.", manifest)
    inside = f"{root}{os.sep}"
    for entry in listing.entries:
        if entry.file.startswith(inside):
            entry.path = entry.file.removeprefix(inside).replace(os.sep, "/")
    listed = {file for entry in listing.entries for file in (entry.file, entry.mask)}
    unlisted = [path for path in paths if os.path.normpath(inside + path) not in listed]
    others = list_folder(root, unlisted, labelled=False).entries
    others = [entry for entry in others if not looks_like_mask(entry.path)]
    if not labelled:
        listing.entries.extend(Entry(entry.path, entry.file, mask=entry.mask) for entry in others)
    elif others:
        names = some_of(entry.path for entry in others)
        logger.warning("Left out, because %s does not list them: %s.", manifest.name, names)
    return listing
