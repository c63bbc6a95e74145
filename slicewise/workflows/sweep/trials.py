"""One trial of a sweep: train on the training part, and score on the validation part."""

import copy
import gc
import itertools
import math
import time
from dataclasses import replace
from typing import Any

import numpy as np
import optuna
import torch
from lightning.pytorch import Callback, Trainer

from datamodules import SliceDataModule
from lightning_modules import Recipe
from lightning_modules.recipe import Train
from slicewise.runs.config import Config, to_yaml
from slicewise.runs.job import Job
from slicewise.runs.tracking import Tracker
from slicewise.workflows.fit import validation_scores
from slicewise.workflows.sweep.study import Search
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.extraction import identity
from slicewise_core.specs import construct, describe
from slicewise_core.splitting.splits import Split

_CHECKS = 10
_SECONDS_BETWEEN_COLLECTIONS = 10
# Where the slices of one file or subject lie in several parts, the later part gets them all.
_PARTS = ("train", "val", "dropped", "test")


class Pruning(Callback):
    """Asks Optuna whether to go on, at each tenth of the recipe's last stage.

    Tenths compare where epochs would not, since trials differ in their number of epochs.
    """

    def __init__(self, trial: optuna.Trial, recipe: Recipe, metric: str) -> None:
        self.trial, self.recipe, self.reported = trial, recipe, 0
        self.monitor = "val_loss" if metric == "log_loss" else "val_accuracy"

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        stage, epoch = pl_module.schedule[trainer.current_epoch]
        value = trainer.callback_metrics.get(f"{stage}/{self.monitor}")
        if pl_module is not self.recipe or stage != pl_module.schedule[-1][0] or value is None:
            return
        step = _CHECKS * (epoch + 1) // pl_module.plan[stage]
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
        self._networks: dict[int, tuple[str, dict[str, Any]]] = {}
        self._collected_at = time.monotonic()

    def job_for(self, settings: dict[str, Any]) -> Job:
        config = self.plan.config_with(settings)
        config["trainer"] |= self.placement
        if config["data"] == self.plan.config["data"]:
            return Job(config, self.data.with_split(self.data.split))
        if not self._reread or self._reread[0] != config["data"]:
            data = construct(SliceDataModule, config["data"])
            data.split = _carry_split(self.data, data)
            self._reread = config["data"], data
        return Job(config, self._reread[1])

    def evaluate(self, trial: optuna.Trial, settings: dict[str, Any]) -> dict[str, float]:
        self._free_memory()
        job = self.job_for(settings)
        job.trainers.settings["enable_progress_bar"] = False
        recipe = job.new_model()
        pruning = Pruning(trial, recipe, self.plan.metric)
        config, name = job.record(recipe) | {"parameters": settings}, f"trial-{trial.number}"
        group = job.tracking.group or self.search.study_name
        with Tracker(job.tracking, config, self.search.folder.path, "trial", group, name) as run:
            train = job.trainers.training(None, run.loggers, [pruning])
            try:
                recipe.learn(job.data, self._thrifty(train, recipe, config))
            except optuna.TrialPruned:
                run.log({"pruned": True})
            else:
                scores = validation_scores(recipe, job.data)
                if not all(map(math.isfinite, scores.values())):
                    raise SlicewiseError("Its validation scores are not finite.")
                run.log_results({"validation": scores}, None, job.data.slices)
                return scores
        raise optuna.TrialPruned

    def _free_memory(self) -> None:
        """A Trainer and its module form a cycle. Collecting it can cost more than a short trial."""
        if time.monotonic() - self._collected_at > _SECONDS_BETWEEN_COLLECTIONS:
            gc.collect()
            torch.cuda.empty_cache()
            self._collected_at = time.monotonic()

    def _thrifty(self, train: Train, recipe: Recipe, config: Config) -> Train:
        """Leave out refits, and reuse a trained extractor while only the head's settings change."""
        surroundings = [config[section] for section in ("seed_everything", "data", "trainer")]
        numbers = itertools.count()

        def train_if_needed(module: Recipe, data: SliceDataModule) -> None:
            if not len(data.split.val):
                return
            if module is recipe or not module.learns_from_pixels:
                return train(module, data)
            weights = [identity(each, data.device) for each in module.extractors]
            number, key = next(numbers), to_yaml([surroundings, describe(module), weights])
            if number in self._networks and self._networks[number][0] == key:
                module.load_state_dict(self._networks[number][1])
            else:
                train(module, data)
                self._networks[number] = key, copy.deepcopy(module.cpu().state_dict())

        return train_if_needed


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
    return replace(base.split, **rows)
