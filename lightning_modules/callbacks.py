"""Callbacks that every fit has: progress by stage, and a checkpoint to resume from."""

import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins import TorchCheckpointIO
from rich import progress
from rich.console import Console

from slicewise_core import distributed
from slicewise_core.checkpoints import save_tensors


class StageProgress(ProgressBar):
    """One bar per stage, with its latest losses."""

    def __init__(self) -> None:
        super().__init__()
        self.bars = progress.Progress(
            progress.TextColumn("{task.description:<10}"),
            progress.BarColumn(20),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[scores]}"),
            console=Console(stderr=True),
        )
        self.tasks: dict[str, progress.TaskID] = {}

    def disable(self) -> None:
        self.bars.disable = True

    def enable(self) -> None:
        self.bars.disable = False

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        stage, epoch = pl_module.schedule[trainer.current_epoch]
        if stage not in self.tasks:
            self.bars.start()
            total = pl_module.plan[stage]
            self.tasks[stage] = self.bars.add_task(stage, total=total, completed=epoch, scores="")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        prefix = f"{pl_module.stage}/"
        scores = "  ".join(
            f"{name.removeprefix(prefix)} {value:.3f}"
            for name, value in sorted(trainer.callback_metrics.items())
            if name.startswith(prefix) and name.endswith("loss")
        )
        self.bars.update(self.tasks[pl_module.stage], advance=1, scores=scores)

    def on_train_end(self, *_: Any) -> None:
        self.bars.stop()

    def on_exception(self, *_: Any) -> None:
        self.bars.stop()


class ResumePoint(Checkpoint):
    """Keeps `path` current: after each stage, and after an epoch when `seconds` have passed."""

    def __init__(self, path: Path, seconds: float = 10) -> None:
        self.path, self.seconds, self.saved_at = path, seconds, time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        stage, epoch = pl_module.schedule[trainer.current_epoch]
        if trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs:
            return  # The finished module is saved next.
        overdue = distributed.on_rank_zero(lambda: time.monotonic() - self.saved_at > self.seconds)
        if overdue or epoch + 1 == pl_module.plan[stage]:
            trainer.save_checkpoint(self.path, weights_only=False)
            self.saved_at = time.monotonic()


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer moves files across file systems, which a kill can cut short."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        save_tensors(Path(path), checkpoint)
