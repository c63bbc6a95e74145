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


def _takes_one_channel(extractor: Extractor) -> bool:
    return not isinstance(extractor, PerSequence) and getattr(extractor, "channels_in", 1) == 1


class Prefetch:
    """A context that gives `SliceSet.open` its listener. `extract` later finds the rows cached.

    The reading thread that fills a batch also runs it, while the others go on decoding.
    """

    def __init__(self, extractors: Sequence[Extractor], device: torch.device) -> None:
        self.cache, self.device = Cache(), device
        self.extractors = {
            identity(each, device): each.to(device).eval()
            for each in extractors
            if each.view == View() and self.cache.limit and _takes_one_channel(each)
        }
        needs = max((each.bytes_per_pixel for each in self.extractors.values()), default=1)
        self.batch_size = max(pixels_per_batch(device, needs) // STANDARD_SIZE**2, 1)
        self._waiting: dict[str, np.ndarray] = {}
        self._queueing = threading.Lock()
        # One batch is all that a GPU has memory for. On a CPU each thread works on a core.
        self._running = threading.Semaphore(1 if device.type == "cuda" else torch.get_num_threads())

    def __enter__(self) -> Listener | None:
        self._restore = ExitStack()
        self._restore.callback(torch.set_num_threads, torch.get_num_threads())
        # The switch is the whole process's, so threads that each restored it would race.
        self._restore.enter_context(without_tf32())
        return self._take if self.extractors else None

    def __exit__(self, error_type: Any, *_: Any) -> None:
        self._restore.close()
        if self._waiting and not error_type:
            self._run(self._waiting)

    def _take(self, key: str, pixels: np.ndarray) -> None:
        with self._queueing:
            self._waiting[key] = pixels
            if len(self._waiting) < self.batch_size:
                return
            batch, self._waiting = self._waiting, {}
        with self._running:
            torch.set_num_threads(1)
            self._run(batch)

    def _run(self, batch: dict[str, np.ndarray]) -> None:
        pixels = send(np.stack(list(batch.values()))[:, None], self.device)
        for prefix, extractor in self.extractors.items():
            values = extract_batch(extractor, pixels).cpu().numpy()
            # What is wrong stays out of the cache, for `extract` to refuse by the file's name.
            fits = values.shape == (len(batch), len(extractor.feature_names))
            if fits and np.isfinite(values).all():
                rows = zip(batch, values, strict=True)
                self.cache.put_many({digest(prefix, key): row.tobytes() for key, row in rows})
