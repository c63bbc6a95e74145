"""Lightning Trainers from a config's `trainer` section."""

import logging
import os
import signal
import sys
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
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy

from datamodules import SliceDataModule
from lightning_modules.callbacks.progress import StageProgress
from lightning_modules.callbacks.resuming import ResumePoint
from lightning_modules.staged import Staged
from slicewise.runs import signals
from slicewise_core import distributed
from slicewise_core.devices import cuda_problem
from slicewise_core.errors import SlicewiseError
from slicewise_core.specs import build, construct

DEFAULTS = {
    "devices": 1,
    "logger": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
# These do not change what a run learns, and so may differ when it resumes.
INCIDENTAL = (
    *("accelerator", "devices", "num_nodes", "strategy", "plugins", "default_root_dir"),
    *("logger", "log_every_n_steps", "enable_progress_bar", "enable_model_summary", "profiler"),
)
# Advice that does not fit batches which are ready in memory, or that `describe_device` gives.
_NOISE = (
    ".*does not have many workers",
    ".*GPU available but not used",
    ".*LeafSpec",
    "Total length of `list` across ranks is zero",  # There is no validation part.
    "Training stopped in ",  # `Trainers.fit` makes an error of it.
    ".*smaller than the logging interval",
    ".*The `srun` command is available",
)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Drop Lightning's banners, and turn its complaints about settings into ours."""
    names = ("pytorch.utilities.rank_zero", "pytorch.accelerators", "pytorch.trainer", "fabric")
    loggers = [logging.getLogger(f"lightning.{name}") for name in names]
    levels = [each.level for each in loggers]
    with warnings.catch_warnings():
        for message in _NOISE:
            warnings.filterwarnings("ignore", message)
        for each in loggers:
            each.setLevel(logging.WARNING)
        try:
            yield
        except MisconfigurationException as error:
            raise SlicewiseError(f"Bad trainer settings: {error} {cuda_problem()}") from error
        except torch.OutOfMemoryError as error:
            raise SlicewiseError(
                "The device ran out of memory. Lower the batch_size or the extractor's size."
            ) from error
        finally:
            for each, level in zip(loggers, levels, strict=True):
                each.setLevel(level)


class _Guard(Callback):
    """Keeps Lightning from answering SIGTERM with status 0, or a bad monitor with a traceback."""

    def setup(self, *_: Any, **__: Any) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, *_: Any) -> None:
        if self.handler is signals.stop and signal.getsignal(signal.SIGTERM) is not self.handler:
            signal.signal(signal.SIGTERM, signals.stop)

    def on_train_epoch_end(self, trainer: Trainer, recipe: Any) -> None:
        known = {*trainer.callback_metrics, f"{recipe.stage.name}/train_loss"}
        for each in trainer.early_stopping_callbacks:
            if each.strict and each.monitor not in known and trainer.check_val_every_n_epoch == 1:
                raise SlicewiseError(
                    f"EarlyStopping monitors {each.monitor}, but {recipe.stage.title} logs only "
                    f"{', '.join(sorted(known))}. Monitor val_loss, or give strict: false."
                )


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


