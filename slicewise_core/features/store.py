"""Feature matrices in memory, which the stages, folds and trials of a run share."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from slicewise_core import distributed
from slicewise_core.data.slices import SliceSet
from slicewise_core.features.base import Extractor
from slicewise_core.features.extraction import extract
from slicewise_core.features.identity import identity
from slicewise_core.features.sequences import PerSequence, unwrapped

_MATRICES_KEPT = 4
_ROWS_PER_STEP = 4096  # So that a large set's features are not in memory twice.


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
        features = self._matrix(extractor, rows, device)[rows]
        if isinstance(extractor, PerSequence):
            by_sequence, absent = (
                features.view(len(rows), *extractor.usual.shape),
                ~self._present[rows],
            )
            by_sequence[absent] = extractor.usual.cpu()[absent.nonzero()[1]]
        return features

    def fill(self, extractor: Extractor, device: torch.device) -> None:
        """Compute the features of all the slices now."""
        self._matrix(extractor, np.arange(len(self.slices)), device)

    def learn_usual(self, extractor: PerSequence, rows: np.ndarray, device: torch.device) -> None:
        """Set what stands in for a missing sequence to its mean over these rows."""
        by_sequence = self._matrix(extractor, rows, device).view(-1, *extractor.usual.shape)
        for number, present in enumerate(self._present[rows].T):
            extractor.usual[number] = by_sequence[rows[present], number].mean(0).nan_to_num()

    @cached_property
    def _present(self) -> np.ndarray:
        return self.slices.present()

    def _matrix(self, extractor: Extractor, rows: np.ndarray, device: torch.device) -> Tensor:
        """The matrix for all the slices, in which at least these rows are filled."""
        key = identity(unwrapped(extractor), device)
        if key not in self._matrices:
            with torch.inference_mode(False):  # Or a later fit could not write to it.
                empty = torch.empty(len(self.slices), len(extractor.feature_names))
            self._matrices[key] = empty, np.zeros(len(self.slices), bool)
        matrix, known = self._matrices[key] = self._matrices.pop(key)
        if len(self._matrices) > _MATRICES_KEPT:
            del self._matrices[next(iter(self._matrices))]
        # Processes that have worked on folds of their own know different rows.
        new = np.unique(np.concatenate(distributed.gather(lambda: rows[~known[rows]])))
        for start in range(0, len(new), _ROWS_PER_STEP):
            some = new[start : start + _ROWS_PER_STEP]
            matrix[some], known[some] = extract(extractor, self.slices.subset(some), device), True
        return matrix
