"""Extractors that measure whole studies one at a time, and can fail on some."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from slicewise_core.data.options import View
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.threads import map_ahead, one_blas_thread
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.base import Extractor
from slicewise_core.progress import progress_bar


class StudyExtractor(Extractor):
    """Measures one sequence of each study on the CPU. A subclass defines `measure_volume`.

    Attributes:
        sequence: The one that it takes of a study that has several.
    """

    view = View(None, raw=True, spacing=True, volumes=True)
    sequence: ClassVar[str]

    def measure_volume(self, values: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
        """Return the features of a (D, H, W) volume, or raise a `SlicewiseError` with a reason."""
        raise NotImplementedError

    def measure_study(self, slices: SliceSet, row: int) -> np.ndarray:
        """The same for a row's study. A subclass may keep steps of it in the set's cache."""
        return self.measure_volume(*self.load(slices, row))

    def as_it_stands(self) -> "StudyExtractor":
        """Return itself or, if it has yet to learn, an extractor of what it can measure now."""
        return self

    def load(self, slices: SliceSet, row: int) -> tuple[np.ndarray, list[float]]:
        """Return a row's volume and its spacing."""
        one = slices.subset(row)
        return next(one.batches(self.view)).pixels[0, 0], one.spacing(self.view)[0].tolist()

    def outcomes(self, slices: SliceSet) -> Iterator[np.ndarray | str]:
        """Yield each row's features, or the reason why it has none."""

        def attempt(row: int) -> np.ndarray | str:
            try:
                return self.measure_study(slices, row).astype(np.float32)
            except SlicewiseError as error:
                return str(error)

        with progress_bar("Measuring volumes", len(slices)) as advance, one_blas_thread():
            for outcome in map_ahead(attempt, range(len(slices))):
                advance(1)
                yield outcome

    def faults(self, slices: SliceSet) -> dict[int, str]:
        """Return the rows that cannot be measured, each with its reason."""
        outcomes = enumerate(self.as_it_stands().outcomes(slices))
        return {row: outcome for row, outcome in outcomes if isinstance(outcome, str)}

    def rows(self, slices: SliceSet) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield row positions and their features, and then refuse all the rows that have none."""
        faults = {}
        for row, outcome in enumerate(self.outcomes(slices)):
            if isinstance(outcome, str):
                faults[row] = outcome
            else:
                yield np.array([row]), outcome[None]
        if faults:
            raise refusal(slices, faults)

    def forward(
        self, slices: Tensor, masks: Tensor | None = None, spacing: Tensor | None = None
    ) -> Tensor:
        if slices.ndim != 5 or slices.shape[1] != 1 or spacing is None:
            raise SlicewiseError("Give (B, 1, D, H, W) volumes, and their (B, 3) spacing.")
        pairs = zip(slices[:, 0].float().cpu().numpy(), spacing.tolist(), strict=True)
        features = np.stack([self.measure_volume(*pair) for pair in pairs])
        return torch.tensor(features, dtype=torch.float32, device=slices.device)


def listing(slices: SliceSet, faults: dict[int, str]) -> str:
    """Count some rows, and name each with its reason."""
    named = "".join(f"\n  {slices.table['path'].iloc[row]}: {why}" for row, why in faults.items())
    return f"{len(faults):,} {'scan' if len(faults) == 1 else 'scans'}:{named}"


def refusal(slices: SliceSet, faults: dict[int, str]) -> SlicewiseError:
    """The error for rows that cannot be measured."""
    return SlicewiseError(
        f"Cannot measure {listing(slices, faults)}\n"
        "Repair or remove them, or skip them with --data.skip_bad true."
    )
