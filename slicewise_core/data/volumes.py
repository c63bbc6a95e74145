"""Loading whole volumes, for an extractor whose view asks for them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from slicewise_core.data.loading import Slice
from slicewise_core.data.options import ReadOptions, View
from slicewise_core.data.readers.files import SharedContents
from slicewise_core.data.readers.geometry import Grid, nearest_axes
from slicewise_core.data.readers.intensity import to_raw
from slicewise_core.data.scans import Study
from slicewise_core.data.threads import map_ahead
from slicewise_core.errors import SlicewiseError


def read_for(views: Sequence[View], read: ReadOptions) -> ReadOptions:
    """Return the read options with a row per volume, or per slice, as these views need."""
    if len(needs := {view.volumes for view in views}) > 1:
        raise SlicewiseError("One recipe cannot mix extractors of volumes and of slices.")
    return replace(read, volumes=any(needs))


def as_stored(values: np.ndarray, stored: Grid) -> np.ndarray:
    """Give a (D, H, W) volume, turned as a view of volumes turns it, its file's axes again."""
    if stored.affine is None:
        return values
    axes = nearest_axes(stored.affine[:3, :3].T)
    backwards = tuple(axis for axis in range(3) if stored.affine[axes[axis], axis] < 0)
    return np.flip(values.T.transpose(axes), backwards)


def stream_volumes(studies: Sequence[Study], view: View) -> Iterator[Slice]:
    """Decode each study in turn, read ahead in threads."""
    return map_ahead(partial(_load, SharedContents(), view), enumerate(studies))


def volume_spacing(study: Study, view: View) -> list[float]:
    """The millimetres along each axis of a study's volume in this view."""
    return [study.grid.spacing[axis] for axis in _turn(study, view)[0]]


def decode_study(
    study: Study, shared: SharedContents, raw: bool = False, masks: bool = True
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a study's (C, slices, H, W) pixels, and its mask's labels if it has a mask.

    Args:
        study: The study. A sequence that it lacks is zeros.
        shared: Lets the volumes of one file share a decoding.
        raw: Give the files' own values, and not the intensity rule's.
        masks: Whether the mask is wanted.
    """
    masked = study.masked if masks else ()
    values = np.zeros((len(study.channels), *study.grid.shape), "f4" if raw else "u1")
    labels = np.zeros(study.grid.shape, np.uint16) if masked else None
    for scan in filter(None, dict.fromkeys([*study.channels, *masked])):
        decoded = scan.decode(shared, with_masks=scan in masked)
        if labels is not None and scan in masked:
            np.maximum(labels, decoded.in_form("labels"), out=labels)
        for channel in (number for number, each in enumerate(study.channels) if each is scan):
            form = decoded.in_form("raw" if raw else "pixels")
            values[channel] = to_raw(form) if raw else form
    return values, labels


def _load(shared: SharedContents, view: View, numbered: tuple[int, Study]) -> Slice:
    row, study = numbered
    values, labels = decode_study(study, shared, view.raw, view.masks)
    order, backwards = _turn(study, view)
    turned = np.stack([np.flip(each.transpose(order), backwards) for each in values])
    mask = None if labels is None else np.flip(labels.transpose(order), backwards) > 0
    return Slice(row, turned, mask)


def _turn(study: Study, view: View) -> tuple[list[int], tuple[int, ...]]:
    """The order in which the view takes a study's axes, and which of those it then reverses."""
    if study.grid.affine is None or study.stored.affine is None:
        return [0, 1, 2], ()
    # The direction of each axis in the patient. Files list the last axis of the array first.
    own = study.grid.affine[:3, :3].T
    wanted = (study.stored.affine[:3, :3].T if view.stored_axes else np.eye(3))[::-1]
    order = [nearest_axes(own).index(anatomical) for anatomical in nearest_axes(wanted)]
    return order, tuple(axis for axis in range(3) if own[order[axis]] @ wanted[axis] < 0)
