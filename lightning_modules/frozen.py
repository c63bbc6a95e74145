"""Heads that learn from a feature matrix."""

from datamodules import SliceDataModule
from lightning_modules.finetune import FineTune, Tuning
from lightning_modules.recipe import Recipe, Train
from slicewise_core.features.base import Extractor


class FeatureHead(Recipe):
    """A head on a frozen extractor. A trainable extractor is trained first, then frozen."""

    def __init__(self, extractor: Extractor, tuning: Tuning) -> None:
        super().__init__([extractor])
        self.extractor, self.tuning = extractor, tuning
        self.automatic_optimization = False

    def train_parts(self, data: SliceDataModule, train: Train) -> None:
        if self.extractor.trainable:
            network = FineTune(self.extractor, self.tuning)
            network.has_weights = True
            network.begin(data)
            train(network, data)
            self.history += network.history
        self.extractor.requires_grad_(False)
        train(self, data)