class Trainers:
    """Checks a config's `trainer` section, and makes a Trainer of it for each fit.

    Args:
        settings: The section.

    Attributes:
        first: A Trainer that trains nothing, but knows the devices and how to start processes.
        device: This process's device.
        processes: How many processes the run has.
        leads: Whether this is the first of them.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = DEFAULTS | {key: item for key, item in settings.items() if item is not None}
        self.precision = str(self.settings.get("precision", ""))
        if self.precision not in ("", "32", "32-true", "16", "16-mixed", "bf16", "bf16-mixed"):
            raise SlicewiseError(f"Use precision 32, 16-mixed or bf16-mixed, not {self.precision}.")
        if self.settings.get("max_epochs") == 0:
            raise SlicewiseError("max_epochs must be at least 1.")
        self.first = _trainer(build(self.settings) | {"logger": False, "fast_dev_run": False})
        self.device = self.first.strategy.root_device
        self.processes, self.leads = self.first.world_size, self.first.is_global_zero
        if self.processes != (asked := self.first.num_devices * self.first.num_nodes):
            raise SlicewiseError(
                f"The job has {self.processes} tasks, but devices × num_nodes is {asked}. Set "
                "--trainer.devices to the tasks per node, and --trainer.num_nodes to the nodes."
            )

    @property
    def requeue_signal(self) -> int | None:
        """The signal on which SLURM should requeue the run, if any."""
        plugins = _as_list(build(self.settings.get("plugins")))
        for each in plugins:
            if isinstance(each, SLURMEnvironment):
                return each.requeue_signal if each.auto_requeue else None
        return signal.SIGUSR1 if signals.slurm_job() else None

    def fit(
        self,
        recipe: Staged,
        data: SliceDataModule,
        root: Path,
        latest: Path | None = None,
        ckpt_path: Path | None = None,
        loggers: Sequence[Logger] = (),
        callbacks: Sequence[Callback] = (),
    ) -> Trainer:
        """Call `Trainer.fit`, and return the Trainer.

        Args:
            recipe: The model.
            data: The data.
            root: Where the user's loggers and checkpoints go, unless the settings name a place.
            latest: A checkpoint to keep current, and to resume from if it is there.
            ckpt_path: Failing that, a checkpoint to go on from.
            loggers: Loggers beside the user's.
            callbacks: Callbacks beside the user's.
        """
        trainer = _trainer(self._options(root, loggers, callbacks), idles=not recipe.learns_masks)
        if latest:
            # Added afterwards, or Lightning would want `enable_checkpointing` for it.
            trainer.callbacks.append(ResumePoint(latest))  # type: ignore[attr-defined]
            ckpt_path = latest if distributed.on_rank_zero(latest.exists) else ckpt_path
        for each in recipe.recipes():
            each.allows_bfloat16 = not self.precision
        try:
            with quiet_lightning():
                trainer.fit(recipe, datamodule=data, ckpt_path=ckpt_path)
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning turns it into an exit.
                raise KeyboardInterrupt from None
            raise
        if not recipe.fitted:
            raise SlicewiseError(
                f"Training was stopped in {recipe.stage.title}, before its last stage. Shorten the "
                "stages with --trainer.max_epochs, not with max_steps or max_time."
            )
        return trainer

    def _options(
        self, root: Path, loggers: Sequence[Logger], callbacks: Sequence[Callback]
    ) -> dict[str, Any]:
        options = build(self.settings)
        given = options["callbacks"] = [*_as_list(options.get("callbacks")), *callbacks, _Guard()]
        has_bar = any(isinstance(each, ProgressBar) for each in given)
        if options.get("enable_progress_bar", True) and not has_bar:
            given.append(StageProgress())
        if loggers:
            own = [each for each in _as_list(options["logger"]) if isinstance(each, Logger)]
            options["logger"] = [*own, *loggers]
        root = Path(options.get("default_root_dir", root))
        while any(root.glob("*hpc_ckpt_*")):  # Under SLURM, Lightning would load such a file.
            root /= "new"
        options["default_root_dir"] = root
        if self.device.type == "cuda":
            options.setdefault("deterministic", "warn")  # The same seed gives the same result.
        if distributed.world_size() == 1 < self.processes:  # A fold of this process's own.
            devices = 1 if self.device.index is None else [self.device.index]
            options |= {"devices": devices, "num_nodes": 1, "strategy": "auto"}
            options["plugins"] = [LightningEnvironment()]
        return options


def _trainer(options: dict[str, Any], idles: bool = True) -> Trainer:
    saves = any(isinstance(each, Checkpoint) for each in _as_list(options.get("callbacks")))
    options = {"max_epochs": -1, "enable_checkpointing": saves} | options
    plugins = _as_list(options.get("plugins"))
    if _is_one_slurm_task() and not any(isinstance(each, ClusterEnvironment) for each in plugins):
        # Left to SLURM, Lightning would use one device, however many were asked for.
        options["plugins"] = [*plugins, LightningEnvironment()]
    try:
        with quiet_lightning():
            trainer = construct(Trainer, options)
            if trainer.world_size > 1 and options.get("strategy", "auto") in ("auto", "ddp"):
                trainer = construct(Trainer, options | {"strategy": _ddp(idles)})
    except RuntimeError as error:
        raise SlicewiseError(f"Bad trainer settings: {error}") from error
    return trainer


def _is_one_slurm_task() -> bool:
    return os.environ.get("SLURM_NTASKS") == "1" and not TorchElasticEnvironment.detect()


def _ddp(idles: bool) -> DDPStrategy:
    return DDPStrategy(
        find_unused_parameters=idles,  # A stage leaves the others' parameters idle.
        timeout=timedelta(days=1),  # The others wait while the first process fits an estimator.
        process_group_backend="gloo" if sys.platform == "win32" else None,  # Windows has no NCCL.
    )
