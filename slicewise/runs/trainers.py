"""Lightning Trainers from a config's `trainer` section: one for each module that a run fits."""

import atexit
import itertools
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from datamodules import SliceDataModule
from lightning_modules import Recipe
from lightning_modules.callbacks import AtomicCheckpointIO, ResumePoint, StageProgress
from lightning_modules.recipe import Train
from slicewise_core import distributed
from slicewise_core.checkpoints import load_tensors, save_tensors
from slicewise_core.devices import has_bfloat16
from slicewise_core.errors import SlicewiseError
from slicewise_core.specs import build

DEFAULTS = {
    "devices": 1,
    "logger": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 1,
    "use_distributed_sampler": False,
}
# Advice that does not fit loaders of one batch, or a head without an optimiser.
_NOISE = (
    ".*does not have many workers",
    ".*configure_optimizers` returned `None`",
    ".*GPU available but not used",
    ".*LeafSpec",
    "You have overridden `on_after_batch_transfer`",
    ".*module.s. in eval mode",
    ".*validation_step. but have no .val_dataloader",
)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Drop Lightning's banners, and turn its complaints about settings into ours."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [each.level for each in loggers]
    with warnings.catch_warnings():
        for message in _NOISE:
            warnings.filterwarnings("ignore", message)
        for each in loggers:
            each.setLevel(logging.WARNING)
        try:
            yield
        except MisconfigurationException as error:
            raise SlicewiseError(f"Bad trainer settings: {error}") from error
        except torch.OutOfMemoryError as error:
            raise SlicewiseError(
                "The device ran out of memory. Lower the batch_size or the extractor's size."
            ) from error
        except RuntimeError as error:
            if not str(error).startswith("Early stopping conditioned"):
                raise
            raise SlicewiseError(
                "Metrics are named by stage: monitor, say, finetune/val_loss or network/val_loss, "
                "with strict: false. Networks stop early anyway; see --model.tuning.patience."
            ) from error
        finally:
            for each, level in zip(loggers, levels, strict=True):
                each.setLevel(level)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


