"""From a model's predictions to scores that hold on new patients."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from datamodules import SliceDataModule
from slicewise.runs.model import COVARIATES_ALONE, IMAGES_ALONE, Model
from slicewise_core.evaluation.metrics import OVERALL, evaluate
from slicewise_core.evaluation.operating_point import find_negative_class

_CHANGED_MIX = 0.1  # in a class's share of the slices


@dataclass
class Scored:
    """Predictions with their labels, indexed by the rows of a `SliceSet`.

    Attributes:
        predictions: With the column `leak_free`, the headline is on the rows that it marks.
        members: The predictions of each member of an ensemble.
        point: The model's operating point or, with a fold column, each fold's by name.
        negative_class: The class that means "nothing found".
        pooling: The `kind`, `description` and `focal` classes of the model, or of each fold.
    """

    predictions: pd.DataFrame
    members: dict[str, pd.DataFrame] = field(default_factory=dict)
    point: dict[str, Any] | None = None
    negative_class: str | None = None
    pooling: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        model: Model,
        data: SliceDataModule,
        rows: np.ndarray,
        features: Tensor,
        blocks: np.ndarray,
        leak_free: np.ndarray | None,
    ) -> Self:
        """Predict some rows of a source.

        Args:
            model: What predicts.
            data: The source.
            rows: The rows to predict.
            features: Their features.
            blocks: For all the source's rows, what intervals take to be independent.
            leak_free: Which of `rows` share no patient with training; `None` if not checked.
        """
        chosen = data.slices.subset(rows)
        truth = chosen.table[["label", "subject"]]
        truth = truth.assign(group=data.grouping.groups[rows], block=blocks[rows])
        if leak_free is not None:
            truth["leak_free"] = leak_free
        predictions, members = model.predict_for_scoring(chosen, features, truth)
        point, pooling = model.recipe.operating_point, model.recipe.pooling
        given = point["negative_class"] if point else data.negative_class
        return cls(
            predictions.set_axis(rows),
            {name: table.set_axis(rows) for name, table in members.items()},
            point,
            find_negative_class(model.classes, given),
            [
                {
                    "kind": pooling.kind,
                    "description": pooling.describe(),
                    "focal": model.recipe.focal,
                }
            ],
        )

    @classmethod
    def pooled(cls, folds: dict[str, Self]) -> Self:
        """Join the predictions of several folds."""

        def join(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
            return pd.concat(table.assign(fold=name) for name, table in tables.items()).sort_index()

        return cls(
            join({name: each.predictions for name, each in folds.items()}),
            {
                member: join({name: each.members[member] for name, each in folds.items()})
                for member in next(iter(folds.values())).members
            },
            {name: each.point for name, each in folds.items()},
            next(iter(folds.values())).negative_class,
            [rule for each in folds.values() for rule in each.pooling],
        )

    def to_plain(self) -> dict[str, Any]:
        members = {name: table.to_dict() for name, table in self.members.items()}
        return vars(self) | {"predictions": self.predictions.to_dict(), "members": members}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        members = {name: pd.DataFrame(table) for name, table in plain["members"].items()}
        tables = {"predictions": pd.DataFrame(plain["predictions"]), "members": members}
        return cls(**plain | tables)

    @property
    def headline(self) -> pd.DataFrame:
        """The predictions that the run's score is on."""
        table = self.predictions
        return table[table["leak_free"]] if "leak_free" in table else table

    def metrics(self, classes: Sequence[str], seed: int) -> dict[str, Any]:
        """Score the rows that are free of leaks and, if there are others, all under `as_given`."""

        def score(table: pd.DataFrame, point: dict[str, Any] | None) -> dict[str, Any]:
            return evaluate(
                table.reset_index(drop=True),
                classes,
                seed,
                operating_point=point,
                negative_class=self.negative_class,
            )

        headline = self.headline
        metrics: dict[str, Any] = dict.fromkeys(OVERALL) | {"classes": list(classes)}
        if len(headline):
            metrics = score(headline, self.point)
            for name, table in self.members.items():
                scores = score(table.loc[headline.index], None)
                if name in (IMAGES_ALONE, COVARIATES_ALONE):
                    metrics.setdefault("inputs", {})[name] = scores
                else:
                    kept = {key: scores[key] for key in (*OVERALL, "per_class", "intervals")}
                    metrics.setdefault("members", {})[name] = kept
            if "subjects" in metrics:
                metrics["subjects"]["pooling"] = self.pooling
        if len(headline) < len(self.predictions):
            metrics["as_given"] = score(self.predictions, self.point)
        return metrics

    def leak_notes(self) -> list[str]:
        """Say what the headline leaves out, if anything."""
        headline, count = self.headline, len(self.predictions)
        if len(headline) == count:
            return []
        if headline.empty:
            return [
                "There is no score on new patients: every scored slice shares a patient with "
                "training, or may do so. Test on other patients, or let crossval draw the folds."
            ]
        notes = [
            f"The score leaves out {count - len(headline):,} of the {count:,} slices, which share "
            "a patient with training, or may do so. The score as given, on all of them, follows it."
        ]
        if missing := sorted(set(self.predictions["label"]) - set(headline["label"])):
            names = ", ".join(map(repr, missing))
            notes.append(f"No slice of {names} is left, so the score does not cover every class.")
        left = headline["label"].value_counts(normalize=True)
        given = self.predictions["label"].value_counts(normalize=True)
        if given.sub(left, fill_value=0).abs().max() > _CHANGED_MIX:
            notes.append("What is left has another mix of classes, so compare balanced accuracies.")
        return notes


def split_blocks(data: SliceDataModule) -> np.ndarray:
    """Name each row's block. A class with too few blocks for a split has its groups instead."""
    return data.split.units if data.grouped else data.grouping.blocks


def free_test_rows(data: SliceDataModule) -> np.ndarray | None:
    """Mark the test rows that are free of leaks, unless the papers' protocol was asked for."""
    return np.isin(data.split.test, data.split.leak_free) if data.grouped else None
