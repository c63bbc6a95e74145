"""A source of slices as a LightningDataModule."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from datamodules.loaders import FeatureBatch, feature_loader, pixel_loader
from slicewise_core import distributed
from slicewise_core.data.options import Columns, ReadOptions
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.source_options import SourceOptions
from slicewise_core.devices import default_device
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.base import Extractor
from slicewise_core.features.extraction import extract, identity
from slicewise_core.specs import Configurable
from slicewise_core.splitting.groups import Grouping, assign_groups
from slicewise_core.splitting.splits import Split, folds, holdout

_FEATURE_MATRICES_KEPT = 4


class SliceDataModule(Configurable, LightningDataModule):
    """Scans, grouped by patient and split.

    Args:
        source: A folder or a manifest (CSV or xlsx); for prediction, also one file.
        columns: The manifest's own column names.
        read: How files become grey slices.
        subject_pattern: A regular expression that finds the subject in a path.
        skip_bad: Leave unreadable files out instead of stopping.
        classes: Use only the slices of these classes.
        grouped: Keep each patient on one side of a split. False is the papers' random split.
        test_fraction: The share that `fit` holds out for its score; 0 trains on everything.
        val_fraction: The share of the rest that is held out for calibration and early stopping.
        folds: The number of folds in `crossval`, unless the manifest has a fold column.
    """

    def __init__(
        self,
        source: str | None = None,
        columns: Columns = Columns(),
        read: ReadOptions = ReadOptions(),
        subject_pattern: str | None = None,
        skip_bad: bool = False,
        classes: list[str | int] | None = None,
        grouped: bool = True,
        test_fraction: float = 0.2,
        val_fraction: float = 0.1,
        folds: int = 5,
    ) -> None:
        super().__init__()
        self.source_options = SourceOptions(source, columns, read, subject_pattern, skip_bad)
        self.source, self.read, self.classes = source, read, classes
        self.grouped, self.folds = grouped, folds
        self.test_fraction, self.val_fraction = test_fraction, val_fraction
        self.seed = 0
        self.device = default_device()
        self._matrices: dict[str, Tensor] = {}

    @cached_property
    def slices(self) -> SliceSet:
        slices = self.source_options.open(labelled=True)
        if self.classes is None:
            return slices
        wanted, labels = {str(name) for name in self.classes}, slices.table["label"]
        if not wanted or wanted - set(labels):
            raise SlicewiseError(
                f"{self.source} has the classes {sorted(set(labels))}, not {sorted(wanted)}."
            )
        return slices.subset(np.flatnonzero(labels.isin(wanted)))

    @cached_property
    def grouping(self) -> Grouping:
        return distributed.on_rank_zero(lambda: assign_groups(self.slices, self.device))

    @cached_property
    def class_names(self) -> list[str]:
        return sorted(set(self.slices.table["label"]))

    @cached_property
    def labels(self) -> Tensor:
        return torch.tensor(pd.Index(self.class_names).get_indexer(self.slices.table["label"]))

    @cached_property
    def group_numbers(self) -> Tensor:
        """What inner splits keep whole: patients, or under the papers' protocol single slices."""
        if not self.grouped:
            return torch.arange(len(self.slices))
        return torch.tensor(pd.factorize(self.grouping.groups, sort=True)[0])

    @cached_property
    def split(self) -> Split:
        return holdout(
            self.slices, self.grouping, test_fraction=self.test_fraction, **self._split_options()
        )

    def parts(self) -> pd.Series:
        """The name of each row's part under `split`."""
        parts = np.full(len(self.slices), "dropped", dtype=object)
        for name in ("train", "val", "test"):
            parts[getattr(self.split, name)] = name
        return pd.Series(parts)

    def fold_splits(self) -> dict[str, Split]:
        return folds(self.slices, self.grouping, n_folds=self.folds, **self._split_options())

    def _split_options(self) -> dict[str, Any]:
        return {"val_fraction": self.val_fraction, "grouped": self.grouped, "seed": self.seed}

    def with_split(self, split: Split) -> Self:
        """The same slices and features under another split."""
        other = copy.copy(self)
        other.split = split
        return other

    @property
    def validation_is_given(self) -> bool:
        return bool((self.slices.table["split"].iloc[self.split.val] == "val").any())

    def with_validation_in_training(self) -> Self:
        train, val = self.split.train, self.split.val
        return self.with_split(replace(self.split, train=np.union1d(train, val), val=val[:0]))

    def features(self, extractor: Extractor) -> Tensor:
        """The features of all the slices. Folds and trials share them."""
        key = identity(extractor, self.device)
        matrix = self._matrices.pop(key, None)
        self._matrices[key] = (
            extract(extractor, self.slices, self.device) if matrix is None else matrix
        )
        if len(self._matrices) > _FEATURE_MATRICES_KEPT:
            del self._matrices[next(iter(self._matrices))]
        return self._matrices[key]

    def feature_batch(self, extractor: Extractor, rows: np.ndarray) -> FeatureBatch:
        columns = self.features(extractor), self.labels, self.group_numbers
        return FeatureBatch(*(column[rows] for column in columns))

    def train_dataloader(self) -> DataLoader:
        return self._loader(self.split.train, training=True)

    def val_dataloader(self) -> DataLoader:
        return self._loader(self.split.val, training=False)

    def _loader(self, rows: np.ndarray, training: bool) -> DataLoader:
        assert self.trainer is not None
        model: Any = self.trainer.lightning_module
        if not model.learns_from_pixels:
            return feature_loader(self.feature_batch(model.extractor, rows))
        return pixel_loader(
            self.slices.subset(rows),
            self.labels[rows],
            model.extractor,
            batch_size=model.tuning.batch_size,
            seed=self.seed if training else None,
            device=self.device,
        )
