"""What every extractor is."""

from typing import ClassVar

import pandas as pd
import torch
from torch import Tensor, nn

from slicewise_core.data.options import View
from slicewise_core.data.slices import SliceSet
from slicewise_core.specs import Configurable


class Extractor(Configurable, nn.Module):
    """Turns a batch of slices into one row of named features each.

    A row must not depend on the other slices in its batch, because rows are cached singly.

    Attributes:
        version: Raise it when the values change, so that cached ones are not used, and
            checkpoints that learned from the old ones are refused.
        view: The form in which `forward` gets its slices.
        feature_names: One name per column.
        bytes_per_pixel: About the peak working memory; batches are sized by it.
        trainable: Whether the extractor is fitted to the training part before it is frozen.
        pretrained: Whether a trainable extractor is of use before that.
        learns: Whether `learn` must see the training part before it gives features.
    """

    version: ClassVar[int] = 1
    view: View = View()
    feature_names: list[str]
    bytes_per_pixel: int = 64
    trainable: bool = False
    pretrained: bool = False
    learns: bool = False

    def forward(self, slices: Tensor, masks: Tensor | None = None) -> Tensor:
        """Map (B, 1, H, W) slices, and boolean masks of that shape, to finite (B, F) features.

        A view with `spacing` adds that as a third argument.
        """
        raise NotImplementedError

    def with_masks(self, slices: SliceSet, device: torch.device) -> SliceSet:
        """Return the slices with the masks that `forward` is to get; by default the user's."""
        return slices

    def check_features(self, features: Tensor, table: pd.DataFrame) -> None:
        """Refuse what shows only across rows, given a set's features and its table."""

    def learn(self, slices: SliceSet) -> None:
        """Take what needs no gradients, such as a template, from the training part.

        Keep it in the `state_dict`, which checkpoints hold and the cache tells apart.
        """

    def load_initial_weights(self) -> None:
        """Fetch weights that a new extractor starts from. One from a checkpoint is not asked."""

    def dtype_on(self, device: torch.device) -> torch.dtype:
        """The precision of the arithmetic on `device`, which the cache tells apart."""
        return torch.float32
