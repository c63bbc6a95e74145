"""Slices with their neighbours and their masks, as a network that learns masks gets them."""

from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import Dataset

from datamodules.parts import SlicePart
from datamodules.spill import byte_rows
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.sources.listing import left_out, some_of
from slicewise_core.data.stacks import stream_stacks
from slicewise_core.errors import SlicewiseError
from slicewise_core.progress import progress_bar
from slicewise_core.segmentation.network import neighbour_rows, resize_slices
from slicewise_core.segmentation.pieces import share_of_largest

MOST_LABELS = 64
# What programs write for "inside", when a mask has one label.
_INSIDE = {1, 255, 65535}
_FEWEST_PATIENTS = 5


def with_masks(slices: SliceSet, folds: int) -> SliceSet:
    """Keep the slices that have a mask, and their labels if a split can be stratified by them.

    Args:
        slices: A source that was opened without asking for labels.
        folds: How many patients a class needs, at least.
    """
    has_mask = np.array([bool(study.masked) for study in slices.studies])
    if not has_mask.any():
        raise SlicewiseError(
            "This recipe learns from masks, and no scan has one. Name them in a manifest's mask "
            "column, or put them in a masks folder beside the scans."
        )
    kept = slices.subset(np.flatnonzero(has_mask))
    for name, present in zip(kept.sequences, kept.present().T, strict=False):
        if not present.any():
            raise SlicewiseError(f"No scan with a mask is {name}. Check --data.sequences.")
    table, notes = kept.table, kept.notes
    if not has_mask.all():
        paths = list(slices.table["path"][~has_mask].unique())
        count = left_out(paths, "with no mask", "case")
        notes += (f"{count} An empty mask says that there is no lesion.",)
    patients = table["subject"].where(table["subject"] != "", table["path"])
    per_class = patients.groupby(table["label"]).nunique()
    if "" in per_class or len(per_class) < 2 or per_class.min() < max(folds, _FEWEST_PATIENTS):
        table = table.assign(label="")
    return replace(kept, table=table, notes=notes)


