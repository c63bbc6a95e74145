"""Training through `torch.compile`."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from lightning_modules.stages import FitStage


class CompileLoss(Callback):
    """Compiles each stage's loss, whose many small kernels a GPU otherwise waits for.

    `torch.compile(recipe)` would trace the stages' bookkeeping too, and compile it for each anew.

    Args:
        backend: That of `torch.compile`. Inductor also replays CUDA graphs on a GPU.
    """

    def __init__(self, backend: str = "inductor") -> None:
        self.backend = backend

    def on_train_epoch_start(self, trainer: Trainer, recipe: Any) -> None:
        stage = recipe.stage
        if stage.compiled_loss or isinstance(stage, FitStage):
            return
        torch.compiler.reset()  # Stages share code, and torch compiles only so many versions of it.
        mode = "reduce-overhead" if self.backend == "inductor" else None
        stage.compiled_loss = torch.compile(
            stage.loss, backend=self.backend, mode=mode, dynamic=False
        )
