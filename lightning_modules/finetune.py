"""A network trained from pixels, with a linear layer on top."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from datamodules import SliceDataModule
from lightning_modules.recipe import Recipe
from slicewise_core.features.base import Extractor
from slicewise_core.features.network import Network

_WARM_UP = 0.15


@dataclass(frozen=True)
class Tuning:
    """How a network is trained from pixels.

    Attributes:
        epochs: The most epochs. The learning rate warms up, then falls to 0 on a cosine.
        patience: Stop and return to the best epoch after this many with no lower validation loss.
        batch_size: Slices per step, over all devices together.
        learning_rate: AdamW's peak.
        weight_decay: AdamW's decay of the weight matrices.
        label_smoothing: The share of each label that is spread over all classes.
        balance_classes: Give each class the same total weight in the loss.
        flip: Mirror half the slices left to right.
        augmentation: Scales the random rotation, shift, zoom and gamma; 0 switches them off.
    """

    epochs: int = 15
    patience: int = 8
    batch_size: int = 32
    learning_rate: float = 1e-3
    weight_decay: float = 0.05
    label_smoothing: float = 0.05
    balance_classes: bool = True
    flip: bool = True
    augmentation: float = 1.0

    def __post_init__(self) -> None:
        if min(self.epochs, self.patience, self.batch_size, self.learning_rate) <= 0:
            raise ValueError("epochs, patience, batch_size and learning_rate must be positive.")
        if not 0 <= self.augmentation <= 5 or self.weight_decay < 0:
            raise ValueError("augmentation lies between 0 and 5; weight_decay cannot be negative.")
        if not 0 <= self.label_smoothing < 1:
            raise ValueError("label_smoothing must lie between 0 and 1.")


class FineTune(Recipe):
    """Trains a network and a linear layer together.

    Args:
        extractor: A `Backbone`, a `SmallCNN` or another `Network`.
        tuning: How it is trained.
    """

    learns_from_pixels = True

    def __init__(self, extractor: Extractor, tuning: Tuning = Tuning()) -> None:
        if not isinstance(extractor, Network):
            raise ValueError(
                f"{type(extractor).__name__} has nothing to fine-tune. For a linear layer on it, "
                "use EstimatorHead with LogisticRegression."
            )
        super().__init__([extractor])
        self.extractor, self.tuning = extractor, tuning
        self.best: dict[str, Any] = {"loss": math.inf, "epoch": 0, "weights": None}

    def make_output_layer(self, n_classes: int) -> None:
        self.output = nn.Linear(len(self.feature_names), n_classes)

    def start_from(self, earlier: Recipe) -> None:
        super().start_from(earlier)
        if isinstance(earlier, FineTune):
            self.set_classes(earlier.classes)
            self.output.load_state_dict(earlier.output.state_dict())

    def scores(self, features: Tensor) -> Tensor:
        return self.output(features)

    def stages(self) -> dict[str, int]:
        return {"network": self.tuning.epochs}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        parameters = [each for each in self.parameters() if each.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [each for each in parameters if each.ndim > 1]},
            {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(
            groups,
            lr=self.tuning.learning_rate,
            weight_decay=self.tuning.weight_decay,
            # Lightning cannot clip the gradients of a fused optimiser under mixed precision.
            fused=not self.trainer.gradient_clip_val,
        )
        steps = self.trainer.estimated_stepping_batches

        def factor(step: int) -> float:
            done = (step + 0.5) / steps
            falling = (1 + math.cos(math.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2
            return done / _WARM_UP if done < _WARM_UP else falling

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_fit_start(self) -> None:
        data: SliceDataModule = self.trainer.datamodule  # type: ignore[attr-defined]
        counts = data.labels[data.split.train].bincount(minlength=len(self.classes))
        self.class_weights = (1 / counts).to(self.device) if self.tuning.balance_classes else None
        self.augmentations = _augmentations(self.tuning)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> tuple[Tensor, Tensor]:
        slices, labels = batch
        images = slices / 255
        for augment in self.augmentations if self.trainer.training else ():
            images = augment(images)
        return images, labels

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(
            self.scores(self.extractor.embed(images)),
            labels,
            self.class_weights,
            label_smoothing=self.tuning.label_smoothing,
        )
        self.record("train_loss", loss, len(labels))
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        images, labels = batch
        self.record_validation(self.scores(self.extractor.embed(images)), labels)

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        loss = self.trainer.callback_metrics.get("network/val_loss")
        if loss is None:
            return
        if loss < self.best["loss"]:
            weights = copy.deepcopy([self.extractor.state_dict(), self.output.state_dict()])
            self.best = {"loss": float(loss), "epoch": self.current_epoch, "weights": weights}
        elif self.current_epoch - self.best["epoch"] >= self.tuning.patience:
            for part, best in zip((self.extractor, self.output), self.best["weights"], strict=True):
                part.load_state_dict(best)
            self.trainer.should_stop = True

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["best"] = self.best

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.best = checkpoint["best"]


def _augmentations(tuning: Tuning) -> list[nn.Module]:
    from kornia import augmentation

    chosen: list[nn.Module] = [augmentation.RandomHorizontalFlip()] if tuning.flip else []
    if strength := tuning.augmentation:
        shift, zoom, gamma = 0.04 * strength, 1.06**strength, 1.15**strength
        chosen += [
            augmentation.RandomAffine(8 * strength, (shift, shift), (1 / zoom, zoom)),
            augmentation.RandomGamma((1 / gamma, gamma), p=0.5),
        ]
    return chosen
