"""Extracting features into the cache while a source's files are still being decoded."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from slicewise_core.data.cache import Cache, digest
from slicewise_core.data.indexing import Listener
from slicewise_core.data.options import STANDARD_SIZE, View
from slicewise_core.devices import pixels_per_batch
from slicewise_core.features.base import Extractor
from slicewise_core.features.extraction import extract_batch, send
from slicewise_core.features.identity import identity
from slicewise_core.features.sequences import PerSequence
from slicewise_core.ops.precision import without_tf32

_FEWEST_SLICES = 8  # Fewer are left to `extract`, which makes full batches of them.


def needs_no_weights(extractor: Extractor) -> bool:
    """Tell whether an extractor, as it is built, already gives the values that a fit will use."""
    loads = type(extractor).load_initial_weights is not Extractor.load_initial_weights
    return not (extractor.trainable or loads)


def _takes_one_channel(extractor: Extractor) -> bool:
    return not isinstance(extractor, PerSequence) and getattr(extractor, "channels_in", 1) == 1


class Prefetch:
    """A context that gives `SliceSet.open` its listener. `extract` later finds the rows cached.

    The reading thread that has decoded a batch also runs it, while the others go on decoding.
    """

    def __init__(self, extractors: Sequence[Extractor], device: torch.device) -> None:
        self.cache, self.device = Cache(), device
        self.extractors = {
            identity(each, device): each.to(device).eval()
            for each in extractors
            if each.view == View() and self.cache.limit and _takes_one_channel(each)
        }
        # One batch is all that a GPU has memory for. On a CPU each thread works on a core.
        self._running = threading.Semaphore(1 if device.type == "cuda" else torch.get_num_threads())

    def __enter__(self) -> Listener | None:
        self._restore = ExitStack()
        self._restore.callback(torch.set_num_threads, torch.get_num_threads())
        # The switch is the whole process's, so threads that each restored it would race.
        self._restore.enter_context(without_tf32())
        return self._take if self.extractors else None

    def __exit__(self, *_: Any) -> None:
        self._restore.close()

    def _take(self, slices: dict[str, np.ndarray]) -> None:
        if len(slices) < _FEWEST_SLICES:
            return
        with self._running:
            torch.set_num_threads(1)
            pixels = send(np.stack(list(slices.values()))[:, None], self.device)
            for prefix, extractor in self.extractors.items():
                room = pixels_per_batch(self.device, extractor.bytes_per_pixel) / STANDARD_SIZE**2
                batches = pixels.tensor_split(min(max(round(len(pixels) / room), 1), len(pixels)))
                values = (
                    torch.cat([extract_batch(extractor, each) for each in batches]).cpu().numpy()
                )
                # What is wrong stays out of the cache, for `extract` to refuse by the file's name.
                fits = values.shape == (len(slices), len(extractor.feature_names))
                if fits and np.isfinite(values).all():
                    rows = zip(slices, values, strict=True)
                    self.cache.put_many({digest(prefix, key): row.tobytes() for key, row in rows})