class Trainers:
    """Checks the settings and finds this process's device; `launch` starts the other processes."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = DEFAULTS | {key: item for key, item in settings.items() if item is not None}
        precision = str(self.settings.get("precision", ""))
        if precision not in ("", "32", "32-true", "16", "16-mixed", "bf16", "bf16-mixed"):
            raise SlicewiseError(f"Use precision 32, 16-mixed or bf16-mixed, not {precision}.")
        if self.settings.get("use_distributed_sampler"):
            raise SlicewiseError("Slicewise shares the slices out itself: no distributed sampler.")
        if batches := self.settings.pop("fast_dev_run", False):
            self.settings |= {"max_epochs": 1, "limit_train_batches": int(batches)}
        if self.settings.get("max_epochs") == 0:
            raise SlicewiseError("max_epochs must be at least 1.")
        self._first = self._trainer(build(self.settings) | {"logger": False})
        self.device = self._first.strategy.root_device
        self.processes, self.leads = self._first.world_size, self._first.is_global_zero

    def launch(self) -> None:
        """With several devices, start a process on each, unless torchrun or SLURM has."""
        if self.processes == 1 or distributed.world_size() > 1:
            return
        strategy = self._first.strategy
        if strategy.launcher is None or strategy.launcher.is_interactive_compatible:
            raise SlicewiseError("Several devices need the ddp strategy, outside a notebook.")
        with _quiet_lightning():
            strategy.launcher.launch(strategy.setup_environment, trainer=self._first)
        atexit.register(distributed.leave)

    def _trainer(self, options: dict[str, Any]) -> Trainer:
        options = {"max_epochs": -1, "enable_checkpointing": False} | options
        if any(isinstance(each, Checkpoint) for each in _as_list(options.get("callbacks"))):
            options["enable_checkpointing"] = True
        try:
            with _quiet_lightning():
                trainer = Trainer(**options)
                if trainer.world_size > 1 and options.get("strategy", "auto") in ("auto", "ddp"):
                    # Stages leave parameters idle, and ranks wait while one fits an estimator.
                    strategy = DDPStrategy(find_unused_parameters=True, timeout=timedelta(days=1))
                    options["strategy"] = strategy
                    trainer = Trainer(**options)
        except (TypeError, ValueError, RuntimeError) as error:
            raise SlicewiseError(f"Bad trainer settings: {error}") from error
        return trainer

    def training(
        self,
        folder: Path | None,
        loggers: Sequence[Logger] = (),
        callbacks: Sequence[Callback] = (),
    ) -> Train:
        """A function that fits modules in turn, going on from whatever `folder` holds."""
        numbers = itertools.count(1)

        def train(model: Recipe, data: SliceDataModule) -> None:
            if folder is None:
                return self._fit(model, data, None, loggers, callbacks)
            number = next(numbers)
            done, latest = folder / f"step-{number}.ckpt", folder / f"step-{number}-latest.ckpt"
            if distributed.on_rank_zero(done.exists):
                model.load_state_dict(distributed.on_rank_zero(lambda: load_tensors(done)))
                return
            self._fit(model, data, latest, loggers, callbacks)
            distributed.on_rank_zero(lambda: save_tensors(done, model.state_dict()))
            distributed.on_rank_zero(lambda: latest.unlink(missing_ok=True))

        return train

    def _fit(
        self,
        model: Recipe,
        data: SliceDataModule,
        latest: Path | None,
        loggers: Sequence[Logger],
        callbacks: Sequence[Callback],
    ) -> None:
        options = self._options_for(model, data, loggers, callbacks)
        if latest:
            options.setdefault("default_root_dir", latest.parent.parent)
        trainer = self._trainer(options)
        if latest:
            trainer.callbacks.append(ResumePoint(latest))  # type: ignore[attr-defined]
        resuming = latest and distributed.on_rank_zero(
            lambda: latest.exists() and bool(load_tensors(latest))
        )
        with _quiet_lightning():
            trainer.fit(
                model.train(),
                datamodule=data,
                ckpt_path=latest if resuming else None,
                weights_only=True,
            )
        stage, _ = model.schedule[trainer.current_epoch - 1]
        if stage != model.schedule[-1][0]:
            raise SlicewiseError(
                f"Training was stopped in {stage}, before its last stage. Shorten the stages with "
                "--trainer.max_epochs, not with max_steps, max_time or early stopping."
            )

    def _options_for(
        self,
        model: Recipe,
        data: SliceDataModule,
        loggers: Sequence[Logger],
        callbacks: Sequence[Callback],
    ) -> dict[str, Any]:
        options = build(self.settings)
        options["callbacks"] = [*_as_list(options.get("callbacks")), *callbacks]
        has_bar = any(isinstance(each, ProgressBar) for each in options["callbacks"])
        if options.get("enable_progress_bar", True) and not has_bar:
            options["callbacks"].append(StageProgress())
        if loggers:
            given = [each for each in _as_list(options["logger"]) if isinstance(each, Logger)]
            options["logger"] = [*given, *loggers]
        plugins = options["plugins"] = _as_list(options.get("plugins"))
        if not any(isinstance(each, CheckpointIO) for each in plugins):
            plugins.append(AtomicCheckpointIO())
        if not len(data.split.val):
            options["limit_val_batches"] = 0
        if model.learns_from_pixels and has_bfloat16(self.device):
            options.setdefault("precision", "bf16-mixed")
        if self.device.type == "cuda":
            options.setdefault("deterministic", "warn")  # The same seed gives the same result.
        if distributed.world_size() == 1 < self.processes:
            index = self.device.index
            options |= {"devices": 1 if index is None else [index], "num_nodes": 1}
            options |= {
                "strategy": "auto",
                "plugins": [AtomicCheckpointIO(), LightningEnvironment()],
            }
        return options
