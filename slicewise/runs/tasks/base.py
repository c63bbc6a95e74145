"""What `fit`, `crossval`, `test` and `sweep` ask of a kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from datamodules import SliceDataModule
from lightning_modules.staged import Staged
from slicewise.runs.job import Job
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.scoring import Scored
from slicewise.runs.tracking import Tracker
from slicewise_core.data.slices import SliceSet
from slicewise_core.splitting.splits import Split

Histories = Mapping[str, Sequence[tuple[str, int, str, float]]]


class Task(ABC):
    """Scores and reports the models of one job.

    Attributes:
        overall: The names of the scores that sum a run up. The first is its headline.
        ranked_by: The validation scores that can rank a sweep. The first does so by default.
        scored: The class of its predictions.
    """

    overall: tuple[str, ...]
    ranked_by: tuple[str, ...]
    scored: type[Scored]

    def __init__(self, job: Job) -> None:
        self.job = job

    @abstractmethod
    def check(self) -> None:
        """Refuse, before any training, settings that do not suit the data or the model."""

    @abstractmethod
    def check_test(self, recipe: Any, rows: np.ndarray) -> None:
        """Refuse to score a finished model on rows, or under settings, that do not suit it."""

    def after_fit(self, recipe: Any, data: SliceDataModule) -> None:  # noqa: B027
        """Give a fitted model what the run chooses for it on the validation part."""

    def prepare(self, recipe: Any, data: SliceDataModule, rows: np.ndarray) -> None:  # noqa: B027
        """Do that part of the next `score` which the processes share. All of them call it."""

    @abstractmethod
    def score(
        self,
        recipe: Any,
        data: SliceDataModule,
        rows: np.ndarray,
        blocks: np.ndarray,
        leak_free: np.ndarray | None,
    ) -> Scored:
        """Predict some rows. The arguments are those of `Scored.of`."""

    @abstractmethod
    def predict(self, recipe: Any, slices: SliceSet) -> Any:
        """Predict slices from their files, as `compare` does to time a model."""

    @abstractmethod
    def validation(self, recipe: Any, data: SliceDataModule) -> dict[str, float]:
        """Return what settings are chosen by: scores on the validation part, if there is one."""

    @abstractmethod
    def in_words(self, metrics: Mapping[str, Any]) -> str:
        """Give the headline as a clause, such as "accuracy is 90%"."""

    def audit(self) -> dict[str, Any]:
        """Return what the metrics hold of the data itself."""
        return {}

    def fit_notes(self, data: SliceDataModule) -> list[str]:
        """Return warnings on a model that is fitted to this split."""
        return []

    def method(self, points: list[dict | None]) -> list[str]:
        """Return routine sentences on the models, given each one's operating point."""
        return []

    @abstractmethod
    def ensemble(self, members: Sequence[Any], splits: Sequence[Split]) -> Staged:
        """Join the models of the folds into one, given the split of each."""

    @abstractmethod
    def log(self, tracker: Tracker, metrics: dict[str, Any], scored: Scored | None) -> None:
        """Log scores to W&B."""

    @abstractmethod
    def finish(
        self,
        folder: RunFolder,
        tracker: Tracker,
        metrics: dict[str, Any],
        scored: Scored | None,
        histories: Histories,
    ) -> dict[str, Any]:
        """Write a run's results, put them in place and log them, as `finish_run` does."""
