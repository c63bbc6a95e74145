"""Running an extractor: on one batch, or over a set of slices with each row computed once."""

import logging
from collections.abc import Iterator
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from slicewise_core import distributed
from slicewise_core.data.cache import digest
from slicewise_core.data.slices import SliceSet
from slicewise_core.devices import pixels_per_batch
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.base import Extractor
from slicewise_core.features.identity import identity
from slicewise_core.features.sequences import PerSequence, unwrapped
from slicewise_core.features.studies import StudyExtractor
from slicewise_core.nn.modes import evaluating
from slicewise_core.ops.precision import without_tf32
from slicewise_core.progress import progress_bar

logger = logging.getLogger(__name__)

_ROWS_PER_CACHE_CALL = 512
# A fit extracts each part in turn, and one note serves them all.
_told_of_pixels: WeakSet[Extractor] = WeakSet()


def extract_batch(
    extractor: Extractor, pixels: Tensor, masks: Tensor | None = None, spacing: Tensor | None = None
) -> Tensor:
    """Compute (B, F) float32 features. A batch that runs out of memory is done in halves.

    Args:
        extractor: In evaluation mode, on the pixels' device.
        pixels: (B, C, H, W) slices in the extractor's view.
        masks: Boolean masks of that shape.
        spacing: Millimetres along each axis, for a view that asks for them.
    """
    geometry = [spacing] if extractor.view.spacing else []
    try:
        with torch.inference_mode(), without_tf32():
            return extractor(pixels, masks, *geometry).float()
    except torch.OutOfMemoryError as error:
        if len(pixels) == 1:
            raise SlicewiseError(
                f"{type(extractor).__name__} runs out of memory on a single slice. Lower its size."
            ) from error
    # Outside the handler, whose traceback holds on to the failed batch's memory.
    extras = ([None, None] if each is None else each.chunk(2) for each in (masks, spacing))
    halves = zip(pixels.chunk(2), *extras, strict=True)
    return torch.cat([extract_batch(extractor, *half) for half in halves])


def extract(extractor: Extractor, slices: SliceSet, device: torch.device) -> Tensor:
    """Return the (N, F) float32 features of some slices, on the CPU.

    Cached rows are not computed again, and the processes of a run share the rest.

    Args:
        extractor: It is moved to the device.
        slices: The slices.
        device: Where to compute.
    """
    if extractor.view.volumes != slices.options.volumes:
        raise SlicewiseError(
            f"{type(unwrapped(extractor)).__name__} needs the scans read with --data.read.volumes "
            f"{str(extractor.view.volumes).lower()}."
        )
    slices = extractor.with_masks(slices, device)
    if isinstance(extractor, PerSequence):
        return _per_sequence(extractor, slices, device)
    rows = np.array_split(np.arange(len(slices)), distributed.world_size())[distributed.rank()]
    shards = distributed.gather(lambda: _extract(extractor, slices.subset(rows), device))
    features = torch.from_numpy(np.concatenate(shards) if len(shards) > 1 else shards[0])
    extractor.check_features(features, slices.table)
    return features


def _per_sequence(extractor: PerSequence, slices: SliceSet, device: torch.device) -> Tensor:
    """Each sequence is cached on its own, and one that a study lacks is not computed."""
    features = extractor.usual.cpu().repeat(len(slices), 1, 1)
    for number, present in enumerate(slices.present().T):
        scans = slices.channel(slices.sequences[number]).subset(np.flatnonzero(present))
        features[present, number] = extract(extractor.inner, scans, device)
    return features.flatten(1)


def _extract(extractor: Extractor, slices: SliceSet, device: torch.device) -> np.ndarray:
    features = np.empty((len(slices), len(extractor.feature_names)), np.float32)
    missing, keys = np.ones(len(slices), bool), []
    cache = slices.cache if slices.cache and slices.cache.limit else None
    if cache:
        prefix = identity(extractor, device)
        keys = [digest(prefix, key) for key in slices.table["key"]]
        for start in range(0, len(keys), _ROWS_PER_CACHE_CALL):
            some = keys[start : start + _ROWS_PER_CACHE_CALL]
            found = cache.get_many(some)
            for row, key in enumerate(some, start):
                if key in found:
                    features[row], missing[row] = np.frombuffer(found[key], np.float32), False

    wanted = np.flatnonzero(missing)
    for places, values in _compute(extractor, slices.subset(wanted), device):
        rows = wanted[places]
        _check(extractor, values, slices, rows)
        features[rows] = values
        if cache:
            cache.put_many({keys[row]: features[row].tobytes() for row in rows})
    return features


def _compute(
    extractor: Extractor, slices: SliceSet, device: torch.device
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield row positions and their features, several batches at a time so a GPU seldom waits."""
    if not len(slices):
        return
    if isinstance(extractor, StudyExtractor):
        yield from extractor.rows(slices)
        return
    rows: list[np.ndarray] = []
    values: list[Tensor] = []
    left = len(slices)
    budget = pixels_per_batch(device, extractor.bytes_per_pixel)
    spacing = slices.spacing(extractor.view) if extractor.view.spacing else None
    if spacing is not None and extractor not in _told_of_pixels:
        _note_unknown_spacing(extractor, slices, spacing)
    bar = progress_bar("Extracting features", len(slices))
    with evaluating(extractor.to(device)), bar as advance:
        for batch in slices.batches(extractor.view, budget):
            masks = None if batch.masks is None else send(batch.masks, device)
            steps = None if spacing is None else send(spacing[batch.rows], device)
            values.append(extract_batch(extractor, send(batch.pixels, device), masks, steps))
            rows.append(batch.rows)
            left -= len(batch.rows)
            advance(len(batch.rows))
            if not left or sum(map(len, rows)) >= _ROWS_PER_CACHE_CALL:
                yield np.concatenate(rows), torch.cat(values).cpu().numpy()
                rows, values = [], []


def _note_unknown_spacing(extractor: Extractor, slices: SliceSet, spacing: np.ndarray) -> None:
    if (unknown := np.isnan(spacing).any(axis=1)).any():
        _told_of_pixels.add(extractor)
        logger.log(
            logging.INFO if unknown.all() else logging.WARNING,
            "Lengths are in pixels, not millimetres, in scans that state no spacing, such as %s.",
            slices.table["path"].iloc[unknown.argmax()],
        )


def send(pixels: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(pixels)
    return (
        tensor.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda"
        else tensor.to(device)
    )


def _check(extractor: Extractor, values: np.ndarray, slices: SliceSet, rows: np.ndarray) -> None:
    name, expected = type(extractor).__name__, (len(rows), len(extractor.feature_names))
    if values.shape != expected:
        raise SlicewiseError(f"{name} gave features shaped {values.shape}, not {expected}.")
    if len(bad := rows[~np.isfinite(values).all(axis=1)]):
        raise SlicewiseError(
            f"{name} gave features that are not finite for {slices.table['path'][bad[0]]}. "
            "If it was being trained, lower the learning rate."
        )
