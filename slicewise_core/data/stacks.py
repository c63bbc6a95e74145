"""Slices at their own size, with their masks' labels: a volume, or some lone slices, at a time."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from slicewise_core.data.readers.files import SharedContents
from slicewise_core.data.scans import Study
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.threads import map_ahead
from slicewise_core.data.volumes import decode_study

_PIXELS_PER_STACK = 2**21
_SHOWS_LESIONS = ("flair", "t1ce", "t2", "dwi")


class SliceStack(NamedTuple):
    """Slices of one shape.

    Attributes:
        rows: (N,) positions in the set.
        pixels: (N, C, H, W) uint8.
        labels: (N, H, W) labels of the user's masks, if there are any.
        is_volume: Whether the slices are those of one volume, in order, or unrelated.
    """

    rows: np.ndarray
    pixels: np.ndarray
    labels: np.ndarray | None
    is_volume: bool


def stream_stacks(slices: SliceSet, masks: bool = True) -> Iterator[SliceStack]:
    """Give every row once, read ahead in threads.

    Args:
        slices: The rows.
        masks: Whether the user's masks are wanted.
    """
    return map_ahead(partial(_load, slices, SharedContents(), masks), _rows_of_stacks(slices))


def lesion_sequence(slices: SliceSet) -> int:
    """Return the number of the channel that shows lesions best."""
    names = slices.sequences
    return next((names.index(name) for name in _SHOWS_LESIONS if name in names), 0)


def rows_of_studies(slices: SliceSet) -> list[np.ndarray]:
    """Return the rows of each volume, in the order of its slices, and of each lone slice."""
    rows_of: dict[Study, list[int]] = defaultdict(list)
    indices = slices.table["slice"].to_numpy()
    for row, study in enumerate(slices.studies):
        rows_of[study].append(row)
    return [np.array(sorted(rows, key=indices.__getitem__)) for rows in rows_of.values()]


def _rows_of_stacks(slices: SliceSet) -> Iterator[np.ndarray]:
    lone: dict[tuple[tuple[int, ...], bool], list[int]] = defaultdict(list)
    for rows in rows_of_studies(slices):
        study = slices.studies[rows[0]]
        if study.grid.shape[0] > 1:
            yield rows
        else:
            lone[study.grid.shape, bool(study.masked)] += rows.tolist()
    for ((_, height, width), _), alike in lone.items():
        step = max(_PIXELS_PER_STACK // (height * width), 1)
        yield from np.split(np.array(alike), range(step, len(alike), step))


def _load(slices: SliceSet, shared: SharedContents, masks: bool, rows: np.ndarray) -> SliceStack:
    first = slices.studies[rows[0]]
    if first.grid.shape[0] > 1:
        indices = slices.table["slice"].to_numpy()[rows]
        pixels, labels = decode_study(first, shared, masks=masks)
        labels = None if labels is None else labels[indices]
        return SliceStack(rows, pixels.swapaxes(0, 1)[indices], labels, True)
    lone = [decode_study(slices.studies[row], shared, masks=masks) for row in rows]
    marked = [labels[0] for _, labels in lone if labels is not None]
    pixels = np.stack([each[:, 0] for each, _ in lone])
    return SliceStack(rows, pixels, np.stack(marked) if marked else None, False)
