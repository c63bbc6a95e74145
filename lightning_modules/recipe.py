"""The base of every recipe: extractors, a head, a temperature and an outlier detector."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor

from datamodules.loaders import ReadyBatch
from datamodules.parts import TrainingData, image_features
from lightning_modules.callbacks.feeding import Feeding
from lightning_modules.callbacks.schedule import StagePreparation, StageSchedule, StageSwitch
from lightning_modules.metrics import Evaluation
from lightning_modules.network import NetworkStage
from lightning_modules.optimizers import stage_optimizers
from lightning_modules.saving import Checkpointed
from lightning_modules.stages import FitStage, Stage
from slicewise_core.features.base import Extractor
from slicewise_core.features.sequences import PerSequence, for_sequences
from slicewise_core.nn.modes import evaluating
from slicewise_core.nn.novelty import Novelty
from slicewise_core.nn.temperature import fit_temperature

_NOVELTY_ROWS = 2048


class Recipe(Checkpointed):
    """A head on top of extractors. A subclass defines `scores` and `make_stages`.

    `Trainer.fit` runs the stages in turn, and leaves the recipe calibrated and ready to predict.

    Args:
        extractors: What turns slices into features. A subclass registers them as submodules.

    Attributes:
        optimizer: Makes an optimiser of some parameters. It serves the networks that learn from
            pixels or, in a recipe that has none, the head.
        lr_scheduler: Makes a scheduler of that optimiser, in place of the cosine.
        allows_bfloat16: Whether a network's own `precision` holds under a float32 Trainer.
        calibrates_checkpoints: Whether a checkpoint from amid the last stage can predict.
        trained_on_val: Whether the part that `Trainer.validate` is given was trained on.
        plan: The stages of the present fit, by title.
        reused: The `Stage.snapshot` of stages that need not be trained again, by title.
        training_data: What the present fit learns from.
    """

    optimizer: Callable[..., torch.optim.Optimizer] | None = None
    lr_scheduler: Callable[..., Any] | None = None
    allows_bfloat16 = True
    calibrates_checkpoints = True
    trained_on_val = False

    def __init__(self, extractors: Sequence[Extractor]) -> None:
        super().__init__(extractors)
        self.feature_names = [name for each in extractors for name in each.feature_names]
        self.novelty = Novelty(len(self.feature_names))
        self.plan: dict[str, Stage] = {}
        self.reused: dict[str, Any] = {}
        self.training_data: TrainingData | None = None

    # What a recipe computes

    def scores(self, features: Tensor) -> Tensor:
        """Map (B, F) features to (B, K) logits, not yet calibrated."""
        raise NotImplementedError

    def probabilities(self, features: Tensor) -> Tensor:
        """Map (B, F) features to (B, K) calibrated probabilities."""
        self.check_fitted()
        return (self.scores(features) / self.temperature).softmax(1)

    def member_probabilities(self, features: Tensor) -> dict[str, Tensor]:
        """Return what each member of an ensemble says alone."""
        return {}

    def forward(self, slices: Tensor) -> Tensor:
        """Map (B, C, H, W) slices, in the extractors' view, to (B, K) probabilities."""
        return self.probabilities(torch.cat([each(slices) for each in self.extractors], 1))

    def recipes(self) -> Iterator["Recipe"]:
        """Yield this recipe, and every recipe inside it."""
        return (each for each in self.modules() if isinstance(each, Recipe))

    def frozen_extractors(self) -> list[Extractor]:
        """Return those that training leaves as they are, so that folds can share their features."""
        return [each for each in self.extractors if not each.trainable]

    def widen(self, sequences: list[str]) -> None:
        self.extractor: Extractor = for_sequences(self.extractor, sequences).to(self.device)
        self.extractors, self.feature_names = (self.extractor,), self.extractor.feature_names
        self.novelty, self.fitted = Novelty(len(self.feature_names)).to(self.device), False

    # How it learns

    def make_stages(self) -> list[Stage]:
        """Make the stages that train this recipe, in order."""
        raise NotImplementedError

    def make_plan(self, most_epochs: float = math.inf) -> list[Stage]:
        """Order the stages for one fit, each cut down to `most_epochs`."""
        stages = [stage for stage in self.make_stages() if stage.epochs]
        for stage in stages:
            stage.epochs = int(min(stage.epochs, most_epochs))
        for last in {stage.recipe: stage for stage in stages}.values():
            last.is_last = True
        for stage in [each for each in stages if isinstance(each, NetworkStage)] or stages:
            stage.make_optimizer, stage.make_scheduler = self.optimizer, self.lr_scheduler
        # Heads without gradients come last, so that a fit which a limit ends can still fit them.
        return sorted(stages, key=lambda stage: isinstance(stage, FitStage))

    def begin_fit(self, data: TrainingData) -> None:
        """Take the classes and first weights. A recipe that is fitted goes on from its own."""
        torch.manual_seed(data.seed)
        self.training_data, self.read, self.data_digest = data, data.read, data.digest
        self.take_inputs(data.sequences)
        for extractor in self.extractors:
            if isinstance(extractor, PerSequence) and not self.fitted:
                data.train.learn_usual(extractor)
        self.warm_started, self.fitted, self.refitted = self.fitted, False, False
        self.history, self.temperature, self.held_out, self.operating_point = [], 1.0, None, None
        self.set_classes(data.classes)

    def take_inputs(self, sequences: Sequence[str]) -> None:
        """Give the extractors their first weights, and then a channel for each sequence."""
        for recipe in self.recipes():
            if not recipe.has_weights and hasattr(recipe, "extractor"):
                recipe.extractor.load_initial_weights()
            recipe.has_weights = True
        self.set_sequences(sequences)

    def start_from(self, earlier: "Recipe") -> None:
        """Take over the weights of an earlier run."""
        self.set_sequences(earlier.sequences)
        for ours, theirs in zip(self.extractors, earlier.extractors, strict=True):
            ours.load_state_dict(theirs.state_dict())
        for recipe in self.recipes():
            recipe.has_weights = True

    @torch.no_grad()
    def calibrate(self, data: TrainingData) -> None:
        """Fit the temperature to the validation part, and the outlier detector to the rest."""
        with torch.random.fork_rng(devices=[self.device] * (self.device.type == "cuda")):
            torch.manual_seed(data.seed)
            if data.val:
                scores, labels = self.validation_scores(data)
                self.held_out = {"scores": scores, "labels": labels, "digest": data.val.digest}
                self.temperature = fit_temperature(scores, labels)
            features, _, groups = data.train.examples(self.extractors, _NOVELTY_ROWS)
            self.novelty.fit(features, groups)
        self.fitted = True

    def validation_scores(self, data: TrainingData) -> tuple[Tensor, Tensor]:
        """Return the logits and the labels of the validation part, on the CPU."""
        assert data.val
        features, labels, _ = data.val.examples(self.extractors)
        with evaluating(self):
            return self.scores(features.to(self.device)).cpu(), labels

    @property
    def stage(self) -> Stage:
        """The stage that the present fit is in."""
        assert self.progress
        return self.plan[self.progress.stage]

    @property
    def lr(self) -> float:
        """The first stage's learning rate: the one that Lightning's `lr_find` probes and sets."""
        first = self.make_plan()[0]
        if isinstance(first, FitStage):
            raise AttributeError("This recipe has no learning rate.")
        return first.learning_rate

    @lr.setter
    def lr(self, rate: float) -> None:
        self.make_plan()[0].learning_rate = rate
        self.update_hparams()

    # Lightning's hooks

    def configure_callbacks(self) -> list[Callback]:
        trainer: Any = self.trainer
        schedule = StageSchedule()
        others = [each for each in trainer.callbacks if not isinstance(each, StagePreparation)]
        trainer.callbacks = [StagePreparation(schedule), *others]  # Those returned here go last.
        return [Feeding(), schedule, StageSwitch(schedule)]

    def configure_optimizers(self) -> Any:
        assert self.progress
        return stage_optimizers(self.stage, self.trainer, self.progress.first_step)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        labels = batch[1].long()
        loss = self.stage.loss(self._stage_inputs(batch), labels)
        if not isinstance(self.stage, FitStage):
            by_epoch: Any = {"on_step": False, "on_epoch": True, "batch_size": len(labels)}
            self.log("train_loss", loss, prog_bar=True, sync_dist=True, **by_epoch)
        if getattr(self.trainer.strategy.model, "find_unused_parameters", True):
            return loss
        # By default DDP waits for every parameter's gradient, those of other stages too.
        return loss + 0 * sum(each.sum() for each in self.parameters() if each.requires_grad)

    def on_validation_epoch_start(self) -> None:
        self.evaluation = Evaluation(len(self.classes), self.device, self.trainer.world_size > 1)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if self.training_data and isinstance(self.stage, FitStage):
            self._score_held_out(self.stage.recipe, batch_idx)
        elif self.trained_on_val and isinstance(batch, ReadyBatch):
            self._score_held_out(self, batch_idx)
        else:
            self._score(batch)

    def on_validation_epoch_end(self) -> None:
        metrics = self.evaluation.compute("val")
        self.log_dict(metrics, prog_bar=True, sync_dist=True)
        if self.training_data:
            if not self.stage.learns_labels:
                metrics = {"val_loss": self.evaluation.stage_loss.compute()}
            by_stage = {f"{self.stage.name}/{name}": value for name, value in metrics.items()}
            self.log_dict(by_stage, sync_dist=True)

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._score(batch)

    def on_test_epoch_end(self) -> None:
        self.log_dict(self.evaluation.compute("test"), sync_dist=True)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        self.check_fitted()
        if not len(batch[0]):
            return torch.empty(0, len(self.classes), device=self.device)
        with torch.autocast(self.device.type, enabled=False):
            return self.probabilities(self._features(batch))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Calibrate first if the last stage is under way, so that the file is a whole model."""
        data, progress = self.training_data, self.progress
        if data and progress and progress.begun and not progress.ended_at:
            is_last = self.stage is [*self.plan.values()][-1]
            if is_last and self.calibrates_checkpoints:
                self.stage.end(data)
                checkpoint["state_dict"] = self.state_dict()
        super().on_save_checkpoint(checkpoint)

    def _stage_inputs(self, batch: Any) -> Tensor:
        if isinstance(batch, ReadyBatch):
            return batch.inputs
        with torch.no_grad():
            return self.stage.inputs_of_images(batch[0])

    def _features(self, batch: Any) -> Tensor:
        if isinstance(batch, ReadyBatch):
            return batch.inputs
        return image_features(self.extractors, batch if isinstance(batch, Tensor) else batch[0])

    def _score(self, batch: Any) -> None:
        if not len(labels := batch[1].long()):  # This process has no row of the batch.
            return self.evaluation.update(torch.empty(0, 1, device=self.device), labels)
        with torch.autocast(self.device.type, enabled=False):
            if not self.training_data:
                self.check_fitted()
                return self.evaluation.update(self.scores(self._features(batch)), labels)
            inputs = self._stage_inputs(batch)
            self.evaluation.update(self.stage.scores(inputs), labels)
            if not self.stage.learns_labels:
                self.evaluation.stage_loss.update(self.stage.loss(inputs, labels), len(labels))

    def _score_held_out(self, recipe: "Recipe", batch_idx: int) -> None:
        """A head may since have been refitted on these rows, so use its scores from before."""
        if recipe.held_out and not batch_idx:
            scores, labels = (recipe.held_out[key].to(self.device) for key in ("scores", "labels"))
            self.evaluation.update(scores, labels)
