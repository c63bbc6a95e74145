"""The folders of nnU-Net and the Medical Segmentation Decathlon."""

import json
import re
from collections import defaultdict
from pathlib import Path

from slicewise_core.data.readers.formats import without_suffix
from slicewise_core.data.sources.listing import Entry
from slicewise_core.data.sources.names import id_key, kind_of, split_visit
from slicewise_core.data.sources.sequences import canonical_names
from slicewise_core.errors import SlicewiseError

_SPLITS = {"imagesTr": "train", "imagesTs": "test"}
_CHANNEL = re.compile(r"(?P<case>.+)_(?P<number>00\d\d)")


def describe_cases(entries: list[Entry], notes: list[str]) -> list[Path]:
    """Fill in the cases and channels of scans in `imagesTr` or `imagesTs`.

    Returns:
        The `dataset.json` files that were read.
    """
    tasks = defaultdict(list)
    for entry in entries:
        if "imagesT" in entry.file and Path(entry.file).parent.name in _SPLITS:
            tasks[Path(entry.file).parents[1] / "dataset.json"].append(entry)
    for description, scans in tasks.items():
        channels = _channel_names(description) if description.is_file() else ()
        names = [without_suffix(Path(entry.file).name) for entry in scans]
        matches = [_CHANNEL.fullmatch(name) for name in names]
        # nnU-Net has a file per channel, numbered from 0000. The Decathlon has one per case.
        numbers = {int(match["number"]) for match in matches if match}
        is_per_channel = all(matches) and max(numbers) < (len(channels) or len(numbers))
        for entry, name, match in zip(scans, names, matches, strict=True):
            if match and is_per_channel:
                name, number = match["case"], int(match["number"])
                sequence = channels[number] if channels else f"channel{number}"
                entry.sequence = entry.sequence or sequence
            elif len(channels) == 1:
                entry.sequence = entry.sequence or channels[0]
            else:
                entry.channels = channels
            _name_case(entry, name)
        source = "dataset.json names the channels" if channels else "No dataset.json names"
        notes.append(f"{source} {', '.join(channels) or 'the channels'}.")
    return [description for description in tasks if description.is_file()]


def split_of(entry: Entry) -> str:
    """The split that an entry's folder stands for in these layouts, or ""."""
    return _SPLITS.get(entry.path.rpartition("/")[0].rpartition("/")[2], "")


def _name_case(entry: Entry, case: str) -> None:
    if kind_of(entry.file) == "image":  # A 2D case may be one slice of many.
        entry.study = entry.study or case
    elif not entry.subject:
        entry.subject, visit = split_visit(case)
        entry.study, entry.hint = entry.study or visit, entry.hint or id_key(entry.subject)


def _channel_names(description: Path) -> tuple[str, ...]:
    try:
        content = json.loads(description.read_bytes())
        named = content.get("channel_names") or content.get("modality") or {}
        typed = [str(named[number]) for number in sorted(named, key=int)]
    except (ValueError, AttributeError, TypeError) as error:
        raise SlicewiseError(f"Cannot read the channel names in {description}: {error}.") from error
    # nnU-Net also takes a normalisation's name here, the same for every channel.
    if len({name.casefold() for name in typed}) < len(typed):
        return tuple(f"channel{number}" for number in range(len(typed)))
    return tuple(map(canonical_names([typed]).__getitem__, typed))
