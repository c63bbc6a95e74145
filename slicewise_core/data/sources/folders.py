"""Labels, splits and masks from the names of folders."""

import logging
import os
import re
from itertools import groupby
from pathlib import Path

from slicewise_core.data.readers.formats import without_suffix
from slicewise_core.data.sources.listing import Entry, Listing, some_of, split_named
from slicewise_core.errors import SlicewiseError

logger = logging.getLogger(__name__)

_IMAGE_FOLDERS = {"image", "images", "img", "imgs", "scans"}
_MASK_FOLDERS = {"mask", "masks", "labels", "seg", "segs", "segmentation", "segmentations"}
_MASK_ENDING = re.compile(r"[_.-](mask|seg|segmentation|label)$")
_IMAGE_ENDING = re.compile(r"[_.-](image|img)$")


def list_folder(root: Path, paths: list[str], labelled: bool) -> Listing:
    """List the scans at `paths` under `root`. If `labelled`, those with no class are left out."""
    masks = pair_masks(paths)
    prefix = f"{root}{os.sep}"
    entries = [
        Entry(path, os.path.normpath(prefix + path), mask=mask and os.path.normpath(prefix + mask))
        for path, mask in masks.items()
    ]
    folders = [entry.path.rpartition("/")[0] for entry in entries]
    meanings = _interpret(set(folders), labelled)
    for entry, folder in zip(entries, folders, strict=True):
        entry.split, entry.label = meanings[folder]
    if labelled:
        entries = _only_labelled(root, entries)
    return Listing(entries, "folders" if any(entry.split for entry in entries) else "none")


def looks_like_mask(path: str) -> bool:
    *folders, name = without_suffix(path).lower().split("/")
    return bool(_MASK_FOLDERS.intersection(folders) or _MASK_ENDING.search(name))


def pair_masks(paths: list[str]) -> dict[str, str]:
    """Map each scan to its mask or "": `x_mask.png` beside `x.png`, or `masks/` by `images/`."""

    def shared_name(path: str) -> tuple[str, ...]:
        *folders, name = without_suffix(path).lower().split("/")
        folders = [f for f in folders if f not in _IMAGE_FOLDERS and f not in _MASK_FOLDERS]
        return (*folders, _IMAGE_ENDING.sub("", _MASK_ENDING.sub("", name)))

    masks = {path: shared_name(path) for path in paths if looks_like_mask(path)}
    if len(masks) in (0, len(paths)):
        return dict.fromkeys(paths, "")
    mask_named = {name: path for path, name in masks.items()}
    pairs = {path: mask_named.get(shared_name(path), "") for path in paths if path not in masks}
    if unused := masks.keys() - pairs.values():
        logger.warning("Left out, as masks that match no scan: %s.", some_of(sorted(unused)))
    return pairs


def _interpret(folders: set[str], labelled: bool) -> dict[str, tuple[str, str]]:
    """Each folder's split and label."""
    levels = _unwrap({folder: _telling_names(folder) for folder in sorted(folders)})
    # Unzipping makes train/train/glioma.
    levels = {folder: [name for name, _ in groupby(names)] for folder, names in levels.items()}
    nested = [names for names in levels.values() if names]
    # The split is the first level, as in train/glioma, or the second, as in glioma/train.
    split_first = any(split_named(names[0]) == "train" and names[1:] for names in nested)
    split_first = split_first or all(split_named(names[0]) for names in nested)
    split_second = not split_first and all(names[1:] and split_named(names[1]) for names in nested)

    meanings = {}
    for folder, names in levels.items():
        first, second, *_ = *names, "", ""
        if split_first:
            meanings[folder] = (split_named(first), second) if split_named(first) else ("", "")
        else:
            meanings[folder] = (split_named(second) if split_second else "", first)
    if labelled and not split_first:
        _refuse_nested_copy(nested)

    spelling: dict[str, str] = {}
    for _, label in sorted(meanings.values(), key=lambda meaning: meaning[0] != "train"):
        spelling.setdefault(label.casefold(), label)
    return {f: (split, spelling[label.casefold()]) for f, (split, label) in meanings.items()}


def _telling_names(folder: str) -> list[str]:
    return [name for name in folder.split("/") if name and name.lower() not in _IMAGE_FOLDERS]


def _unwrap(levels: dict[str, list[str]]) -> dict[str, list[str]]:
    """Drop the outer folders that wrap everything but a few loose files."""
    while True:
        nested = [names for names in levels.values() if names]
        if len({names[0] for names in nested}) != 1 or all(len(names) == 1 for names in nested):
            return levels
        levels = {folder: names[1:] for folder, names in levels.items()}


def _refuse_nested_copy(nested: list[list[str]]) -> None:
    classes = {names[0] for names in nested}
    for outer, group in groupby(sorted(nested), key=lambda names: names[0]):
        inner = {names[1] for names in group if names[1:]}
        if len(inner) > 1 and inner == classes - {outer}:
            raise SlicewiseError(
                f"The folder {outer} holds the classes {some_of(sorted(inner))} again. "
                "Give that folder as the source, or move it away."
            )


def _only_labelled(root: Path, entries: list[Entry]) -> list[Entry]:
    loose = [entry.path for entry in entries if not entry.label]
    if len(loose) == len(entries):
        raise SlicewiseError(
            f"{root} has no labels. Put each class in a folder of its own, or give a manifest "
            "with the columns path and label."
        )
    if loose:
        logger.warning("Left out, because they are in no class folder: %s.", some_of(loose))
    return [entry for entry in entries if entry.label]
