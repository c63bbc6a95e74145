"""The feature-enhanced stacked autoencoder."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from datamodules import SliceDataModule
from datamodules.loaders import FeatureBatch, epoch_seed, shuffled_batches
from lightning_modules.finetune import Tuning
from lightning_modules.frozen import FeatureHead
from lightning_modules.recipe import Recipe
from slicewise_core import distributed
from slicewise_core.estimators.pipeline import fit_estimator
from slicewise_core.features.base import Extractor
from slicewise_core.nn.autoencoder import Penalties, SparseAutoencoder
from slicewise_core.nn.energy import dynamic_alpha
from slicewise_core.nn.scaling import Standardise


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
    ) -> None:
        super().__init__(extractor, tuning)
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
        self.code_width = hidden_sizes[-1]
        self.warm_started = False

    def make_output_layer(self, n_classes: int) -> None:
        self.output = nn.Linear(self.code_width, n_classes)

    def start_from(self, earlier: Recipe) -> None:
        super().start_from(earlier)
        if isinstance(earlier, FESAE):
            self.load_state_dict(earlier.state_dict())
            self.history, self.temperature, self.warm_started = [], 1.0, True

    def encode(self, features: Tensor, depth: int | None = None) -> Tensor:
        """The code after `depth` autoencoders; at depth 0, the scaled features."""
        code = self.scale(features) * self.selected
        for autoencoder in list(self.autoencoders)[:depth]:
            code = autoencoder(code)
        return code

    def scores(self, features: Tensor) -> Tensor:
        return self.output(self.encode(features))

    def stages(self) -> dict[str, int]:
        # Pretraining would undo what an earlier run has learned.
        return {
            name: 0 if self.warm_started and name.startswith("pretrain") else epochs
            for name, epochs in self.epochs.items()
        }

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._inputs: dict[str, Tensor] = {}
        if stage != "fit" or self.warm_started:
            return
        data: SliceDataModule = self.trainer.datamodule  # type: ignore[attr-defined]
        batch = data.feature_batch(self.extractor, data.split.train)
        self.scale.fit(batch.features)
        if self.selector is not None:
            table, labels, groups = (column.numpy() for column in batch)
            kept = distributed.on_rank_zero(
                lambda: fit_estimator(self.selector, table, labels, groups, self.seed).get_support()
            )
            self.selected.copy_(torch.from_numpy(kept))

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        """One optimiser per stage, holding only what that stage may change."""
        encoders = [
            each for name, each in self.autoencoders.named_parameters() if "encoder" in name
        ]
        alone = [*self.autoencoders, self.output]
        return [
            *(torch.optim.Adam(part.parameters(), fused=True) for part in alone),
            torch.optim.AdamW(
                [*encoders, *self.output.parameters()], weight_decay=self.weight_decay, fused=True
            ),
        ]

    @property
    def _stage_number(self) -> int:
        return list(self.epochs).index(self.stage)

    @property
    def _pretrained(self) -> Any:
        """The autoencoder that this stage trains, if it is a pretraining stage."""
        number = self._stage_number
        return self.autoencoders[number] if number < len(self.autoencoders) else None

    def training_step(self, batch: FeatureBatch) -> None:
        """One epoch of the current stage."""
        stage, epoch = self.schedule[self.current_epoch]
        optimizer = self.optimizers()[self._stage_number]  # type: ignore[index]
        first_rate = self.pretrain_learning_rate if self._pretrained else self.learning_rate
        progress = epoch / self.plan[stage]
        optimizer.param_groups[0]["lr"] = first_rate * (1 + math.cos(math.pi * progress)) / 2
        seed = epoch_seed(self.seed, self.current_epoch)

        # Half precision gains nothing at this size, and autocast would reuse stale weights.
        with torch.autocast(self.device.type, enabled=False):
            inputs, losses = self._stage_inputs(batch.features), []
            for rows in shuffled_batches(len(inputs), self.batch_size, seed, self.device):
                loss = self._loss(inputs[rows], batch.labels[rows])
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()
                losses.append(loss.detach())
            self.record("train_loss", torch.stack(losses).mean(), len(inputs))
            if self.dynamic and self._pretrained and epoch == (self.plan[stage] - 1) // 2:
                self._choose_alpha(self._pretrained, inputs)

    @torch.no_grad()
    def _stage_inputs(self, features: Tensor) -> Tensor:
        """The layers below a stage are fixed, so their code is computed once."""
        if self.stage not in self._inputs:
            if not (self.warm_started or self.schedule[self.current_epoch][1]):
                below: list[Any] = list(self.autoencoders)[: self._stage_number]
                for depth, layer in enumerate(below):
                    layer.fit_code_scale(self.encode(features, depth))
            depth = 0 if self.stage == "finetune" else self._stage_number
            self._inputs = {self.stage: self.encode(features, depth)}
        return self._inputs[self.stage]

    def _loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        if autoencoder := self._pretrained:
            return autoencoder.loss(inputs, self.penalties)
        if self.stage == "finetune":
            inputs = inputs.addcmul(torch.randn_like(inputs), self.selected, value=self.input_noise)
            for autoencoder in self.autoencoders:
                inputs = autoencoder(inputs)
        logits = self.output(inputs)
        return nn.functional.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)

    @torch.no_grad()
    def _choose_alpha(self, autoencoder: SparseAutoencoder, inputs: Tensor) -> None:
        activations = autoencoder.activate(inputs)
        autoencoder.energy.alpha = distributed.on_rank_zero(
            lambda: dynamic_alpha(inputs, activations, autoencoder.decoder(activations))
        )

    def validation_step(self, batch: FeatureBatch) -> None:
        if autoencoder := self._pretrained:
            inputs = self.encode(batch.features, self._stage_number)
            self.record("val_loss", autoencoder.loss(inputs, self.penalties), len(inputs))
        else:
            self.record_validation(self.scores(batch.features), batch.labels)

    def on_train_end(self) -> None:
        self._inputs = {}
