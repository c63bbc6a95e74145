"""Having Lightning's `EarlyStopping` and `ModelCheckpoint` judge one stage at a time."""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from lightning_modules.stages import Stage


def _monitors(trainer: Trainer) -> list[ModelCheckpoint | EarlyStopping]:
    savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
    return [each for each in savers if each.monitor] + [*trainer.early_stopping_callbacks]


def _follows(monitor: str | None, stage: Stage) -> bool:
    """Whether a metric tells how this stage is doing."""
    named, slash, _ = str(monitor).partition("/")
    return named == stage.name if slash else stage.learns_labels


def validation_score(trainer: Trainer, stage: Stage) -> float | None:
    """Return the score that the best epoch is chosen by, signed so that lower is better.

    It is the validation metric that the user's callbacks monitor, or else `val_loss`.
    """
    metrics = trainer.callback_metrics
    for each in _monitors(trainer):
        name = str(each.monitor)
        if "val" in name and name in metrics and _follows(name, stage):
            return float(metrics[name]) * (-1 if each.mode == "max" else 1)
    return float(metrics["val_loss"]) if "val_loss" in metrics else None


def reset_monitors(trainer: Trainer, stage: Stage, is_new: bool) -> None:
    """Make the callbacks forget scores that say nothing about this stage.

    Args:
        trainer: It has the callbacks.
        stage: The stage whose next epoch is about to start.
        is_new: Whether that is its first epoch.
    """
    for each in _monitors(trainer):
        worst = torch.tensor(-torch.inf if each.mode == "max" else torch.inf)
        if isinstance(each, EarlyStopping):
            if is_new or not _follows(each.monitor, stage):
                each.best_score, each.wait_count = worst, 0
        elif is_new and each.best_k_models:
            # Its files stay until this stage's displace them.
            each.best_k_models = dict.fromkeys(each.best_k_models, worst)
            each.kth_value = each.best_model_score = worst


def take_early_stop(trainer: Trainer) -> bool:
    """Tell whether `EarlyStopping` has fired, and keep that from ending the whole fit."""
    running = EarlyStoppingReason.NOT_STOPPED
    fired = any(each.stopping_reason != running for each in trainer.early_stopping_callbacks)
    if fired:
        trainer.should_stop = False
    return fired


def rearm_early_stopping(trainer: Trainer) -> None:
    """Let `EarlyStopping` fire anew."""
    for each in trainer.early_stopping_callbacks:
        each.stopping_reason = EarlyStoppingReason.NOT_STOPPED
