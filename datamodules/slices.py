"""A source of slices as a LightningDataModule."""

import copy
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from datamodules.loaders import BatchPlan, make_loader
from datamodules.masks import with_masks
from datamodules.parts import SlicePart, TrainingData
from slicewise_core import distributed
from slicewise_core.data.covariates import Covariate
from slicewise_core.data.indexing import Listener
from slicewise_core.data.options import Columns, ReadOptions
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.source_options import SourceOptions
from slicewise_core.data.volumes import read_for
from slicewise_core.devices import default_device
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.operating_point import find_negative_class
from slicewise_core.features.base import Extractor
from slicewise_core.features.screening import open_for, suits
from slicewise_core.features.store import FeatureStore
from slicewise_core.specs import Configurable
from slicewise_core.splitting.groups import Grouping, assign_groups
from slicewise_core.splitting.splits import Split, folds, holdout

logger = logging.getLogger(__name__)


class SliceDataModule(Configurable, LightningDataModule):
    """Scans, grouped by patient and split.

    Its batches are (B, sequences, 224, 224) uint8 slices and their class numbers, unless
    `plan_batches` asks for something else. The split follows `seed_everything`, or else the seed 0.

    Args:
        source: A folder or a manifest (CSV or xlsx); for prediction, also one file.
        columns: The manifest's own column names.
        read: How files become grey slices.
        subject_pattern: A regular expression that finds the subject in a path.
        skip_bad: Leave unreadable files out instead of stopping.
        classes: Use only the slices of these classes, named as `class_map` leaves them.
        grouped: Keep each patient on one side of a split. False is the papers' random split.
        test_fraction: The share that `fit` holds out for its score; 0 trains on everything.
        val_fraction: The share of the rest that is held out for calibration and early stopping.
        folds: The number of folds in `crossval`, unless the manifest has a fold column.
        sequences: The sequences that become channels, in order; by default those that most
            studies have.
        class_map: New names for classes. Giving two the same name merges them.
        negative_class: The class that means "nothing found", unless it has a usual name.
        covariates: Columns of the manifest or clinical table that the model also gets.

    Attributes:
        listener: Handed the slices as they are decoded, as in `SliceSet.open`.
        extractors: Those that it serves. Scans that they cannot measure count as unreadable.
    """

    listener: Listener | None = None
    extractors: Sequence[Extractor] = ()
    _keeps_slices = False

    def __init__(
        self,
        source: str | os.PathLike | None = None,
        columns: Columns = Columns(),
        read: ReadOptions = ReadOptions(),
        subject_pattern: str | None = None,
        skip_bad: bool = False,
        classes: list[str | int] | None = None,
        grouped: bool = True,
        test_fraction: float = 0.2,
        val_fraction: float = 0.1,
        folds: int = 5,
        sequences: list[str] | None = None,
        class_map: dict[str | int, str | int] | None = None,
        negative_class: str | None = None,
        covariates: list[str] | None = None,
    ) -> None:
        super().__init__()
        source = None if source is None else os.fspath(source)
        self.source_options = SourceOptions(
            source, columns, read, subject_pattern, skip_bad, sequences
        )
        self.class_map = {str(old): str(new) for old, new in (class_map or {}).items()}
        self.negative_class, self.covariates = negative_class, list(dict.fromkeys(covariates or ()))
        self.source, self.read, self.classes = source, read, classes
        self.grouped, self.folds = grouped, folds
        self.test_fraction, self.val_fraction = test_fraction, val_fraction
        self.device, self.masks_only = default_device(), False
        self.plan_batches(BatchPlan())

    @cached_property
    def seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", 0))

    @cached_property
    def slices(self) -> SliceSet:
        slices = open_for(self.extractors, self.source_options, not self.masks_only, self.listener)
        slices = self._chosen(slices)
        return with_masks(slices, self.folds) if self.masks_only else slices

    def _chosen(self, slices: SliceSet) -> SliceSet:
        if self.class_map:
            slices = _renamed(slices, self.class_map)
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
    def owners(self) -> np.ndarray:
        """Number each row's study. Without an ID that is its volume, or else its group."""
        table = self.slices.table
        unnamed = table["scan"].where(table["scan"] != "", self.grouping.groups)
        keys = [table["subject"], table["study"].where(table["subject"] != "", unnamed)]
        return table.groupby(keys).ngroup().to_numpy()

    @cached_property
    def store(self) -> FeatureStore:
        return FeatureStore(self.slices)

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
        other.split, other.store = split, self.store
        other.plan_batches(BatchPlan())
        return other

    def features(self, extractors: Sequence[Extractor], rows: np.ndarray | None = None) -> Tensor:
        """Return the features of some rows, or of all. Folds and trials share them."""
        rows = np.arange(len(self.slices)) if rows is None else rows
        return torch.cat([self.store.features(each, rows, self.device) for each in extractors], 1)

    def training_data(self) -> TrainingData:
        """Return the training and validation parts."""
        train, val = self.split.train, self.split.val
        is_free = not (self.slices.table["split"].iloc[val] == "val").any()
        negative = find_negative_class(self.class_names, self.negative_class)
        for name in self.covariates:  # Refuse a bad column before any training.
            Covariate.learn(self.slices.covariates, name, self.owners)
        return TrainingData(
            self.class_names,
            self.part(train),
            self.part(val) if len(val) else None,
            self.seed,
            may_train_on_val=is_free,
            is_final=is_free and len(val) > 0 and not len(self.split.test),
            read=self.read,
            sequences=self.slices.sequences,
            negative=None if negative is None else self.class_names.index(negative),
            covariates=self.covariates,
        )

    def plan_batches(self, plan: BatchPlan) -> None:
        """Set what the loaders give from now on."""
        self.batch_plan = plan
        self._loaders: dict[str, DataLoader] = {}

    def offer(self, extractor: Extractor) -> bool:
        """Make a row of each volume if the source suits this extractor, and say whether it does."""
        if self.read.volumes or self._keeps_slices or not self.source:
            return self.read.volumes
        if "grouping" in vars(self):  # Its rows may be in splits already.
            if self.slices.table["is_volume"].any():
                logger.warning(
                    "Taking slices, since the scans are already split so. For whole volumes, with "
                    "%s, set --data.read.volumes true.",
                    type(extractor).__name__,
                )
        elif suits(extractor, self.slices):
            self.read_as(replace(self.read, volumes=True), self.source_options.sequences)
        self._keeps_slices = not self.read.volumes
        return self.read.volumes

    def serve(self, extractors: Sequence[Extractor]) -> None:
        """Make a row of each volume, or of each slice, as these extractors need."""
        if self.masks_only:
            raise SlicewiseError("This datamodule serves masks. Make another for a classifier.")
        read = read_for([each.view for each in extractors], self.read)
        self.extractors = extractors
        if read == self.read:
            return
        if "slices" in vars(self):  # Its rows may be in splits already.
            raise SlicewiseError(
                f"This recipe takes {'whole volumes' if read.volumes else 'slices'}, but the scans "
                f"are already read otherwise. Set --data.read.volumes {str(read.volumes).lower()}."
            )
        self.read_as(read, self.source_options.sequences)

    def serve_masks(self) -> None:
        """Make a row of each slice that has a mask, with or without a label."""
        if not self.masks_only and "slices" in vars(self):  # Its rows may be in splits already.
            if self.read.volumes or not all(study.masked for study in self.slices.studies):
                raise SlicewiseError("This datamodule serves labels. Make another for masks.")
        elif not self.masks_only:
            self.serve([])
            self.masks_only = True

    def read_as(self, read: ReadOptions, sequences: list[str] | None) -> None:
        """Read the files another way, and forget all that came from the earlier reading."""
        self.read = read
        self.source_options = replace(self.source_options, read=read, sequences=sequences)
        for name in ("slices", "grouping", "class_names", "labels", "owners", "store", "split"):
            vars(self).pop(name, None)

    def setup(self, stage: str) -> None:
        if self.trainer:
            self.device = self.trainer.strategy.root_device

    def train_dataloader(self) -> DataLoader:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loader("val") if len(self.split.val) else []

    def test_dataloader(self) -> DataLoader:
        if not len(self.split.test):
            raise SlicewiseError(f"{self.source} has no test part. Raise test_fraction.")
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader:
        """Give every slice of the source, which needs no labels, in the order of its rows."""
        slices = self.source_options.open(labelled=False)
        rows = torch.arange(len(slices))
        unknown = torch.full_like(rows, -1)
        part = SlicePart(FeatureStore(slices), rows.numpy(), unknown, rows, self.device, rows)
        return make_loader(part, self.batch_plan)

    def _loader(self, name: str) -> DataLoader:
        if name not in self._loaders:
            rows, plan = getattr(self.split, name), self.batch_plan
            part = plan.parts.get(name) or self.part(rows, plan.classes)
            seed = self.seed if name == "train" else None
            self._loaders[name] = make_loader(part, self.batch_plan, seed)
        return self._loaders[name]

    def part(self, rows: np.ndarray, classes: Sequence[str] = ()) -> SlicePart:
        """Return some rows, with labels that count `classes`, or else the source's own."""
        labels = self.labels[rows]
        if classes:
            check_classes_are_known(
                [self.class_names[number] for number in labels.unique()], classes
            )
            labels = torch.tensor(pd.Index(classes).get_indexer(self.class_names))[labels]
        # A head's inner validation keeps whole what the split did.
        units = torch.tensor(pd.factorize(self.split.units, sort=True)[0][rows])
        return SlicePart(
            self.store, rows, labels, units, self.device, torch.tensor(self.owners[rows])
        )


def _renamed(slices: SliceSet, class_map: dict[str, str]) -> SliceSet:
    labels = slices.table["label"]
    if unknown := sorted(set(class_map) - set(labels)):
        raise SlicewiseError(
            f"class_map names {unknown[0]!r}, but the classes are {sorted(set(labels))}."
        )
    return replace(slices, table=slices.table.assign(label=labels.replace(class_map)))


def check_classes_are_known(labels: Sequence[str], classes: Sequence[str]) -> None:
    """Refuse to score a model on labels that are not among its classes."""
    if unknown := sorted(set(labels) - set(classes)):
        raise SlicewiseError(
            f"The model knows the classes {list(classes)}, but not {unknown[0]!r}. Rename that "
            "class with --data.class_map, or choose others with --data.classes."
        )
