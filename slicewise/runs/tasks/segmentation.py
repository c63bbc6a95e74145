"""Scoring and reporting a model that outlines lesions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from datamodules import SliceDataModule
from lightning_modules import UNet
from slicewise.runs.config import to_yaml
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.scoring import Scored, split_blocks
from slicewise.runs.tasks.base import Histories, Task
from slicewise.runs.tracking import Tracker
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.operating_point import Aim
from slicewise_core.evaluation.overlap import OVERALL, pool, score_outlines
from slicewise_core.files import write_csv, write_json, write_text
from slicewise_core.report.outlines import write_outline_report
from slicewise_core.report.plots import training_plots
from slicewise_core.segmentation.outlines import measure, outline_stacks, with_names
from slicewise_core.splitting.splits import Split

# The columns of predictions.csv and of subjects.csv, with those of each label and any fold.
_BY_SLICE = r"^(path|slice|subject|group|block|leak_free|fold|(area|true_area|overlap)(_\d+)?)$"
_BY_PATIENT = (
    r"^(subject|group|leak_free|fold|slices|lesion_free|marked|hd95|(dice|\w*millilitres)(_\d+)?)$"
)


class ScoredOutlines(Scored):
    """The measurements of outlines, a row per slice."""

    def metrics(self, classes: Sequence[str], seed: int) -> dict[str, Any]:
        headline = self.headline
        metrics = score_outlines(headline) if len(headline) else dict.fromkeys(OVERALL)
        if len(headline) < len(self.predictions):
            metrics["as_given"] = score_outlines(self.predictions)
        return metrics

    def patients(self) -> pd.DataFrame:
        """Return a row per patient, as subjects.csv has it."""
        table = pool(self.predictions, "group").reset_index().filter(regex=_BY_PATIENT)
        return table[["subject", *table.columns.drop("subject")]].round(4)


class Segmentation(Task):
    """The task of a `UNet`."""

    overall = OVERALL
    ranked_by = ("dice", "median_dice", "slice_dice")
    scored = ScoredOutlines

    def check(self) -> None:
        data = self.job.data
        if self.job.aim != Aim() or data.negative_class is not None or data.covariates:
            raise SlicewiseError(
                "This recipe outlines lesions, so it takes no operating point, negative class or "
                "covariates."
            )

    def check_test(self, recipe: UNet, rows: np.ndarray) -> None:
        self.check()

    def predict(self, recipe: UNet, slices: SliceSet) -> pd.DataFrame:
        segmenter = recipe.segmenter.to(self.job.device)
        stacks = outline_stacks(segmenter, slices, self.job.device)
        return with_names(slices, [measure(slices, *each, segmenter.labels) for each in stacks])

    def score(
        self,
        recipe: UNet,
        data: SliceDataModule,
        rows: np.ndarray,
        blocks: np.ndarray,
        leak_free: np.ndarray | None,
    ) -> ScoredOutlines:
        table = self.predict(recipe, data.slices.subset(rows)).set_axis(rows)
        table = table.assign(label="", group=data.grouping.groups[rows], block=blocks[rows])
        return ScoredOutlines(table if leak_free is None else table.assign(leak_free=leak_free))

    def validation(self, recipe: UNet, data: SliceDataModule) -> dict[str, float]:
        if not len(data.split.val):
            return {}
        if recipe.refitted:
            dice = recipe.last_validation().get("val_dice")
            return {} if dice is None else {"dice": dice}
        metrics = self.score(recipe, data, data.split.val, split_blocks(data), None).metrics((), 0)
        return {name: metrics[name] for name in OVERALL if metrics[name] is not None}

    def in_words(self, metrics: Mapping[str, Any]) -> str:
        return f"the mean Dice is {metrics['dice']:.3f}"

    def ensemble(self, members: Sequence[UNet], splits: Sequence[Split]) -> UNet:
        return UNet.ensemble(members)

    def log(self, tracker: Tracker, metrics: dict[str, Any], scored: Scored | None) -> None:
        is_logged = tracker.log_scores(metrics, OVERALL, is_tested=scored is not None)
        if is_logged and tracker.options.upload_names and isinstance(scored, ScoredOutlines):
            tracker.log_table("subjects", scored.patients())

    def finish(
        self,
        folder: RunFolder,
        tracker: Tracker,
        metrics: dict[str, Any],
        scored: Scored | None,
        histories: Histories,
    ) -> dict[str, Any]:
        staging, config = folder.staging, to_yaml(tracker.config)
        write_text(staging / "config.yaml", config)
        if isinstance(scored, ScoredOutlines):
            write_csv(staging / "predictions.csv", scored.predictions.filter(regex=_BY_SLICE))
            write_csv(staging / "subjects.csv", scored.patients())
        else:
            write_csv(staging / "predictions.csv", pd.DataFrame(columns=["path", "slice", "area"]))
        rows = [(fold, *row) for fold, history in histories.items() for row in history]
        history = pd.DataFrame(rows, columns=["fold", "stage", "epoch", "metric", "value"])
        write_outline_report(
            staging / "report.html",
            title=folder.path.absolute().name,
            metrics=metrics,
            table=scored.headline if scored else None,
            slices=self.job.data.slices,
            training=training_plots(history),
            config=config,
        )
        metrics = metrics | {"run": folder.origin, "exports": []}
        write_json(staging / "metrics.json", metrics)
        folder.publish()
        self.log(tracker, metrics, scored)
        return metrics
