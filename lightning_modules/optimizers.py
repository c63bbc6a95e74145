"""The optimiser and the learning-rate schedule of a stage."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, OneCycleLR, ReduceLROnPlateau

from lightning_modules.stages import FitStage, Stage


def stage_optimizers(stage: Stage, trainer: Trainer, first_step: int) -> Any:
    """Return what `configure_optimizers` returns for one stage.

    Args:
        stage: The stage.
        trainer: Its limits decide how many steps the schedule spans.
        first_step: The Trainer's step when the stage began.
    """
    # Lightning cannot clip the gradients of a fused optimiser under mixed precision.
    optimizer = stage.optimizer(fused=not trainer.gradient_clip_val)
    if isinstance(stage, FitStage):
        return optimizer
    if stage.make_optimizer:
        optimizer = stage.make_optimizer(stage.parameters())
    if not stage.make_scheduler:
        cosine = LambdaLR(optimizer, _rate_factors(stage, trainer, first_step))
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]
    scheduler = stage.make_scheduler(optimizer)
    # These two count batches, where torch's other schedulers count epochs.
    settings = {"interval": "step" if isinstance(scheduler, OneCycleLR | CyclicLR) else "epoch"}
    if isinstance(scheduler, ReduceLROnPlateau):
        settings["monitor"] = getattr(scheduler, "monitor", "val_loss")
    return [optimizer], [{"scheduler": scheduler, **settings}]


def _rate_factors(stage: Stage, trainer: Trainer, first_step: int) -> Callable[[int], float]:
    trainer.fit_loop.setup_data()
    steps = stage.epochs * -(-trainer.num_training_batches // trainer.accumulate_grad_batches)
    if trainer.max_steps > first_step:
        steps = min(steps, trainer.max_steps - first_step)

    # By the Trainer's count, which a checkpoint restores even without the scheduler's state.
    def factor(_: int) -> float:
        step = max(trainer.global_step - first_step, 0)
        return stage.rate_factor(min((step + 0.5) / max(steps, 1), 1))

    return factor
