"""A network trained from pixels, with a linear layer on top."""

from torch import Tensor, nn

from lightning_modules.network import NetworkStage, Tuning
from lightning_modules.recipe import Recipe
from lightning_modules.stages import Stage
from slicewise_core.features.base import Extractor
from slicewise_core.features.network import Network
from slicewise_core.nn.pooling import Choice
from slicewise_core.nn.resizing import reshape_linear


class FineTune(Recipe):
    """Trains a network and a linear layer together.

    Args:
        extractor: A `Backbone`, a `SmallCNN` or another `Network`.
        tuning: How it is trained.
        pooling: How a subject's slices become a verdict; `auto` lets validation choose.
    """

    def __init__(
        self, extractor: Extractor, tuning: Tuning = Tuning(), pooling: Choice = "auto"
    ) -> None:
        if not isinstance(extractor, Network):
            raise ValueError(
                f"{type(extractor).__name__} has nothing to fine-tune. For a linear layer on it, "
                "use EstimatorHead with LogisticRegression."
            )
        super().__init__([extractor], pooling)
        self.extractor, self.tuning = extractor, tuning
        self.output = nn.Linear(len(self.feature_names), 1)

    @property
    def learning_rate(self) -> float:
        """The peak learning rate."""
        return self.lr

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.lr = rate

    def make_output_layer(self, n_classes: int) -> None:
        reshape_linear(self.output, len(self.feature_names), n_classes)

    def start_from(self, earlier: Recipe) -> None:
        super().start_from(earlier)
        if isinstance(earlier, FineTune):
            self.set_classes(earlier.classes)
            self.output.load_state_dict(earlier.output.state_dict())

    def scores(self, features: Tensor) -> Tensor:
        return self.output(features)

    def frozen_extractors(self) -> list[Extractor]:
        return []

    def make_stages(self) -> list[Stage]:
        return [NetworkStage(self, self.output)]