class MaskStore:
    """A source's slices and masks at one size. They are decoded once, for all folds and trials.

    Args:
        slices: The source.
        size: The side of the square.
        merge_labels: Take all of a mask's labels as one.

    Attributes:
        labels: The mask value of each output after the background's.
        has_lesion: For each row, whether its mask marks anything.
        scan: For each row, a number that only the slices of one volume share.
        in_one_piece: For each row, the share of its scan's mask that is the largest piece, or NaN.
    """

    def __init__(self, slices: SliceSet, size: int, merge_labels: bool) -> None:
        count = len(slices)
        self.settings = size, merge_labels
        self.planes = byte_rows((count, max(len(slices.sequences), 1) + 1, size, size))
        self.has_lesion, self.in_one_piece = torch.zeros(count).bool(), torch.zeros(count)
        self.scan = torch.arange(count)
        self._stacks: list[tuple[Tensor, bool]] = []
        self._values, self._are_mixed = [0], False  # In the order in which they were met.
        with progress_bar("Reading masks", count) as advance:
            for rows, pixels, labels, is_volume in stream_stacks(slices):
                labels = np.zeros_like(pixels[:, 0]) if labels is None else labels
                marked = self._numbered(labels.clip(max=1) if merge_labels else labels)
                self._add(torch.from_numpy(rows), torch.from_numpy(pixels), marked, is_volume)
                advance(len(rows))
        found = sorted(self._values[1:])
        is_one = len(found) < 2 or (set(found) <= _INSIDE and not self._are_mixed)
        self.labels = [1] if is_one else found
        ranks = (1 if is_one else found.index(value) + 1 for value in self._values[1:])
        self._outputs = torch.tensor([0, *ranks], dtype=torch.uint8)

    def _numbered(self, labels: np.ndarray) -> Tensor:
        """Replace each label by its place in `_values`, which fits a byte."""
        present = np.flatnonzero(np.bincount(labels[labels > 0])).tolist()
        self._values += [value for value in present if value not in self._values]
        if len(self._values) > MOST_LABELS + 1:
            raise SlicewiseError(
                f"The masks hold more than {MOST_LABELS} labels "
                f"({some_of(map(str, sorted(self._values[1:])))}). If they are soft edges, or "
                "numbered lesions of one kind, add --model.merge_labels true."
            )
        if len(present) > 1:
            self._are_mixed |= any(len(np.unique(each[each > 0])) > 1 for each in labels)
        places = np.zeros(max(self._values) + 1, np.uint8)
        places[self._values] = range(len(self._values))
        return torch.from_numpy(places[labels])

    def _add(self, rows: Tensor, pixels: Tensor, masks: Tensor, is_volume: bool) -> None:
        size = self.settings[0]
        resized = interpolate(masks[:, None], (size, size), mode="nearest-exact")
        self.planes[rows.tolist()] = torch.cat([resize_slices(pixels, size), resized], 1)
        self.has_lesion[rows] = masks.flatten(1).amax(1) > 0
        self.in_one_piece[rows] = share_of_largest(masks[None] > 0 if is_volume else masks > 0)
        if is_volume:
            self.scan[rows] = rows[0]
        self._stacks.append((rows, is_volume))

    def neighbours(self, count: int) -> Tensor:
        """Return for each row the (2 × count + 1) rows around it."""
        around = torch.empty(len(self.scan), 2 * count + 1, dtype=torch.long)
        for rows, is_volume in self._stacks:
            around[rows] = rows[neighbour_rows(len(rows), count, is_volume)]
        return around

    def take(self, around: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pixels of (B, depth) rows, and the output numbers of the middle ones."""
        planes = self.planes[around.flatten()].unflatten(0, around.shape)
        masks = self._outputs[planes[:, around.shape[1] // 2, -1].int()]
        return planes[:, :, :-1].transpose(1, 2).flatten(1, 2), masks


_stores: WeakKeyDictionary[SliceSet, MaskStore] = WeakKeyDictionary()


def mask_store(part: SlicePart, size: int, merge_labels: bool) -> MaskStore:
    """Return the store of a part's whole source. The one that was asked for last is kept."""
    slices = part.store.slices
    if slices not in _stores or _stores[slices].settings != (size, merge_labels):
        _stores.pop(slices, None)
        _stores[slices] = MaskStore(slices, size, merge_labels)
    return _stores[slices]


class MaskBatch(NamedTuple):
    """Slices and what is to be found on them.

    Attributes:
        pixels: (B, sequences × depth, size, size) uint8. A sequence's slices are adjacent.
        masks: (B, size, size) output numbers; 0 is the background.
        patients: (B,) numbers of what a split keeps whole.
    """

    pixels: Tensor
    masks: Tensor
    patients: Tensor


class MaskedSlices(Dataset):
    """Gives a `MaskBatch` for a tensor of a part's rows.

    Args:
        part: The slices.
        store: Their pixels and masks.
        neighbours: How many slices above and below each one come with it.
        draws: How many slices an epoch of training draws.
        lesion_share: The share of those that have a lesion, if some have none.
    """

    is_cpu = True

    def __init__(
        self, part: SlicePart, store: MaskStore, neighbours: int, draws: int, lesion_share: float
    ) -> None:
        self.store, self.around = store, store.neighbours(neighbours)[part.rows]
        self.has_lesion, self.patients = store.has_lesion[part.rows], part.groups
        self.draws, self.lesion_share = draws, lesion_share

    def __len__(self) -> int:
        return len(self.around)

    def __getitem__(self, rows: Tensor) -> MaskBatch:
        return MaskBatch(*self.store.take(self.around[rows]), self.patients[rows])

    def weights(self) -> Tensor:
        """Return how often to draw each row.

        Scores count each patient alike, so one with many slices is drawn less than in proportion.
        """
        kind = pd.Series(self.has_lesion.numpy())
        weights = kind.groupby([kind, self.patients.numpy()]).transform("size") ** -0.5
        shares = np.where(kind, self.lesion_share, 1 - self.lesion_share)
        return torch.tensor((shares * weights / weights.groupby(kind).transform("sum")).to_numpy())
