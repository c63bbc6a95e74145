"""Fitting any extractor to studies of several sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor

from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.base import Extractor
from slicewise_core.features.network import Network


class PerSequence(Extractor):
    """Runs an extractor of one channel on each sequence. Its columns carry the sequence's name.

    Args:
        inner: That extractor.
        sequences: The name of each channel.

    Attributes:
        usual: (C, F) features that stand in for a sequence which a study lacks. They are NaN
            until a fit sets them to the training part's means.
    """

    usual: Tensor

    def __init__(self, inner: Extractor, sequences: Sequence[str]) -> None:
        super().__init__()
        self.inner, self.sequences = inner, tuple(sequences)
        if inner.learns:
            raise SlicewiseError(
                f"{type(inner).__name__} takes one sequence. Name it with --data.sequences."
            )
        self.view, self.bytes_per_pixel = inner.view, inner.bytes_per_pixel
        self.feature_names = [
            f"{each}_{name}" for each in sequences for name in inner.feature_names
        ]
        self.register_buffer(
            "usual", torch.full((len(sequences), len(inner.feature_names)), torch.nan)
        )

    def load_initial_weights(self) -> None:
        self.inner.load_initial_weights()

    def with_masks(self, slices: SliceSet, device: torch.device) -> SliceSet:
        return self.inner.with_masks(slices, device)

    def forward(self, slices: Tensor, masks: Tensor | None = None, *spacing: Tensor) -> Tensor:
        """Map (B, C, H, W) slices to (B, C × F) features. A channel of zeros counts as missing."""
        present = slices.float().abs().flatten(2).amax(2) > 0
        return self.filled(self.of_each(slices, masks, *spacing), present)

    def of_each(self, slices: Tensor, masks: Tensor | None = None, *spacing: Tensor) -> Tensor:
        """Map (B, C, H, W) slices to (B, C, F) features, those of missing channels too."""
        return torch.stack([self.inner(each, masks, *spacing) for each in slices.split(1, 1)], 1)

    def filled(self, features: Tensor, present: Tensor) -> Tensor:
        """Flatten (B, C, F) features, with the usual ones where (B, C) `present` is false."""
        return features.where(present.unsqueeze(-1), self.usual).flatten(1)


def for_sequences(extractor: Extractor, sequences: Sequence[str]) -> Extractor:
    """Return an extractor that takes a channel for each sequence.

    Args:
        extractor: A network is widened in place; any other is run on each sequence.
        sequences: Their names. With fewer than two, nothing changes.
    """
    if len(sequences) < 2 or isinstance(extractor, PerSequence):
        return extractor
    if not isinstance(extractor, Network):
        return PerSequence(extractor, sequences)
    extractor.set_channels(len(sequences))
    return extractor


def unwrapped(extractor: Extractor) -> Extractor:
    """Return the extractor as the recipe names it."""
    return extractor.inner if isinstance(extractor, PerSequence) else extractor
