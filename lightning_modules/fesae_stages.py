"""The three kinds of stage that train FESAE."""

from typing import Any

import torch
from torch import Tensor, nn

from datamodules.parts import TrainingData
from lightning_modules.stages import Stage
from slicewise_core import distributed
from slicewise_core.nn.energy import dynamic_alpha


class Softmax(Stage):
    """Trains the output layer alone. The layers below are fixed, so their code is computed once."""

    def __init__(self, recipe: Any, name: str, epochs: int) -> None:
        super().__init__(recipe, name, epochs)
        self.batch_size = recipe.batch_size
        self.depth = 0 if name == "finetune" else list(recipe.epochs).index(name)
        self.above: list[Any] = list(recipe.autoencoders)[self.depth :]

    def layers(self) -> list[nn.Module]:
        return [self.recipe.output]

    def optimizer(self, fused: bool) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate, fused=fused)

    def begin(self, data: TrainingData) -> None:
        if not self.recipe.warm_started:
            self.recipe.fit_scales(self.name, data)

    def encode(self, features: Tensor) -> Tensor:
        return self.recipe.encode(features, self.depth)

    def scores(self, inputs: Tensor) -> Tensor:
        for autoencoder in self.above:
            inputs = autoencoder(inputs)
        return self.recipe.output(inputs)

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):  # It gains nothing at this size.
            smoothing = self.recipe.label_smoothing
            return nn.functional.cross_entropy(
                self.scores(inputs), labels, label_smoothing=smoothing
            )


class FineTuning(Softmax):
    """Trains the encoders and the output layer together, on noisy features."""

    def layers(self) -> list[nn.Module]:
        return [*(autoencoder.encoder for autoencoder in self.above), self.recipe.output]

    def optimizer(self, fused: bool) -> torch.optim.Optimizer:
        rate, decay = self.learning_rate, self.recipe.weight_decay
        return torch.optim.AdamW(self.parameters(), rate, weight_decay=decay, fused=fused)

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        noise, recipe = torch.randn_like(inputs), self.recipe
        return super().loss(
            inputs.addcmul(noise, recipe.selected, value=recipe.input_noise), labels
        )


class Pretraining(Softmax):
    """Trains one autoencoder to reconstruct the code of the one below."""

    learns_labels = False

    @property
    def learning_rate(self) -> float:
        return self.recipe.pretrain_learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.recipe.change_setting("pretrain_learning_rate", rate)

    def layers(self) -> list[nn.Module]:
        return self.above[:1]

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            return self.above[0].loss(inputs, self.recipe.penalties)

    @torch.no_grad()
    def end_epoch(self, epoch: int, data: TrainingData) -> None:
        if not self.recipe.dynamic or epoch != (self.epochs - 1) // 2:
            return
        features = self.recipe.sample(data).features
        inputs, autoencoder = self.encode(features.to(self.recipe.device)), self.above[0]
        activations = autoencoder.activate(inputs)
        autoencoder.energy.alpha = distributed.on_rank_zero(
            lambda: dynamic_alpha(inputs, activations, autoencoder.decoder(activations))
        )
