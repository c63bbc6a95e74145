"""Labels, splits, subjects and masks from the names of folders."""

import os
import re
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from slicewise_core.data.options import Columns
from slicewise_core.data.sources.layouts.bids import without_by_products
from slicewise_core.data.sources.layouts.copies import original_name, without_augmented
from slicewise_core.data.sources.layouts.masks import IMAGE_FOLDERS, attach_masks, separate_masks
from slicewise_core.data.sources.layouts.patients import (
    name_by_root,
    name_subjects,
    patient_folders,
    prefer_dicom_ids,
    without_previews,
)
from slicewise_core.data.sources.listing import Entry, some_of, split_in, split_named
from slicewise_core.data.sources.names import (
    DOUBTFUL_SEQUENCES,
    has_digit,
    kind_of,
    names_a_collection,
    names_a_person,
    names_a_visit,
)
from slicewise_core.data.sources.sequences import sequence_named
from slicewise_core.errors import SlicewiseError

FOLDER_LEVELS = ("folder", "subfolder")
"""What `Columns.label` takes to say which level of folders names the classes."""

_VIEW = re.compile(r"ax(ial)?|cor(onal)?|sag(ittal)?|tra(nsverse)?|mri?|ct", re.IGNORECASE)
_STORES = {"rawdata", "derivatives", "anat", "nifti", "nii", "dicom", "dcm"}

Levels = dict[str, list[str]]


class Layout(NamedTuple):
    """A folder's scans, and what to ask before its folders are trusted as the classes."""

    entries: list[Entry]
    question: str = ""


def list_folder(
    root: Path, paths: list[str], columns: Columns, labelled: bool, notes: list[str]
) -> Layout:
    """List the scans at `paths` under `root`, with all that their folders' names say."""
    paths, masks = separate_masks(paths)
    prefix = f"{root}{os.sep}"
    entries = [Entry(p, os.path.normpath(prefix + p)) for p in without_by_products(paths, notes)]
    inside = defaultdict(list)
    for entry in entries:
        inside[entry.path.rpartition("/")[0]].append(entry)
    files = {f: [entry.path.rpartition("/")[2] for entry in inside[f]] for f in inside}

    splits, levels = _splits_and_levels(sorted(inside))
    patients = patient_folders(levels, files, first=int(columns.label in FOLDER_LEVELS))
    above = {folder: names[: patients.get(folder)] for folder, names in levels.items()}
    depth, question = _class_level(above, columns.label)
    labels = _one_spelling({f: "".join(above[f][depth : depth + 1]) for f in above}, splits)
    if labelled and columns.label not in FOLDER_LEVELS:
        _refuse_nested_copy(above)
    if columns.label not in FOLDER_LEVELS and _are_series(labels, files, labelled):
        labels = dict.fromkeys(labels, "")
    for folder, found in inside.items():
        for entry in found:
            entry.split, entry.label = splits[folder], labels[folder]
    if labelled:
        entries = without_augmented(entries, notes)

    def patient_of(folder: str) -> str:
        name = levels[folder][patients[folder]]
        return next(part for part in folder.split("/") if original_name(part, True) == name)

    folders = ((entry, entry.path.rpartition("/")[0]) for entry in entries if patients)
    name_subjects(((entry, patient_of(f)) for entry, f in folders if f in patients), notes)
    if not (labelled or patients or any(labels.values())):
        name_by_root(root.name, entries)
    entries = without_previews(entries, notes)
    attach_masks(root, entries, masks, columns.mask, notes)
    prefer_dicom_ids(entries)
    return Layout(entries, question)


def _splits_and_levels(folders: list[str]) -> tuple[dict[str, str], Levels]:
    """Each folder's split, and its other names from the first that tells folders apart."""
    levels = _unwrap({folder: _telling_names(folder) for folder in folders})
    # Unzipping makes train/train/glioma.
    levels = {folder: [name for name, _ in groupby(names)] for folder, names in levels.items()}
    nested = [names for names in levels.values() if names]
    # The split is the first level, as in train/glioma, or the second, as in glioma/train.
    split_first = any(split_named(names[0]) == "train" and names[1:] for names in nested)
    if split_first or all(split_named(names[0]) for names in nested):
        splits = {f: split_named(names[0]) if names else "" for f, names in levels.items()}
        return splits, {f: names[1:] if splits[f] else [] for f, names in levels.items()}
    if all(names[1:] and split_named(names[1]) for names in nested):
        splits = {f: split_named(names[1]) if names else "" for f, names in levels.items()}
        return splits, {folder: names[:1] + names[2:] for folder, names in levels.items()}
    # As in BraTS2020_TrainingData/MICCAI_BraTS2020_TrainingData/BraTS20_Training_001.
    parts = {names[0]: split_in(names[0]) for names in nested}
    if len({*parts.values()} - {""}) == len(parts) and all(names[1:] for names in nested):
        splits = {f: parts[names[0]] if names else "" for f, names in levels.items()}
        return splits, {f: [n for n in names if not split_in(n)] for f, names in levels.items()}
    return dict.fromkeys(levels, ""), levels


