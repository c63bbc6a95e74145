"""Which DICOM files are one series, and how a volume's frames are stacked."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from slicewise_core.data.readers.geometry import Volume, nearest_axes
from slicewise_core.errors import SlicewiseError

Item = TypeVar("Item")

# A file's path, and its mask's or "".
Pair = tuple[str, str]
# A file's number in its series, and a frame's number in that file.
Frame = tuple[int, int]

# How far a slice may lie from its place in an even stack, in steps.
_EVEN = 0.1


class Header(NamedTuple):
    """What a DICOM file says of itself. Text is "" where it says nothing.

    Attributes:
        patient: The patient ID.
        study: The study's UID.
        left_out: What the file is, if it is not a scan.
        series: The series' UID.
        alike: Equal for files that could be of one series.
        acquisition: Equal for files with the same series number, description, orientation and
            contrast.
        identity: Equal for copies of a file.
        corner: The position of its first pixel, if it has one.
        place: Its position and instance number.
        secondary: Whether it is a secondary capture with no position. That is a page of text in
            a study, but on its own a converted picture.
        descriptions: The series' description and the protocol's name.
        scanner: The manufacturer, the model and the field strength.
    """

    patient: str = ""
    study: str = ""
    left_out: str = ""
    series: str = ""
    alike: str = ""
    acquisition: str = ""
    identity: str = ""
    corner: Sequence[float] = ()
    place: str = ""
    shape: Sequence[int] = ()
    frames: int = 1
    mosaic: bool = False
    secondary: bool = False
    descriptions: Sequence[str] = ()
    contrast_agent: bool = False
    scanner: Sequence[str] = ()


def group_by(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def sort_into_series(headers: Mapping[Pair, Header]) -> list[list[Pair]]:
    """Each series' files, whatever an anonymiser did to their UIDs."""

    def folder(pair: Pair) -> Path:
        return Path(pair[0]).parent

    series, lone = [], []
    for same in group_by(headers, lambda pair: (headers[pair].series or pair, headers[pair].alike)):
        # Two folders with a file in the same place hold copies, or people who share a UID.
        folders_at = Counter(place for place, _ in {(headers[p].place, folder(p)) for p in same})
        if len({headers[pair].identity for pair in same}) == 1:
            lone += same
        else:
            series += group_by(same, folder) if max(folders_at.values()) > 1 else [same]
    # Files with a UID each are a series if they are alike and evenly spaced along a line.
    for alike in group_by(lone, lambda p: (folder(p), headers[p].alike, headers[p].acquisition)):
        corners = {tuple(headers[pair].corner) for pair in alike}
        is_series = len(corners) > 2 and () not in corners and _in_even_steps(np.array([*corners]))
        series += [alike] if is_series else [[pair] for pair in alike]
    return series


def find_captures(series: list[list[Pair]], headers: Mapping[Pair, Header]) -> set[Pair]:
    """The secondary captures of studies that also have a volume."""

    def study(pair: Pair) -> set[tuple[str, object]]:
        header, folder = headers[pair], Path(pair[0]).parent
        places = [header.study] if header.study else [folder, folder.parent]
        return {(header.patient, place) for place in places}

    scanned: set[tuple[str, object]] = set()
    for first, *others in series:
        header = headers[first]
        if not header.secondary and (others or header.frames > 1 or header.mosaic):
            scanned |= study(first)
    captures = (s for s in series if headers[s[0]].secondary and study(s[0]) & scanned)
    return {pair for pairs in captures for pair in pairs}


def is_one_stack(headers: Sequence[Header]) -> bool:
    """Whether files are alike and each in a place of its own, which leaves nothing to sort out."""
    corners = {tuple(header.corner) for header in headers} - {()}
    kinds = {(header.acquisition, header.frames) for header in headers}
    return len(corners) == len(headers) and kinds == {(headers[0].acquisition, 1)}


def stack(frames: Sequence[Volume]) -> tuple[Volume, list[int]]:
    """Stack frames so that `Volume.cut` keeps their order, and give that order."""
    grid, order = frames[0].grid, list(range(len(frames)))
    if len(frames) == 1:
        return frames[0], order
    if any(frame.grid.shape != grid.shape for frame in frames):
        raise SlicewiseError("the slices of its series differ in size or orientation")
    if grid.affine is None:
        values = np.concatenate([frame.values for frame in frames])
        return Volume(values, replace(grid, shape=values.shape)), order

    affine = grid.affine.copy()
    affine[:, 2] *= np.sign(affine[nearest_axes(affine[:3, :3].T)[2], 2])
    placed = all(frame.grid.placed for frame in frames)
    spacing = grid.spacing
    if placed:
        corners = np.array([f.grid.affine[:3, 3] for f in frames if f.grid.affine is not None])
        heights = corners @ affine[:3, 2] / np.linalg.norm(affine[:3, 2])
        order = np.argsort(heights, kind="stable").tolist()
        placed = bool(np.ptp(heights) > 0) and _in_even_steps(corners)
        step = (corners[order[-1]] - corners[order[0]]) / (len(frames) - 1)
        affine[:3, 3] = corners[order[0]]
        if placed:
            affine[:3, 2] = step
        spacing = (*spacing[:2], round(float(np.linalg.norm(step)), 4) if placed else np.nan)
    values = np.concatenate([frames[index].values.T for index in order]).T
    grid = replace(grid, shape=values.shape, affine=affine, spacing=spacing, placed=placed)
    return Volume(values, grid), order


def _in_even_steps(corners: np.ndarray) -> bool:
    corners = corners[np.argsort(corners[:, np.ptp(corners, axis=0).argmax()])]
    even = np.linspace(corners[0], corners[-1], len(corners))
    return bool(abs(corners - even).max() <= _EVEN * np.linalg.norm(even[1] - even[0]))
