"""Telling masks from scans by their names, and finding the scans that each belongs to."""

import os
import re
from collections import defaultdict
from pathlib import Path

from slicewise_core.data.sources.listing import Entry, left_out, some_of
from slicewise_core.data.sources.names import (
    kind_of,
    names_a_person,
    parts_of,
    visit_in,
    without_sequence,
    words_of,
)
from slicewise_core.data.sources.sequences import sequence_word

IMAGE_FOLDERS = {"image", "images", "img", "imgs", "scans", "imagestr", "imagests"}
_MASK_FOLDERS = {"mask", "masks", "labels", "seg", "segs", "segmentation", "segmentations"}
_MASK_FOLDERS |= {"labelstr", "labelsts", "gt", "ground_truth", "groundtruth", "annotations"}
_MASK_WORDS = "mask|msk|seg|segm|segmentation|label"
_MASK_ENDING = re.compile(rf"(^|[_.-])({_MASK_WORDS})$")
_IMAGE_ENDING = re.compile(r"(^|[_.-])(image|img)$")
# Volumes have more names for masks, and those need not come last.
_VOLUME_MASK_WORD = re.compile(rf"{_MASK_WORDS}|labels|[adf]seg|probseg|(brain|lesion|tumou?r)mask")
# These also name classes, so they mark a mask only beside a scan of the same name.
_LESION_WORDS = {"tumor", "tumour", "lesion", "roi", "truth", "gt"}
_ANATOMY = re.compile(
    r"(brain|head|skull|tissue|parenchyma)[_-]?(mask|seg)|[adf]seg|probseg", re.IGNORECASE
)


def looks_like_mask(path: str) -> bool:
    *folders, name = parts_of(path.lower())
    if _MASK_FOLDERS.intersection(folders) or _MASK_ENDING.search(name):
        return True
    return kind_of(path) == "volume" and any(map(_VOLUME_MASK_WORD.fullmatch, words_of(name)))


def separate_masks(paths: list[str]) -> tuple[list[str], list[str]]:
    """The scans and the masks. If every file looks like a mask, they are the scans."""
    masks = set(filter(looks_like_mask, paths))
    volumes = [path for path in paths if path not in masks and kind_of(path) == "volume"]
    lesions = {path for path in volumes if _LESION_WORDS & {*words_of(parts_of(path)[-1])[-1:]}}
    if lesions:
        studies = {_study_name(path) for path in volumes if path not in lesions}
        masks |= {path for path in lesions if _study_name(path) in studies}
    if len(masks) == len(paths):
        return paths, []
    return [path for path in paths if path not in masks], [path for path in paths if path in masks]


def attach_masks(
    root: Path, entries: list[Entry], masks: list[str], wanted: str | None, notes: list[str]
) -> None:
    """Give each entry the mask of its own name, else of its study's name, else of its patient.

    Args:
        root: The folder that the paths start from.
        entries: The scans, with the subjects and studies that their folders give.
        masks: The masks' paths.
        wanted: Text that the paths of the masks to use contain.
        notes: Takes a sentence on the masks that are left out.
    """
    if not masks:
        return
    usable = [mask for mask in masks if (wanted or "").casefold() in mask.casefold()]
    named = {_own_name(mask): mask for mask in usable}
    chosen = {entry.path: named.get(_own_name(entry.path), "") for entry in entries}
    lesions = [m for m in usable if kind_of(m) == "volume" and (wanted or not _ANATOMY.search(m))]
    rivals: set[str] = set()
    for path, found in _candidates(entries, lesions).items():
        if not chosen[path] and len(found) == 1:
            chosen[path] = found[0]
        elif not chosen[path]:
            rivals.update(found)
    for entry in entries:
        entry.mask = chosen[entry.path] and os.path.normpath(root / chosen[entry.path])
    if rivals:
        notes.append(
            f"Some scans have several masks, so none of these is used: {some_of(sorted(rivals))}. "
            "Pick by a part of the name with --data.columns.mask TEXT."
        )
    if unused := sorted({*masks} - {*chosen.values()} - rivals):
        notes.append(left_out(unused, "that no scan takes as its lesion mask", "mask"))


def _candidates(entries: list[Entry], masks: list[str]) -> dict[str, list[str]]:
    """The masks that could be each scan's, by the scan's path."""
    if not masks:
        return {}
    by_name, by_folder, volumes = defaultdict(list), defaultdict(list), defaultdict(list)
    for entry in entries:
        if kind_of(entry.path) == "volume":
            by_name[_study_name(entry.path)].append(entry)
            volumes[entry.path.rpartition("/")[0]].append(entry)
        if entry.subject and kind_of(entry.path) != "image":
            for folder in {*entry.path.split("/")[:-1]} or {""}:
                by_folder[folder].append(entry)
    of_one_subject = {
        folder: inside
        for folder, inside in by_folder.items()
        if len({entry.hint for entry in inside}) == 1
    }
    named, nearby = defaultdict(list), defaultdict(list)
    for mask in masks:
        namesakes = by_name.get(_study_name(mask), [])
        folder, _, name = mask.rpartition("/")
        if not namesakes and not _study_name(name) and len(volumes[folder]) == 1:
            namesakes = volumes[folder]  # A plain mask.nii is that of the one scan beside it.
        for entry in namesakes:
            named[entry.path].append(mask)
        for entry in [] if namesakes else _of_same_patient(mask, of_one_subject):
            nearby[entry.path].append(mask)
    return nearby | named


def _of_same_patient(mask: str, by_folder: dict[str, list[Entry]]) -> list[Entry]:
    """The scans of the one study whose patient folder has the name of a folder of the mask."""
    names = parts_of(mask)
    if any(names_a_person(name) and name not in by_folder for name in names[:-1]):
        return []
    scans = next((by_folder[name] for name in names[:-1] or [""] if name in by_folder), [])
    beside = [entry for entry in scans if entry.path.startswith(mask.rpartition("/")[0] + "/")]
    if not beside and (visit := visit_in(names)):
        scans = [entry for entry in scans if entry.study == visit]
    # A BIDS mask in a template's space does not lie on the raw scans.
    space = re.search(r"_space-([a-zA-Z0-9]+)", names[-1])
    if space and space[1] not in ("orig", "native") and not sequence_word(space[1]):
        return [entry for entry in beside or scans if space[0] in entry.path]
    scans = beside or scans
    return scans if len({(entry.subject, entry.study) for entry in scans}) == 1 else []


def _own_name(path: str) -> tuple[str, ...]:
    """What `x.png` shares with `x_mask.png`, and `images/x.png` with `masks/x.png`."""
    *folders, name = parts_of(path.lower())
    folders = [f for f in folders if f not in IMAGE_FOLDERS and f not in _MASK_FOLDERS]
    return (*folders, _IMAGE_ENDING.sub("", _MASK_ENDING.sub("", name)))


def _study_name(path: str) -> tuple[str, ...]:
    """What `x_t1.nii` shares with `x_flair.nii` and `x_tumor_seg.nii`."""
    *folders, name = _own_name(path)
    if re.search(r"(^|/)imagesT[rs]/", path):
        name = re.sub(r"_00\d\d$", "", name)  # nnU-Net's channel number
    words = without_sequence([name])
    words = [w for w in words if w not in _LESION_WORDS and not _VOLUME_MASK_WORD.fullmatch(w)]
    return (*without_sequence(folders), *words)