def _telling_names(folder: str) -> list[str]:
    *outer, last = folder.split("/")
    names = [*(original_name(name, False) for name in outer), original_name(last, True)]
    return [name for name in names if name and name.lower() not in IMAGE_FOLDERS | _STORES]


def _unwrap(levels: Levels) -> Levels:
    """Drop the outer folders that wrap everything but a few loose files."""
    while True:
        nested = [names for names in levels.values() if names]
        if len({names[0] for names in nested}) != 1 or all(len(names) == 1 for names in nested):
            return levels
        if names_a_person(nested[0][0]) and not any(names_a_person(n) for *_, n in nested):
            return levels
        levels = {folder: names[1:] for folder, names in levels.items()}


def _refuse_nested_copy(levels: Levels) -> None:
    inner: dict[str, set[str]] = defaultdict(set)
    for names in filter(None, levels.values()):
        inner[names[0]].update(names[1:2])
    for outer, subfolders in inner.items():
        if subfolders and subfolders == inner.keys() - {outer}:
            kind = "the classes" if len(subfolders) > 1 else "the folder"
            raise SlicewiseError(
                f"The folder {outer} holds {kind} {some_of(sorted(subfolders))} again. "
                "Give that folder as the source, or move it away."
            )


def _class_level(levels: Levels, wanted: str | None) -> tuple[int, str]:
    """The level of the class folders, and a question if another would fit as well."""
    if wanted in FOLDER_LEVELS:
        return FOLDER_LEVELS.index(wanted), ""
    inner: dict[str, set[str]] = defaultdict(set)
    for names in filter(None, levels.values()):
        inner[names[0]].update(name for name in names[1:2] if not _is_no_class(name))
    if inner and all(inner.values()) and all(map(_is_no_class, inner)):
        return 1, ""
    shared = set.intersection(*inner.values()) if len(inner) > 1 else set()
    if len(shared) > 1 and not all(map(has_digit, shared)):
        outer, below = some_of(sorted(inner)), some_of(sorted(shared))
        return 0, (
            f"The classes could be the folders {outer}, or their subfolders {below}. Say which "
            "with --data.columns.label folder or --data.columns.label subfolder."
        )
    if inner and all(map(names_a_collection, inner)):
        return 0, (
            f"The folders {some_of(sorted(inner))} look like sites or batches. If they are the "
            "classes, add --data.columns.label folder; if not, add a table of labels."
        )
    return 0, ""


def _is_no_class(name: str) -> bool:
    """Whether a name is that of a sequence, a plane, a site, a visit or a split."""
    is_view = sequence_named(name) not in ("", *DOUBTFUL_SEQUENCES) or _VIEW.fullmatch(name)
    return bool(is_view or names_a_collection(name) or names_a_visit(name) or split_named(name))


def _are_series(labels: dict[str, str], files: dict[str, list[str]], labelled: bool) -> bool:
    """Whether the would-be classes of volumes are their sequences or, in prediction, visits."""
    if any(kind_of(names[0]) == "image" for names in files.values()):
        return False
    names = {*labels.values()} - {""}
    return all(map(sequence_named, names)) or (not labelled and all(map(_is_no_class, names)))


def _one_spelling(labels: dict[str, str], splits: dict[str, str]) -> dict[str, str]:
    """Labels that differ only in case take the spelling of the training part."""
    spelling: dict[str, str] = {}
    for folder in sorted(labels, key=lambda folder: splits[folder] != "train"):
        spelling.setdefault(labels[folder].casefold(), labels[folder])
    return {folder: spelling[label.casefold()] for folder, label in labels.items()}
