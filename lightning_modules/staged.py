"""The base of every model: it learns in stages, all within one `Trainer.fit`."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor

from datamodules.loaders import ReadyBatch
from datamodules.masks import MaskBatch
from datamodules.parts import TrainingData
from lightning_modules.callbacks.feeding import Feeding
from lightning_modules.callbacks.schedule import StagePreparation, StageSchedule, StageSwitch
from lightning_modules.checkpointed import Checkpointed
from lightning_modules.optimizers import stage_optimizers
from lightning_modules.stages import FitStage, Stage


class Staged(Checkpointed):
    """Runs the stages that a subclass makes in `make_stages`, one after another.

    Attributes:
        optimizer: Makes an optimiser of some parameters. It serves the networks that learn from
            pixels or, in a recipe that has none, the head.
        lr_scheduler: Makes a scheduler of that optimiser, in place of the cosine.
        allows_bfloat16: Whether a network's own `precision` holds under a float32 Trainer.
        calibrates_checkpoints: Whether a checkpoint from amid the last stage can predict.
        learns_masks: Whether it learns the scans' masks, and needs no labels.
        refit: Whether it may learn from the validation part once that has calibrated it.
        refitted: Whether the validation part was trained on in the end.
        plan: The stages of the present fit, by title.
        reused: The `Stage.snapshot` of stages that need not be trained again, by title.
        training_data: What the present fit learns from.
    """

    optimizer: Callable[..., torch.optim.Optimizer] | None = None
    lr_scheduler: Callable[..., Any] | None = None
    allows_bfloat16 = calibrates_checkpoints = refit = True
    learns_masks = refitted = False

    def __init__(self) -> None:
        super().__init__()
        self.plan: dict[str, Stage] = {}
        self.reused: dict[str, Any] = {}
        self.training_data: TrainingData | None = None

    def recipes(self) -> Iterator[Any]:
        """Yield this recipe, and every recipe inside it."""
        return (each for each in self.modules() if isinstance(each, Staged))

    def make_stages(self) -> list[Stage]:
        """Make the stages that train this recipe, in order."""
        raise NotImplementedError

    def make_plan(self, most_epochs: float = math.inf) -> list[Stage]:
        """Order the stages for one fit, each cut down to `most_epochs`.

        With no test part, each last stage goes on for a while with the validation part too.
        """
        stages = [stage for stage in self.make_stages() if stage.epochs]
        for stage in stages:
            stage.epochs = int(min(stage.epochs, most_epochs))
        for last in {stage.recipe: stage for stage in stages}.values():
            last.is_last = True
        for stage in [each for each in stages if each.from_pixels] or stages:
            stage.make_optimizer, stage.make_scheduler = self.optimizer, self.lr_scheduler
        # Heads without gradients come last, so that a fit which a limit ends can still fit them.
        stages.sort(key=lambda stage: isinstance(stage, FitStage))
        is_final, plan = self.training_data and self.training_data.is_final, []
        for stage in stages:
            plan.append(stage)
            goes_on = is_final and stage.is_last and stage.recipe.refit
            if goes_on and not isinstance(stage, FitStage):
                plan.append(stage.refit())
        return plan

    def begin_fit(self, data: TrainingData) -> None:
        """Take the classes and first weights. A recipe that is fitted goes on from its own."""
        torch.manual_seed(data.seed)
        self.training_data, self.read, self.data_digest = data, data.read, data.digest
        self.take_inputs(data.sequences)
        self.warm_started, self.history = self.fitted, []
        self.fitted = self.refitted = False
        self.set_classes(data.classes)

    def take_inputs(self, sequences: Sequence[str]) -> None:
        """Give the networks their first weights, and then a channel for each sequence."""
        raise NotImplementedError

    def start_from(self, earlier: Any) -> None:
        """Take over the weights of an earlier run's model."""
        raise NotImplementedError

    def calibrate(self, data: TrainingData) -> None:
        """Finish the model once its last stage has ended, and set `fitted`."""
        raise NotImplementedError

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
        loss = (self.stage.compiled_loss or self.stage.loss)(self._stage_inputs(batch), labels)
        if not isinstance(self.stage, FitStage):
            by_epoch: Any = {"on_step": False, "on_epoch": True, "batch_size": len(labels)}
            self.log("train_loss", loss, prog_bar=True, sync_dist=True, **by_epoch)
        if getattr(self.trainer.strategy.model, "find_unused_parameters", True):
            return loss
        # By default DDP waits for every parameter's gradient, those of other stages too.
        return loss + 0 * sum(each.sum() for each in self.parameters() if each.requires_grad)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Calibrate first if the last stage is under way, so that the file is a whole model."""
        data, progress = self.training_data, self.progress
        if data and progress and progress.begun and not progress.ended_at:
            stages = list(self.plan.values())
            is_last = all(each.is_refit for each in stages[stages.index(self.stage) + 1 :])
            if is_last and self.calibrates_checkpoints:
                self.stage.end(data)
                checkpoint["state_dict"] = self.state_dict()
        super().on_save_checkpoint(checkpoint)

    def _stage_inputs(self, batch: Any) -> Tensor:
        if isinstance(batch, ReadyBatch | MaskBatch):
            return batch[0]
        with torch.no_grad():
            return self.stage.inputs_of_images(batch[0])
