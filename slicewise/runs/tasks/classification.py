"""Scoring and reporting a classifier."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from datamodules import SliceDataModule
from datamodules.slices import check_classes_are_known
from lightning_modules import FoldEnsemble, Recipe
from slicewise.runs.model import Model
from slicewise.runs.results import finish_run, validation_scores
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.scoring import Scored
from slicewise.runs.tasks.base import Histories, Task
from slicewise.runs.thresholds import (
    keep_aim,
    negative_class_of,
    set_operating_point,
    threshold_notes,
)
from slicewise.runs.tracking import Tracker
from slicewise_core.audit.audit import short_audit
from slicewise_core.data.slices import SliceSet
from slicewise_core.evaluation.metrics import OVERALL
from slicewise_core.splitting.splits import Split


class Classification(Task):
    """The task of every `Recipe`."""

    overall = OVERALL
    ranked_by = ("balanced_accuracy", "accuracy", "log_loss")
    scored = Scored

    def check(self) -> None:
        negative_class_of(self.job)

    def check_test(self, recipe: Recipe, rows: np.ndarray) -> None:
        keep_aim(self.job, recipe)
        check_classes_are_known(self.job.data.slices.table["label"].iloc[rows], recipe.classes)

    def after_fit(self, recipe: Recipe, data: SliceDataModule) -> None:
        set_operating_point(self.job, recipe, data.split.val)

    def prepare(self, recipe: Recipe, data: SliceDataModule, rows: np.ndarray) -> None:
        self._features = data.features(recipe.extractors, rows)

    def score(
        self,
        recipe: Recipe,
        data: SliceDataModule,
        rows: np.ndarray,
        blocks: np.ndarray,
        leak_free: np.ndarray | None,
    ) -> Scored:
        model = Model(recipe, self.job.device)
        return Scored.of(model, data, rows, self._features, blocks, leak_free)

    def predict(self, recipe: Recipe, slices: SliceSet) -> Any:
        return Model(recipe, self.job.device).predict_slices(slices)

    def validation(self, recipe: Recipe, data: SliceDataModule) -> dict[str, float]:
        return validation_scores(recipe)

    def in_words(self, metrics: Mapping[str, Any]) -> str:
        balanced = metrics["balanced_accuracy"]
        return f"accuracy is {metrics['accuracy']:.1%} ({balanced:.1%} balanced)"

    def audit(self) -> dict[str, Any]:
        return {"audit": short_audit(self.job.data.slices, self.job.data.grouping)}

    def fit_notes(self, data: SliceDataModule) -> list[str]:
        if len(data.split.val):
            return []
        return ["With no validation part, the probabilities are not calibrated."]

    def method(self, points: list[dict | None]) -> list[str]:
        return threshold_notes(self.job, points)

    def ensemble(self, members: Sequence[Recipe], splits: Sequence[Split]) -> Recipe:
        data, models = self.job.data.with_split(splits[0]), [m.to(self.job.device) for m in members]
        tested = [data.part(split.test) for split in splits]
        whole = FoldEnsemble.of(models, tested, data.training_data())
        set_operating_point(self.job, whole, np.concatenate([split.test for split in splits]))
        return whole.cpu()

    def log(self, tracker: Tracker, metrics: dict[str, Any], scored: Scored | None) -> None:
        tracker.log_results(metrics, scored and scored.headline, self.job.data.slices)

    def finish(
        self,
        folder: RunFolder,
        tracker: Tracker,
        metrics: dict[str, Any],
        scored: Scored | None,
        histories: Histories,
    ) -> dict[str, Any]:
        return finish_run(folder, tracker, metrics, scored, self.job.data.slices, histories)
