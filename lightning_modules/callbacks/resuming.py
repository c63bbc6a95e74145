"""A checkpoint to resume a killed run from."""

import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from slicewise_core import distributed


class ResumePoint(Checkpoint):
    """Keeps a checkpoint current.

    Args:
        path: Where it lies.
        seconds: It is written after each stage, and after an epoch once this time has passed.
    """

    best_model_path = ""

    def __init__(self, path: Path, seconds: float = 10) -> None:
        self.path, self.seconds, self.saved_at = path, seconds, time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, recipe: Any) -> None:
        overdue = distributed.on_rank_zero(lambda: time.monotonic() - self.saved_at > self.seconds)
        if not (overdue or recipe.progress.ended_at):
            return
        # Nobody predicts with this file, and calibrating a network takes a pass over the data.
        recipe.calibrates_checkpoints = False
        trainer.save_checkpoint(self.path, weights_only=False)
        recipe.calibrates_checkpoints, self.saved_at = True, time.monotonic()
