"""Sets that come twice: as they were, and augmented."""

import re

from slicewise_core.data.sources.listing import Entry, left_out, split_named

_AUGMENTED = r"augment(?:ed|ations?)?|(?<![a-z])aug(?![a-z])(?![\W_]*\d)"
_MARKER = re.compile(rf"[\W_]*(?:(?:un|non|not)[\W_]?)?(?:{_AUGMENTED}|originals?)[\W_]*", re.I)
_FILLER = re.compile(r"(data[ _-]?set|data|images?)?", re.IGNORECASE)


def original_name(name: str, holds_scans: bool) -> str:
    """What a folder's name says besides `augmented` or `original`.

    That is nothing, unless the rest is a split or, for a folder that holds scans, a class.
    """
    rest = _MARKER.sub("", name)
    if rest == name or split_named(rest):
        return rest
    return rest if holds_scans and not _FILLER.fullmatch(rest) else ""


def without_augmented(entries: list[Entry], notes: list[str]) -> list[Entry]:
    """Leave out the augmented copies of a class whose originals are there.

    A warped copy cannot always be traced to its original, so it would leak into a test part.
    """
    folders = {entry.path.rpartition("/")[0] for entry in entries}
    augmented = set(filter(_is_augmented, folders))
    if not augmented:
        return entries
    is_copy = [entry.path.rpartition("/")[0] in augmented for entry in entries]
    originals = {(e.split, e.label) for e, copy in zip(entries, is_copy, strict=True) if not copy}
    kept: list[Entry] = []
    dropped: list[Entry] = []
    for entry, copy in zip(entries, is_copy, strict=True):
        (dropped if copy and (entry.split, entry.label) in originals else kept).append(entry)
    if dropped:
        notes.append(left_out([entry.path for entry in dropped], "as augmented copies"))
    return kept


def _is_augmented(folder: str) -> bool:
    """Whether the innermost name that says either says `augmented`."""
    markers = _MARKER.findall(folder)
    return bool(markers) and bool(re.match(r"[\W_]*aug", markers[-1], re.IGNORECASE))
