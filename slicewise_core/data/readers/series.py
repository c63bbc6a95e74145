"""Sorting DICOM files into series."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")

# A file's path, and its mask's or "".
Pair = tuple[str, str]


class Header(NamedTuple):
    """What a DICOM file says about its place.

    Attributes:
        patient: The patient ID.
        series: Equal for files that stack into one volume; "" for a file that stands alone.
        position: Millimetres along the slices' normal, or 0 if the file does not say.
        instance: The instance number, or 0.
    """

    patient: str
    series: str
    position: float
    instance: int
    height: int
    width: int


def sort_into_series(headers: Mapping[Pair, Header]) -> list[list[Pair]]:
    """Each series' files, in order.

    Two files in the same place mean a copied series, or a UID that an anonymiser gave to all.
    Each folder is then a series, or failing that each file.
    """

    def place(pair: Pair) -> tuple[float, int]:
        return headers[pair].position, headers[pair].instance

    def stacks(pairs: list[Pair]) -> bool:
        return len(set(map(place, pairs))) == len(pairs)

    series: list[list[Pair]] = []
    for same_uid in _group(headers, lambda pair: headers[pair].series or pair):
        parts = [same_uid] if stacks(same_uid) else _group(same_uid, lambda p: Path(p[0]).parent)
        for part in parts:
            series += [sorted(part, key=place)] if stacks(part) else [[pair] for pair in part]
    return series


def _group(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
