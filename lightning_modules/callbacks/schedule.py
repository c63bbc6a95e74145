"""Running a recipe's stages, one after another, in one `Trainer.fit`."""

import math
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint

from datamodules.loaders import epoch_seed
from lightning_modules.callbacks import monitors
from lightning_modules.callbacks.feeding import Feeding, feed_stage, training_data
from lightning_modules.stages import FitStage, Progress, Stage
from slicewise_core import distributed
from slicewise_core.errors import SlicewiseError

# A stage of one step takes that step and is validated, whatever share of batches the others take.
_ONE_STEP = {"limit_train_batches": 1, "val_check_interval": 1.0, "check_val_every_n_epoch": 1}


class StageSchedule(Callback):
    """Gives each stage its batches, optimiser and epochs, and keeps its best epoch.

    The Trainer's `max_epochs` caps each stage, since capping their sum would cut the last out.
    """

    ended_with: list[dict[str, Any]] | None = None

    def prepare(self, trainer: Any, recipe: Any, stage: str) -> None:
        """Size the recipe to its data, and plan its stages."""
        self.restore = ExitStack()
        self.trainer, self.recipe, recipe.training_data = trainer, recipe, None
        if stage != "fit":
            return
        if trainer.precision.endswith("-true") and trainer.precision != "32-true":
            raise SlicewiseError(
                f"Use precision 32, 16-mixed or bf16-mixed, not {trainer.precision}."
            )
        self._borrow_settings()
        self.given = training_data(trainer, recipe)
        recipe.to(trainer.strategy.root_device).train()
        self._start_afresh()

    def _borrow_settings(self) -> None:
        """Note the settings that stages change, to put them back when the fit ends."""
        trainer, loop, cudnn = self.trainer, self.trainer.fit_loop, torch.backends.cudnn
        self.most_epochs = math.inf if loop.max_epochs in (None, -1) else loop.max_epochs
        self.limits = {name: getattr(trainer, name) for name in (*_ONE_STEP, "limit_val_batches")}
        borrowed: list[tuple[Any, str]] = [
            (trainer, name) for name in (*self.limits, "reload_dataloaders_every_n_epochs")
        ]
        borrowed += [(loop, "max_epochs"), (loop.epoch_loop, "max_steps"), (cudnn, "allow_tf32")]
        for owner, name in borrowed:
            self.restore.callback(setattr, owner, name, getattr(owner, name))
        for recipe in self.recipe.recipes():
            self.restore.callback(setattr, recipe, "training_data", None)
        # Convolutions get TF32 only if the user has chosen it for products too.
        cudnn.allow_tf32 = torch.get_float32_matmul_precision() != "highest"
        if trainer.fast_dev_run:
            loop.epoch_loop.max_steps = -1  # A few batches of every stage.

    def _start_afresh(self) -> None:
        self.recipe.begin_fit(self.given)
        self.data = self.recipe.training_data  # It may have worked out labels for single slices.
        self._make_plan()
        first = next(iter(self.recipe.plan))
        self._enter(Progress(first, self.trainer.current_epoch, self.trainer.global_step))
        self.optimised = self.stage.title, self.stage.learning_rate

    def _make_plan(self) -> None:
        self.recipe.plan = {each.title: each for each in self.recipe.make_plan(self.most_epochs)}
        for title, weights in self.recipe.reused.items():
            self.recipe.plan.pop(title).restore(weights)
        if len(self.recipe.plan) > 1:
            self.trainer.reload_dataloaders_every_n_epochs = 1

    def on_load_checkpoint(self, trainer: Trainer, recipe: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        if not (progress := recipe.progress):  # Format 1 has weights only.
            return self._start_afresh()
        self._make_plan()
        if progress.stage not in recipe.plan:
            raise SlicewiseError(f"The checkpoint is in {progress.stage}, which this recipe lacks.")
        if recipe.data_digest != self.given.digest:
            raise SlicewiseError(
                "The checkpoint was trained on other slices, or on another split of them. Repeat "
                "its data settings and seed. To start from its weights on new data, use "
                "--init_from, or load_from_checkpoint and then fit."
            )
        ended_at, last_epoch = progress.ended_at, progress.first_epoch + self.stage.epochs
        if ended_at and self._later():
            progress = Progress(self._later()[0].title, *ended_at)
        elif ended_at and ended_at[0] < last_epoch and not progress.stopped_early:
            progress.ended_at, progress.best_weights = (
                None,
                self.stage.snapshot(),
            )  # A limit was raised.
        if not progress.begun:
            checkpoint.update(optimizer_states=[], lr_schedulers=[])  # The stage before's.
        self._enter(progress)
        self.optimised = self.stage.title, self.stage.learning_rate

    @property
    def stage(self) -> Stage:
        return self.recipe.stage

    @property
    def progress(self) -> Progress:
        return self.recipe.progress

    @property
    def epoch(self) -> int:
        """The present epoch, counted within the stage."""
        return self.trainer.current_epoch - self.progress.first_epoch

    def _later(self) -> list[Stage]:
        stages = list(self.recipe.plan.values())
        return stages[stages.index(self.stage) + 1 :]

    def _enter(self, progress: Progress) -> None:
        """Prepare the stage that `progress` is in, before Lightning asks for its loaders."""
        self.recipe.progress, trainer = progress, self.trainer
        if not progress.begun:
            torch.manual_seed(self.data.seed)
            if not self.stage.is_refit:
                self.stage.begin(self.data)
        feed_stage(trainer, self.stage, progress.first_epoch)
        one_step = _ONE_STEP | {"limit_val_batches": int(self.limits["limit_val_batches"] > 0)}
        for name, value in (one_step if isinstance(self.stage, FitStage) else self.limits).items():
            setattr(trainer, name, value)
        self._set_last_epoch()

    def _set_last_epoch(self) -> None:
        ended_at, later = self.progress.ended_at, sum(each.epochs for each in self._later())
        end = ended_at[0] if ended_at else self.progress.first_epoch + self.stage.epochs
        self.trainer.fit_loop.max_epochs = end + later

    def on_fit_start(self, trainer: Trainer, recipe: Any) -> None:
        saved, given = self.progress.optimizer, type(trainer.optimizers[0]).__name__
        if saved not in ("", given) and not self.progress.ended_at:
            raise SlicewiseError(
                f"The checkpoint was being trained with {saved}, not {given}. Repeat its optimizer."
            )

    def on_train_epoch_start(self, trainer: Trainer, recipe: Any) -> None:
        if self.optimised != (wanted := (self.stage.title, self.stage.learning_rate)):
            trainer.strategy.setup_optimizers(trainer)
            self.optimised = wanted
        monitors.reset_monitors(trainer, self.stage, is_new=not self.progress.begun)
        monitors.rearm_early_stopping(trainer)
        self.progress.begun = True
        if self.stage.is_refit:
            self.stage.recipe.refitted = True
        self.progress.optimizer = type(trainer.optimizers[0]).__name__
        # Each epoch's randomness stands alone, so that a resumed run repeats an unbroken one.
        torch.manual_seed(epoch_seed(self.data.seed, self.epoch, distributed.rank()))

    def on_train_batch_start(self, trainer: Trainer, recipe: Any, batch: Any, _: int) -> None:
        if isinstance(self.stage, FitStage):
            self.stage.fit(self.data)

    def on_validation_end(self, trainer: Trainer, recipe: Any) -> None:
        if not recipe.training_data or trainer.sanity_checking or isinstance(self.stage, FitStage):
            return
        for metric in ("val_loss", "val_accuracy", "val_dice"):
            self._record(metric, trainer.callback_metrics.get(f"{self.stage.name}/{metric}"))
        score, progress = monitors.validation_score(trainer, self.stage), self.progress
        if self.stage.learns_labels and score is not None and score < progress.best_score:
            progress.best_score, progress.best_epoch = score, trainer.current_epoch
            progress.best_weights = self.stage.snapshot()

    def on_train_epoch_end(self, trainer: Trainer, recipe: Any) -> None:
        stage, progress = self.stage, self.progress
        loss = trainer.callback_metrics.get("train_loss")
        if loss is not None and not isinstance(stage, FitStage):
            recipe.log(f"{stage.name}/train_loss", loss, sync_dist=True)
            self._record("train_loss", loss)
        stage.end_epoch(self.epoch, self.data)
        self._average_weights()
        waited = trainer.current_epoch - progress.best_epoch if progress.best_weights else 0
        if self.epoch + 1 >= stage.epochs:
            self._end()
        elif waited >= (stage.patience or math.inf):
            self.stop_early()

    def _average_weights(self) -> None:
        """In the stage's `averaged_epochs`, keep their running mean as the best weights."""
        progress, first = self.progress, max(self.stage.epochs - self.stage.averaged_epochs, 0)
        if (earlier := self.epoch - first) < 0:
            return
        weights = self.stage.snapshot()
        if earlier and progress.best_weights:
            for layer, mean in zip(weights, progress.best_weights, strict=True):
                for key, item in layer.items():
                    if isinstance(item, torch.Tensor) and item.is_floating_point():
                        item.lerp_(mean[key].to(item.device), earlier / (earlier + 1))
        progress.best_weights, progress.best_epoch = weights, self.trainer.current_epoch
        progress.best_score = -math.inf  # No single epoch replaces it.

    def _record(self, metric: str, value: torch.Tensor | None) -> None:
        if value is None:
            return
        if not value.isfinite():
            raise SlicewiseError(
                f"Training diverged in {self.stage.title}; lower the learning rate."
            )
        self.recipe.history.append((self.stage.title, self.epoch, metric, float(value)))

    def stop_early(self) -> None:
        """End the stage because validation no longer improves, if `min_epochs` allows."""
        if not self.progress.ended_at and self.epoch + 1 >= (self.trainer.min_epochs or 0):
            self.progress.stopped_early = True
            self._end()

    def _end(self, next_epoch: int | None = None) -> None:
        progress, trainer = self.progress, self.trainer
        if progress.best_weights:
            self.stage.restore(progress.best_weights)
        next_epoch = trainer.current_epoch + 1 if next_epoch is None else next_epoch
        progress.best_weights, progress.ended_at = None, (next_epoch, trainer.global_step)
        self.stage.end(self.data)
        self.ended_with = None if self._later() else self.stage.snapshot()
        self._set_last_epoch()

    def advance(self) -> None:
        """Go on to the next stage, if this one has ended."""
        if self.progress.ended_at and (later := self._later()):
            self._enter(Progress(later[0].title, *self.progress.ended_at))

    def on_train_end(self, trainer: Trainer, recipe: Any) -> None:
        """After `max_steps`, `max_time` or a callback's stop, finish what needs no more steps."""
        left = self._later() if self.progress.begun else [self.stage, *self._later()]
        if not all(isinstance(each, FitStage) or each.is_refit for each in left):
            return warnings.warn(
                f"Training stopped in {self.stage.title}, before the model can predict. Go on "
                "with ckpt_path, or shorten every stage with max_epochs.",
                stacklevel=1,
            )
        while not self.progress.ended_at:
            self._end(trainer.current_epoch)
            self.advance()
        if not _same_weights(self.ended_with or [], self.stage.snapshot()):
            self.stage.end(self.data)  # A callback, such as `WeightAveraging`, has replaced them.

    def on_fit_end(self, trainer: Trainer, recipe: Any) -> None:
        recipe.eval()

    def teardown(self, trainer: Trainer, recipe: Any, stage: str) -> None:
        self.restore.close()

    def on_exception(self, trainer: Trainer, recipe: Any, exception: BaseException) -> None:
        if hasattr(self, "restore"):
            self.restore.close()


def _same_weights(first: list[dict[str, Any]], second: list[dict[str, Any]]) -> bool:
    layers = zip(first, second, strict=False)
    pairs = ((item, other[key]) for one, other in layers for key, item in one.items())
    return all(a.equal(b) for a, b in pairs if isinstance(a, torch.Tensor))


class StagePreparation(Callback):
    """Goes before the user's callbacks, so that in their `setup` the layers have their sizes.

    Args:
        schedule: The schedule to prepare.
    """

    def __init__(self, schedule: StageSchedule) -> None:
        self.schedule = schedule

    def setup(self, trainer: Trainer, recipe: Any, stage: str) -> None:
        self.schedule.prepare(trainer, recipe, stage)


class StageSwitch(Checkpoint):
    """Moves on to the next stage once `EarlyStopping` and `ModelCheckpoint` have seen an epoch.

    It is a `Checkpoint` only because Lightning calls those last.

    Args:
        schedule: The schedule to move on.
    """

    best_model_path = ""

    def __init__(self, schedule: StageSchedule) -> None:
        self.schedule = schedule

    def on_train_epoch_end(self, trainer: Trainer, recipe: Any) -> None:
        if monitors.take_early_stop(trainer):
            self.schedule.stop_early()
        self.schedule.advance()

    def teardown(self, trainer: Any, recipe: Any, stage: str) -> None:
        # The next call brings new ones, and `ckpt_path="best"` would take this for a saver.
        ours = (Feeding, StagePreparation, StageSchedule, StageSwitch)
        trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, ours)]
