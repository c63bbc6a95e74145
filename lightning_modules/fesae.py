"""The feature-enhanced stacked autoencoder."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from datamodules.parts import Examples, TrainingData
from lightning_modules.fesae_stages import FineTuning, Pretraining, Softmax
from lightning_modules.frozen import FeatureHead
from lightning_modules.network import Tuning
from lightning_modules.recipe import Recipe
from lightning_modules.stages import Stage
from slicewise_core import distributed
from slicewise_core.features.base import Extractor
from slicewise_core.nn.autoencoder import Penalties, SparseAutoencoder
from slicewise_core.nn.pooling import Choice
from slicewise_core.nn.resizing import reshape_linear
from slicewise_core.nn.scaling import Standardise

_SAMPLE_ROWS = 4096


class FESAE(FeatureHead):
    """Sparse autoencoders with top-k energy layers, pretrained one by one, under a softmax layer.

    Args:
        extractor: What turns slices into features.
        hidden_sizes: The width of each autoencoder.
        alpha: The share of units that win: 1 is the plain stacked autoencoder, and `dynamic`
            lets each layer find its own.
        pretrain_epochs: Epochs for each autoencoder, or one number for all; 0 skips pretraining.
        softmax_epochs: Epochs for the softmax layer alone.
        finetune_epochs: Epochs for the whole stack.
        batch_size: Rows per step, over all devices together.
        pretrain_learning_rate: Adam's first rate in pretraining; it falls on a cosine.
        learning_rate: The same, for the softmax layer and fine-tuning.
        weight_decay: AdamW's decay in fine-tuning.
        input_noise: The deviation of the noise added to standardised features in fine-tuning.
        label_smoothing: The share of each label that is spread over all classes.
        penalties: The L2, L1 and sparsity terms of pretraining.
        selector: A scikit-learn feature selector; the features that it rejects are zeroed.
        tuning: How the extractor is trained first, if it is trainable.
        pooling: How a subject's slices become a verdict; `auto` lets validation choose.
    """

    selected: Tensor

    def __init__(
        self,
        extractor: Extractor,
        hidden_sizes: Sequence[int] = (500, 100, 50),
        alpha: float | Literal["dynamic"] = "dynamic",
        pretrain_epochs: int | Sequence[int] = 15,
        softmax_epochs: int = 15,
        finetune_epochs: int = 50,
        batch_size: int = 128,
        pretrain_learning_rate: float = 3e-3,
        learning_rate: float = 1e-2,
        weight_decay: float = 0.3,
        input_noise: float = 1.0,
        label_smoothing: float = 0.05,
        penalties: Penalties = Penalties(),
        selector: Any = None,
        tuning: Tuning = Tuning(),
        pooling: Choice = "auto",
    ) -> None:
        super().__init__(extractor, tuning, pooling)
        if isinstance(pretrain_epochs, int):
            pretrain_epochs = [pretrain_epochs] * len(hidden_sizes)
        if len(pretrain_epochs) != len(hidden_sizes):
            raise ValueError("pretrain_epochs needs one number, or one for each of hidden_sizes.")
        if min(*pretrain_epochs, softmax_epochs, finetune_epochs) < 0 or not (
            softmax_epochs or finetune_epochs
        ):
            raise ValueError("Epochs cannot be negative, and the softmax layer needs some.")
        if not hidden_sizes or min(*hidden_sizes, batch_size) < 1:
            raise ValueError("hidden_sizes and batch_size must be positive.")
        if min(pretrain_learning_rate, learning_rate) <= 0 or min(weight_decay, input_noise) < 0:
            raise ValueError("Learning rates must be positive; decay and noise cannot be negative.")
        if not 0 <= label_smoothing < 1:
            raise ValueError("label_smoothing must lie between 0 and 1.")
        self.epochs = {f"pretrain_{n}": epochs for n, epochs in enumerate(pretrain_epochs, 1)}
        self.epochs |= {"softmax": softmax_epochs, "finetune": finetune_epochs}
        self.dynamic = alpha == "dynamic"
        self.batch_size, self.penalties, self.selector = batch_size, penalties, selector
        self.pretrain_learning_rate, self.learning_rate = pretrain_learning_rate, learning_rate
        self.weight_decay, self.input_noise = weight_decay, input_noise
        self.label_smoothing = label_smoothing

        width = len(self.feature_names)
        self.scale = Standardise(width, limit=4)
        self.register_buffer("selected", torch.ones(width))
        self.autoencoders = nn.ModuleList(
            SparseAutoencoder(inputs, hidden, 1.0 if alpha == "dynamic" else alpha)
            for inputs, hidden in pairwise([width, *hidden_sizes])
        )
        self.output = nn.Linear(hidden_sizes[-1], 1)

    def make_output_layer(self, n_classes: int) -> None:
        reshape_linear(self.output, self.output.in_features, n_classes)

    def widen(self, sequences: list[str]) -> None:
        super().widen(sequences)
        width, first = len(self.feature_names), self.autoencoders[0]
        assert isinstance(first, SparseAutoencoder)
        self.scale = Standardise(width, self.scale.limit).to(self.device)
        self.selected = torch.ones(width, device=self.device)
        reshape_linear(first.encoder, width, first.encoder.out_features)
        reshape_linear(first.decoder, first.decoder.in_features, width)

    def start_from(self, earlier: Recipe) -> None:
        super().start_from(earlier)
        if isinstance(earlier, FESAE):
            self.load_state_dict(earlier.state_dict())

    def encode(self, features: Tensor, depth: int | None = None) -> Tensor:
        """Return the code after `depth` autoencoders; at depth 0, the scaled features."""
        code = self.scale(features) * self.selected
        for autoencoder in list(self.autoencoders)[:depth]:
            code = autoencoder(code)
        return code

    def scores(self, features: Tensor) -> Tensor:
        return self.output(self.encode(features))

    def stages(self) -> dict[str, int]:
        # Pretraining would undo what an earlier fit has learned.
        return {
            name: epochs
            for name, epochs in self.epochs.items()
            if epochs and not (self.warm_started and name.startswith("pretrain"))
        }

    def make_stage(self, name: str, epochs: int) -> Stage:
        kind = {"softmax": Softmax, "finetune": FineTuning}.get(name, Pretraining)
        return kind(self, name, epochs)

    def sample(self, data: TrainingData) -> Examples:
        """Return enough of the training part for scales and statistics."""
        return data.train.examples(self.extractors, _SAMPLE_ROWS)

    @torch.no_grad()
    def fit_scales(self, stage: str, data: TrainingData) -> None:
        """Scale the features, and the code of each layer below a stage, on the training part."""
        features, labels, groups = self.sample(data)
        if stage == next(iter(self.stages())):
            self._start(features, labels, groups, data.seed)
        below: list[Any] = list(self.autoencoders)[: list(self.epochs).index(stage)]
        for depth, layer in enumerate(below):
            layer.fit_code_scale(self.encode(features.to(self.device), depth))

    def _start(self, features: Tensor, labels: Tensor, groups: Tensor, seed: int) -> None:
        # Drawn anew on the CPU, so that the weights follow from the data's seed alone.
        for layer in (*self.autoencoders.modules(), self.output):
            if isinstance(layer, nn.Linear):
                layer.load_state_dict(nn.Linear(layer.in_features, layer.out_features).state_dict())
        self.scale.fit(features)
        if self.selector is not None:
            from slicewise_core.estimators.pipeline import fit_estimator

            arguments = self.selector, features.numpy(), labels.numpy(), groups.numpy(), seed
            kept = distributed.on_rank_zero(lambda: fit_estimator(*arguments).get_support())
            self.selected.copy_(torch.from_numpy(kept))
