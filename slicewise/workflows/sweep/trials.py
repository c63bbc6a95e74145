"""One trial of a sweep: train on the training part, and score on the validation part."""

import gc
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import optuna
import torch
from lightning.pytorch import Callback, Trainer

from datamodules import SliceDataModule
from lightning_modules.network import NetworkStage
from lightning_modules.staged import Staged
from slicewise.runs.config import SECTIONS, Config, to_yaml
from slicewise.runs.job import Job
from slicewise.runs.tasks import task_of
from slicewise.runs.tracking import Tracker
from slicewise.workflows.sweep.study import Search
from slicewise_core.errors import SlicewiseError
from slicewise_core.specs import construct, describe
from slicewise_core.splitting.splits import Split

_CHECKS = 10
# What each epoch logs of a metric, by the last word of its name.
_MONITORS = {"loss": "val_loss", "accuracy": "val_accuracy", "dice": "val_dice"}
_SECONDS_BETWEEN_COLLECTIONS = 10
# Where the slices of one file or subject lie in several parts, the later part gets them all.
_PARTS = ("train", "val", "dropped", "test")


class Pruning(Callback):
    """Asks Optuna whether to go on, at each tenth of the recipe's last stage.

    Tenths compare where epochs would not, since trials differ in their number of epochs.
    """

    def __init__(self, trial: optuna.Trial, metric: str) -> None:
        self.trial, self.reported = trial, 0
        self.monitor = _MONITORS[metric.rpartition("_")[2]]

    def on_train_epoch_end(self, trainer: Trainer, recipe: Any) -> None:
        stage, value = recipe.stage, trainer.callback_metrics.get(self.monitor)
        if stage is not [*recipe.plan.values()][-1] or value is None:
            return
        step = _CHECKS * (trainer.current_epoch - recipe.progress.first_epoch + 1) // stage.epochs
        if self.reported < step < _CHECKS and value.isfinite():
            self.reported = step
            self.trial.report(float(value), step)
            if self.trial.should_prune():
                raise optuna.TrialPruned


class Trials:
    """Runs trials on one device, all on the split of `data`."""

    def __init__(self, search: Search, data: SliceDataModule, placement: Config) -> None:
        self.search, self.plan, self.data, self.placement = search, search.plan, data, placement
        self._reread: tuple[Config, SliceDataModule] | None = None
        self._networks: dict[str, tuple[str, Any]] = {}
        self._collected_at = time.monotonic()

    def job_for(self, settings: dict[str, Any]) -> Job:
        config = self.plan.config_with(settings)
        config["trainer"] |= self.placement
        if config["data"] == self.plan.config["data"]:
            return Job(config, self.data.with_split(self.data.split))
        if not self._reread or self._reread[0] != config["data"]:
            data = construct(SliceDataModule, config["data"])
            if self.data.masks_only:
                data.serve_masks()
            data.split = _carry_split(self.data, data)
            self._reread = config["data"], data
        return Job(config, self._reread[1])

    def evaluate(self, trial: optuna.Trial, settings: dict[str, Any]) -> dict[str, float]:
        self._free_memory()
        job = self.job_for(settings)
        job.trainers.settings["enable_progress_bar"] = False
        recipe = job.new_model()
        config, name = job.record(recipe) | {"parameters": settings}, f"trial-{trial.number}"
        group, folder = job.tracking.group or self.search.study_name, self.search.folder.path
        with Tracker(job.tracking, config, folder, "trial", group, name) as run:
            pruning = Pruning(trial, self.plan.metric)
            try:
                with self._saving_work(recipe, config):
                    job.trainers.fit(
                        recipe, job.data, folder / name, loggers=run.loggers, callbacks=[pruning]
                    )
            except optuna.TrialPruned:
                run.log({"pruned": True})
            else:
                scores = task_of(job, recipe).validation(recipe, job.data)
                if self.plan.metric not in scores:
                    raise SlicewiseError(f"The validation part gives no {self.plan.metric}.")
                if not all(map(math.isfinite, scores.values())):
                    raise SlicewiseError("Its validation scores are not finite.")
                run.log_scores({"validation": scores}, (), is_tested=False)
                return scores
        raise optuna.TrialPruned

    def _free_memory(self) -> None:
        """A Trainer and its module form a cycle. Collecting it can cost more than a short trial."""
        if time.monotonic() - self._collected_at > _SECONDS_BETWEEN_COLLECTIONS:
            gc.collect()
            torch.cuda.empty_cache()
            self._collected_at = time.monotonic()

    @contextmanager
    def _saving_work(self, recipe: Staged, config: Config) -> Iterator[None]:
        """Leave out refits, and reuse a trained network while only other settings change."""
        for each in recipe.recipes():
            each.refit = False
        shared = [config.get(section) for section in SECTIONS if section not in ("model", "wandb")]
        networks = {}
        for stage in recipe.make_plan()[:-1]:
            if isinstance(stage, NetworkStage):
                key = to_yaml([shared, describe(stage.network), describe(stage.recipe.tuning)])
                networks[stage.title] = key, stage
                earlier_key, weights = self._networks.get(stage.title, (None, None))
                if earlier_key == key:
                    recipe.reused[stage.title] = weights
        try:
            yield
        finally:  # A head that fails has still paid for its network.
            trained = {title: each for title, each in networks.items() if _has_ended(recipe, title)}
            self._networks |= {
                title: (key, stage.snapshot()) for title, (key, stage) in trained.items()
            }


def _has_ended(recipe: Staged, title: str) -> bool:
    titles = list(recipe.plan)
    return bool(recipe.progress and title in titles[: titles.index(recipe.progress.stage)])


def _carry_split(base: SliceDataModule, other: SliceDataModule) -> Split:
    """The split of `base`, for the same scans read another way.

    A slice goes where its file went or, since a series may now give other files, its subject.
    """
    old, new = base.slices.table, other.slices.table
    places = base.parts().map(_PARTS.index)
    by_file = new["file"].map(places.groupby(old["file"]).max())
    by_subject = new["subject"].map(places.groupby(old["subject"]).max().drop("", errors="ignore"))
    carried = by_file.fillna(by_subject).fillna(_PARTS.index("dropped"))
    rows: Any = {name: np.flatnonzero(carried == place) for place, name in enumerate(_PARTS)}
    if not len(rows["val"]) or set(new["label"].iloc[rows["train"]]) != set(other.class_names):
        raise SlicewiseError("Read this way, the scans leave too little to train and validate on.")
    units = other.grouping.blocks if other.grouped else np.arange(len(new))
    return replace(base.split, **rows, units=units, leak_free=rows["test"])
