"""A scored predictions table as the arrays that every statistic works on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.intervals import Rate


def probability_columns(classes: Sequence[str]) -> list[str]:
    return [f"p_{name}" for name in classes]


def require_columns(predictions: pd.DataFrame, columns: Sequence[str]) -> None:
    if missing := [name for name in columns if name not in predictions]:
        raise SlicewiseError(f"The predictions lack the columns {missing}.")
    if predictions.empty:
        raise SlicewiseError("There are no predictions to score.")


def _class_numbers(column: pd.Series, classes: Sequence[str]) -> np.ndarray:
    names = column.astype(str)
    numbers = pd.Index(classes).get_indexer(pd.Index(names))
    if (numbers < 0).any():
        raise SlicewiseError(
            f"The {column.name} {names[numbers < 0].iloc[0]!r} is not one of the model's "
            f"classes {list(classes)}. Rename it, or leave its slices out."
        )
    return numbers.astype(np.int64)


def _numbered(column: pd.Series) -> np.ndarray:
    return pd.factorize(column, use_na_sentinel=False)[0]


@dataclass(frozen=True)
class Outcomes:
    """What was true and what was predicted for N slices (or subjects) and K classes."""

    labels: np.ndarray  # (N,) class numbers
    predicted: np.ndarray  # (N,) class numbers
    probabilities: np.ndarray  # (N, K) float64
    groups: np.ndarray  # (N,) group numbers from 0, without gaps
    blocks: np.ndarray  # (N,) the same for the blocks, which intervals take to be independent
    folds: np.ndarray  # (N,) the same for the model that predicted each row

    @classmethod
    def from_table(cls, predictions: pd.DataFrame, classes: Sequence[str]) -> "Outcomes":
        columns = probability_columns(classes)
        require_columns(predictions, ["label", "prediction", "group", *columns])
        probabilities = predictions[columns].to_numpy(dtype=np.float64)
        if not np.isfinite(probabilities).all():
            raise SlicewiseError(
                "Some predicted probabilities are not numbers. If training diverged, "
                "lower the learning rate."
            )
        groups = _numbered(predictions["group"])
        return cls(
            labels=_class_numbers(predictions["label"], classes),
            predicted=_class_numbers(predictions["prediction"], classes),
            probabilities=probabilities.clip(0, 1),
            groups=groups,
            blocks=_numbered(predictions["block"]) if "block" in predictions else groups,
            folds=_numbered(predictions["fold"])
            if "fold" in predictions
            else np.zeros_like(groups),
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def n_classes(self) -> int:
        return self.probabilities.shape[1]

    @property
    def n_groups(self) -> int:
        return int(self.groups.max()) + 1

    @property
    def correct(self) -> np.ndarray:
        return self.labels == self.predicted

    @property
    def confidence(self) -> np.ndarray:
        """The probability of the predicted class, which a hard vote need not rank first."""
        return self.probabilities[np.arange(len(self)), self.predicted]

    @cached_property
    def rows_by_fold(self) -> list[np.ndarray]:
        order = np.argsort(self.folds, kind="stable")
        return np.split(order, np.bincount(self.folds).cumsum()[:-1])

    def rate(self, hits: np.ndarray, among: np.ndarray | None = None) -> Rate | None:
        """The mean of (N,) `hits` over all rows, or over those that `among` marks or weighs."""
        weights = np.ones(len(self)) if among is None else among
        return Rate.of(np.bincount(self.blocks, hits * weights), np.bincount(self.blocks, weights))
