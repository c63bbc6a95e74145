"""A progress bar for each stage."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich import progress
from rich.console import Console

from lightning_modules.stages import FitStage


class StageProgress(ProgressBar):
    """One bar per stage, with its latest losses."""

    def __init__(self) -> None:
        super().__init__()
        self.bars = progress.Progress(
            progress.TextColumn("{task.description:<10}", markup=False),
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

    def on_train_epoch_start(self, trainer: Trainer, recipe: Any) -> None:
        stage, done = recipe.stage, trainer.current_epoch - recipe.progress.first_epoch
        if stage.title not in self.tasks and not isinstance(stage, FitStage):
            self.bars.start()
            task = self.bars.add_task(stage.title, total=stage.epochs, completed=done, scores="")
            self.tasks[stage.title] = task

    def on_train_epoch_end(self, trainer: Trainer, recipe: Any) -> None:
        if (task := self.tasks.get(recipe.stage.title)) is None:
            return
        names = {"train_loss": "train_loss", "val_loss": f"{recipe.stage.name}/val_loss"}
        metrics = trainer.callback_metrics
        scores = (
            f"{shown} {metrics[name]:.3f}" for shown, name in names.items() if name in metrics
        )
        self.bars.update(task, advance=1, scores="  ".join(scores))

    def on_train_end(self, *_: Any) -> None:
        self.bars.stop()

    def on_exception(self, *_: Any) -> None:
        self.bars.stop()
