"""Feature matrices in memory, which the stages, folds and trials of a run share."""

import numpy as np
import torch
from torch import Tensor

from slicewise_core import distributed
from slicewise_core.data.slices import SliceSet
from slicewise_core.features.base import Extractor
from slicewise_core.features.extraction import extract
from slicewise_core.features.identity import identity

_MATRICES_KEPT = 4


class FeatureStore:
    """The features of one set of slices, for the extractors that were used last.

    Args:
        slices: The slices.
    """

    def __init__(self, slices: SliceSet) -> None:
        self.slices = slices
        self._matrices: dict[str, tuple[Tensor, np.ndarray]] = {}

    def features(self, extractor: Extractor, rows: np.ndarray, device: torch.device) -> Tensor:
        """Return the features of some rows on the CPU, computing only those that are new."""
        key, shape = identity(extractor, device), (len(self.slices), len(extractor.feature_names))
        with torch.inference_mode(False):  # Or a later fit could not write to it.
            empty = torch.empty(shape), np.zeros(len(self.slices), bool)
        matrix, known = self._matrices[key] = self._matrices.pop(key, empty)
        if len(self._matrices) > _MATRICES_KEPT:
            del self._matrices[next(iter(self._matrices))]
        # Processes that have worked on folds of their own know different rows.
        new = np.unique(np.concatenate(distributed.gather(lambda: rows[~known[rows]])))
        if len(new):
            matrix[new], known[new] = extract(extractor, self.slices.subset(new), device), True
        return matrix[rows]
