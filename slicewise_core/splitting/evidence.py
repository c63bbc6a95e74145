"""What is known of each slice when slices are linked into patients."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Self

import cv2
import numpy as np
import pandas as pd

from slicewise_core.data.slices import SliceSet
from slicewise_core.splitting.fingerprints import is_blank

PICTURE_SIDE = 80
_SLICES_PER_VOLUME = 8  # at least, and under twice as many
_ROWS_PER_BLOCK = 128


@dataclass(frozen=True)
class Evidence:
    """One entry per slice in each field. Unknown text is "".

    Attributes:
        prints: (N, 1024) uint8 fingerprints.
        hashes: Of the pixels.
        subjects: Known IDs.
        scans: Equal for the slices of one volume.
        hints: Equal for slices that seem, by their source, to be one subject's.
        pictures: An 80 × 80 uint8 array, or `None` for a slice that is not looked at closely.
    """

    prints: np.ndarray
    hashes: np.ndarray
    subjects: np.ndarray
    scans: np.ndarray
    hints: np.ndarray
    pictures: np.ndarray

    @classmethod
    def of(cls, slices: SliceSet, prints: np.ndarray) -> Self:
        """Gather the evidence on slices whose fingerprints are already known."""
        rows = sampled_rows(slices.table, prints)
        pictures = np.full(len(slices), None)
        found = (pixels[0] for block in pixel_blocks(slices, rows) for pixels in block)
        for row, pixels in zip(rows, found, strict=True):
            clean = cv2.medianBlur(pixels, 3)  # against salt-and-pepper noise
            pictures[row] = cv2.resize(clean, (PICTURE_SIDE,) * 2, interpolation=cv2.INTER_AREA)
        names = ("pixel_hash", "subject", "scan", "hint")
        hashes, subjects, scans, hints = (slices.table[name].to_numpy(object) for name in names)
        return cls(prints, hashes, subjects, scans, hints, pictures)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, other: Self) -> Self:
        pairs = ([getattr(part, field.name) for part in (self, other)] for field in fields(self))
        return type(self)(*map(np.concatenate, pairs))

    def has_picture(self) -> np.ndarray:
        return np.array([picture is not None for picture in self.pictures], dtype=bool)

    def stacked_pictures(self, rows: np.ndarray) -> np.ndarray:
        stacked = np.array(list(self.pictures[rows]), dtype=np.uint8)
        return stacked.reshape(-1, PICTURE_SIDE, PICTURE_SIDE)


def sampled_rows(table: pd.DataFrame, prints: np.ndarray) -> np.ndarray:
    """The rows to look at closely: every loose slice that is not blank, and a few of a volume."""
    shown = table[["scan", "slice"]].reset_index(drop=True)[~is_blank(prints)]
    positions = shown.groupby("scan")["slice"]
    count = positions.transform("size")
    rank = (positions.rank() - 0.5) / count
    is_middle = rank.between(0.15, 0.85)  # The crown and the neck look alike in everyone.
    # Steps are powers of two, so that two sequences of one study are sampled at shared levels.
    span = 0.7 * (positions.transform("max") - positions.transform("min") + 1)
    step = 2 ** np.floor(np.log2((span / _SLICES_PER_VOLUME).clip(lower=1)))
    is_short = count <= _SLICES_PER_VOLUME
    chosen = (shown["scan"] == "") | is_short | (is_middle & (shown["slice"] % step == 0))
    return shown.index[chosen].to_numpy()


def pixel_blocks(slices: SliceSet, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the (B, 1, H, W) pixels of `rows`, in order."""
    for start in range(0, len(rows), _ROWS_PER_BLOCK):
        yield slices.pixels(rows[start : start + _ROWS_PER_BLOCK])
