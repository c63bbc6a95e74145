"""Heads that learn from a feature matrix."""

from torch import nn

from lightning_modules.network import NetworkStage, Tuning
from lightning_modules.recipe import Recipe
from lightning_modules.stages import Stage
from slicewise_core.features.base import Extractor
from slicewise_core.features.network import Network
from slicewise_core.nn.pooling import Choice
from slicewise_core.nn.resizing import reshape_linear


class FeatureHead(Recipe):
    """A head on a frozen extractor. A trainable extractor is trained first, then frozen.

    A subclass defines `make_output_layer`, `scores` and `stages`.

    Args:
        extractor: What turns slices into features.
        tuning: How the extractor is trained first, if it is trainable.
        pooling: How a subject's slices become a verdict; `auto` lets validation choose.
    """

    learning_rate = 1e-2

    def __init__(
        self, extractor: Extractor, tuning: Tuning = Tuning(), pooling: Choice = "auto"
    ) -> None:
        super().__init__([extractor], pooling)
        self.extractor, self.tuning = extractor, tuning
        if not extractor.trainable:
            extractor.requires_grad_(False)
        elif isinstance(extractor, Network):
            self.network_output = nn.Linear(len(self.feature_names), 1)
        else:
            raise ValueError(f"To be trainable, {type(extractor).__name__} must be a Network.")

    def set_classes(self, classes: list[str]) -> None:
        if self.extractor.trainable and classes != self.classes:
            reshape_linear(self.network_output, len(self.feature_names), len(classes))
        super().set_classes(classes)

    def stages(self) -> dict[str, int]:
        """Return the name and the epochs of each of the head's stages, in order."""
        raise NotImplementedError

    def make_stage(self, name: str, epochs: int) -> Stage:
        """Make one of `stages`. By default it trains the whole head by cross-entropy."""
        return Stage(self, name, epochs)

    def make_stages(self) -> list[Stage]:
        head = [self.make_stage(name, epochs) for name, epochs in self.stages().items()]
        return (
            [NetworkStage(self, self.network_output), *head] if self.extractor.trainable else head
        )
