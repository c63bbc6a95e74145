"""Weights & Biases. Scans, their names and checkpoints are uploaded only on request."""

import logging
import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from lightning.pytorch.loggers import Logger, WandbLogger

from slicewise.workflows.config import Config
from slicewise.workflows.results import Scored
from slicewise_core import team
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.metrics import OVERALL

logger = logging.getLogger(__name__)

_PRIVATE_KEYS = ("source", "subject_pattern", "weights", "default_root_dir", "save_dir", "dirpath")
_MISTAKES_UPLOADED = 24
# Left on, these would send the command line, console output and git remote, which name files.
_DISCREET: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_save_requirements": False,
}


@dataclass(frozen=True)
class Tracking:
    """Logging to Weights & Biases.

    Attributes:
        enabled: Log at all. `--config wandb` sets it.
        project: The W&B project.
        entity: The W&B user or team.
        group: The W&B group; folds and trials get one of their own by default.
        upload_names: Also upload the predictions table, with file names and subject IDs.
        upload_scans: Also upload pictures of the worst mistakes.
        upload_checkpoint: Also upload model.ckpt, which holds thumbnails of the training slices.
    """

    enabled: bool = False
    project: str = "slicewise"
    entity: str | None = None
    group: str | None = None
    upload_names: bool = False
    upload_scans: bool = False
    upload_checkpoint: bool = False


class Tracker:
    """One W&B run, as a context. When tracking is off, or not on the first process, it is idle."""

    def __init__(
        self,
        options: Tracking,
        config: Config,
        folder: Path,
        job_type: str,
        group: str | None = None,
        name: str | None = None,
    ) -> None:
        self.options, self.config, self.folder = options, config, folder
        self.job_type, self.name = job_type, name
        self.group = group or options.group
        if options.enabled and not self.group and job_type in ("crossval", "compare", "sweep"):
            self.group = team.share(lambda: f"{job_type}-{uuid.uuid4().hex[:8]}")
        self.run: Any = None
        self.loggers: list[Logger] = []

    def child(self, name: str, config: Config) -> "Tracker":
        """A fold's or a trial's run, in this run's group."""
        return Tracker(self.options, config, self.folder, name.partition("-")[0], self.group, name)

    def __enter__(self) -> Self:
        if self.options.enabled and team.rank() == 0:
            self._start()
        return self

    def _start(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        settings = dict(_DISCREET)
        if self.name:  # The ID that `wandb agent` hands out is the parent's.
            settings |= {"run_id": uuid.uuid4().hex[:12], "sweep_id": "", "silent": True}
        try:
            online = wandb.setup().settings.mode in ("online", "run", "shared")
            if online and not wandb.login(prompt=False, verify=False):
                settings["mode"] = "offline"
                if not self.name:
                    logger.warning(
                        "Not logged in to W&B, so logging offline. To upload later: wandb login, "
                        "then wandb sync %s",
                        self.folder / "wandb" / "offline-run-*",
                    )
            self.folder.mkdir(parents=True, exist_ok=True)
            self.run = wandb.init(
                project=self.options.project,
                entity=self.options.entity,
                group=self.group,
                job_type=self.job_type,
                name=self.name,
                dir=self.folder,
                config=self.config if self.options.upload_names else _without_names(self.config),
                reinit="create_new",
                settings=wandb.Settings(**settings),
            )
        except wandb.Error as error:
            raise SlicewiseError(f"W&B did not start: {error}") from error
        self.loggers = [WandbLogger(experiment=self.run, save_dir=self.folder)]

    def __exit__(self, error_type: Any, *_: Any) -> None:
        if self.run:
            self.run.finish(exit_code=int(error_type is not None))

    def log(self, values: dict[str, Any]) -> None:
        if self.run:
            self.run.log(values)

    def log_table(self, name: str, table: pd.DataFrame) -> None:
        if self.run:
            import wandb

            self.run.log({name: wandb.Table(dataframe=table)})

    def log_results(self, metrics: dict[str, Any], scored: Scored | None, slices: SliceSet) -> None:
        if not self.run:
            return
        import wandb

        self.log({f"validation/{key}": item for key, item in metrics.get("validation", {}).items()})
        if scored is None:
            return
        self.log({f"test/{name}": metrics[name] for name in OVERALL})
        classes, table = metrics["classes"], scored.predictions
        truth = pd.Index(classes).get_indexer(table["label"])
        probabilities = table[[f"p_{name}" for name in classes]].to_numpy()
        guess = probabilities.argmax(axis=1)
        charts = {"confusion": wandb.plot.confusion_matrix(None, truth, guess, classes)}
        if len(present := np.unique(truth)) > 1:
            # W&B's curves take one column for each class that occurs.
            ranked = np.searchsorted(present, truth), probabilities[:, present]
            names = [classes[number] for number in present]
            charts["roc"] = wandb.plot.roc_curve(*ranked, names)
            charts["pr"] = wandb.plot.pr_curve(*ranked, names)
        self.log(charts)
        if self.options.upload_names:
            self.log_table("predictions", table)
        wrong = np.flatnonzero(guess != truth)
        if self.options.upload_scans and len(wrong):
            worst = table.iloc[wrong[np.argsort(-probabilities[wrong].max(1))][:_MISTAKES_UPLOADED]]
            captions = worst["label"] + " taken for " + worst["prediction"]
            pictures = zip(slices.pixels(worst.index)[:, 0], captions, strict=True)
            self.log({"mistakes": [wandb.Image(pixels, caption=text) for pixels, text in pictures]})

    def log_checkpoint(self, path: Path) -> None:
        if self.run and self.options.upload_checkpoint:
            self.run.log_artifact(str(path), name=f"model-{self.run.id}", type="model")


def _without_names(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: _without_names(item) for key, item in value.items() if key not in _PRIVATE_KEYS
        }
    return [_without_names(item) for item in value] if isinstance(value, list) else value
