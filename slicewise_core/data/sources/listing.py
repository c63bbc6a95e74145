"""What a source lists, before any file is opened."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from slicewise_core.data.readers.formats import is_scan
from slicewise_core.errors import SlicewiseError

SplitOrigin = Literal["column", "folders", "none"]

_SPLIT = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation|ate)?)?|dev)|(?P<test>test(?:ing)?))"
    r"(?:[ _-]?(?:set|data|dataset|images))?",
    re.IGNORECASE,
)
_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}


@dataclass(slots=True)
class Entry:
    """One listed file. Text is "" where unknown.

    Attributes:
        study: The subject's visit; "" is the subject's only one.
        sequence: What kind of scan this is, such as `t1` or `flair`.
        channels: The sequence of each channel, where a 4D file holds several.
        hint: Evidence that entries are one person's, such as a token of their paths. Entries
            with equal hints belong on one side of a split. It is never a known ID.
        covariates: The other columns of the manifest or clinical table, as text.
        slice: The manifest's `slice` cell.
        from_folder: Whether the manifest named the file's folder, not the file.
        problem: Why the file cannot be used, if that is clear from its name.
    """

    path: str
    file: str
    label: str = ""
    subject: str = ""
    mask: str = ""
    split: str = ""
    fold: str = ""
    study: str = ""
    sequence: str = ""
    slice: str = ""
    from_folder: bool = False
    problem: str = ""
    channels: tuple[str, ...] = ()
    hint: str = ""
    covariates: dict[str, str] = field(default_factory=dict)


class Listing(NamedTuple):
    """What a source holds."""

    entries: list[Entry]
    split_origin: SplitOrigin = "none"
    tables: tuple[Path, ...] = ()
    """The manifests and other tables that were read, which no command may replace."""
    notes: tuple[str, ...] = ()
    """Sentences on how the source was understood, and on what was left out."""


def split_named(name: str) -> str:
    """`train`, `val` or `test` for their usual spellings, else ""."""
    match = _SPLIT.fullmatch(name)
    return (match.lastgroup or "") if match else ""


def split_in(name: str) -> str:
    """The split that a name ends with, as in `BraTS2020_TrainingData`, else ""."""
    starts = [0, *(match.end() for match in re.finditer(r"[ _-]", name))]
    return next(filter(None, (split_named(name[start:]) for start in starts)), "")


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_FOLDERS


def files_under(root: Path) -> Iterator[tuple[Path, str, list[str]]]:
    """Each folder, its POSIX path from `root` as a prefix, and its files: sorted, through links."""
    visited: dict[str, tuple[Path, ...]] = {str(root): (root.resolve(),)}
    for folder, subfolders, names in os.walk(root, onerror=_warn, followlinks=True):
        place, above = Path(folder), visited.pop(folder)
        real = {name: (place / name).resolve() for name in subfolders if not is_clutter(name)}
        # A link back to a folder that we are in would never end.
        subfolders[:] = sorted(
            name for name in real if not any(seen.is_relative_to(real[name]) for seen in above)
        )
        visited |= {str(place / name): (*above, real[name]) for name in subfolders}
        prefix = "" if place == root else f"{place.relative_to(root).as_posix()}/"
        yield place, prefix, sorted(name for name in names if not is_clutter(name))


def scans_under(root: Path) -> Iterator[str]:
    """The POSIX paths of the scans under `root`, relative to it."""
    for place, prefix, names in files_under(root):
        yield from (prefix + name for name in names if is_scan(place, name))


def check_classes_are_trained(entries: list[Entry]) -> None:
    trained = {entry.label for entry in entries if entry.split in ("train", "")}
    if trained and (unknown := {entry.label for entry in entries} - trained):
        raise SlicewiseError(
            f"The test or validation part has a class that the training part lacks: "
            f"{some_of(sorted(unknown))}. Rename it to one of {some_of(sorted(trained), 20)}, "
            "or remove it."
        )


def some_of(names: Iterable[object], most: int = 5) -> str:
    """A short list for a message."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if texts[most:] else "")


def left_out(names: Sequence[object], reason: str, noun: str = "file") -> str:
    """A note that counts and names what is left out."""
    count = f"{len(names):,} {noun}{'s' * (len(names) != 1)}"
    return f"Left out {count} {reason}: {some_of(names, 3)}."


def _warn(error: OSError) -> None:
    logging.getLogger(__name__).warning("Cannot look in %s: %s.", error.filename, error.strerror)
