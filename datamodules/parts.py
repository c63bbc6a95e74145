"""The parts of a data set as a recipe gets them, from our datamodule or from a user's loader."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from datamodules.spill import DiskRows, byte_rows
from slicewise_core import distributed
from slicewise_core.data.cache import digest
from slicewise_core.data.options import ReadOptions, View
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.base import Extractor
from slicewise_core.features.extraction import extract_batch
from slicewise_core.features.sequences import PerSequence
from slicewise_core.features.store import FeatureStore
from slicewise_core.nn.modes import evaluating

_BY_ROW = ("labels", "groups", "owners", "study_labels")
_ROWS_PER_STEP = 2048
_MOST_BYTES = 2**30  # Larger inputs stay off the device.


class Examples(NamedTuple):
    """(N, F) features, (N,) class numbers, and (N,) numbers of what a split must keep whole."""

    features: Tensor
    labels: Tensor
    groups: Tensor


class Part(ABC):
    """Some labelled slices, such as the training part.

    Attributes:
        labels: (N,) class numbers.
        digest: Equal for parts with the same slices; "" where that is not known.
    """

    labels: Tensor
    digest: str = ""

    @abstractmethod
    def examples(self, extractors: Sequence[Extractor], most: int | None = None) -> Examples:
        """Return the extractors' features side by side, on the CPU, for about `most` slices."""

    def learn_usual(self, extractor: PerSequence) -> None:
        """Set what stands in for a missing sequence to its mean over this part."""
        raise NotImplementedError

    def teach(self, extractor: Extractor) -> None:
        """Have an extractor `learn` from this part."""
        raise SlicewiseError(f"{type(extractor).__name__} learns only from a SliceDataModule.")

    def _stride(self, most: int | None) -> int:
        return max(-(-len(self.labels) // most), 1) if most else 1


@dataclass(eq=False)
class SlicePart(Part):
    """Some rows of a source.

    Attributes:
        groups: (N,) numbers of what a split must keep whole.
        owners: (N,) numbers of the studies, or else groups, that get one verdict each.
        study_labels: The source's labels, where `labels` have been worked out for single slices.
    """

    store: FeatureStore
    rows: np.ndarray
    labels: Tensor
    groups: Tensor
    device: torch.device
    owners: Tensor
    study_labels: Tensor | None = None

    @property
    def blank(self) -> Tensor:
        return torch.tensor(self.store.slices.table["blank"].to_numpy(bool)[self.rows])

    @property
    def covariates(self) -> pd.DataFrame:
        """The source's other columns, as text."""
        return self.store.slices.covariates.iloc[self.rows]

    def __add__(self, other: Self) -> Self:
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in _BY_ROW}
        joined: Any = {name: torch.cat(pair) for name, pair in pairs.items() if pair[0] is not None}
        return replace(self, rows=np.concatenate([self.rows, other.rows]), **joined)

    @cached_property
    def digest(self) -> str:  # type: ignore[override]
        return digest(*self.store.slices.table["key"].iloc[self.rows])

    def examples(self, extractors: Sequence[Extractor], most: int | None = None) -> Examples:
        step = self._stride(most)
        blocks = [self.store.features(each, self.rows[::step], self.device) for each in extractors]
        features = torch.cat(blocks, 1) if len(blocks) > 1 else blocks[0]
        return Examples(features, self.labels[::step], self.groups[::step])

    def encoded(
        self, extractors: Sequence[Extractor], encode: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return `encode` of every slice's features, made in steps to save memory.

        The result stays on the device unless it is large.
        """
        codes = torch.empty(0)
        for start in range(0, len(self.rows), _ROWS_PER_STEP):
            rows = self.rows[start : start + _ROWS_PER_STEP]
            blocks = [self.store.features(each, rows, self.device) for each in extractors]
            code = encode(torch.cat(blocks, 1).to(self.device))
            if not start:
                is_small = code[0].nbytes * len(self.rows) < _MOST_BYTES
                place = self.device if is_small else "cpu"
                codes = code.new_empty(len(self.rows), code.shape[1], device=place)
            codes[start : start + len(rows)] = code
        return codes

    def learn_usual(self, extractor: PerSequence) -> None:
        self.store.learn_usual(extractor, self.rows, self.device)

    def teach(self, extractor: Extractor) -> None:
        extractor.learn(self.store.slices.subset(self.rows))

    def pixels(self, view: View, preprocess: Callable[..., Tensor]) -> Tensor | DiskRows:
        """Return every slice after `preprocess`, which runs once, on the device.

        In a view with masks, slices that have one are passed with it.
        """
        pixels: Any = None
        for batch in self.store.slices.subset(self.rows).batches(view):
            arrays = [each for each in (batch.pixels, batch.masks) if each is not None]
            done = preprocess(*(torch.from_numpy(each).to(self.device) for each in arrays)).cpu()
            if pixels is None:
                pixels = byte_rows((len(self.rows), *done.shape[1:]))
            pixels[batch.rows] = done
        return pixels


class LoaderPart(Part):
    """The batches of a user's own DataLoader: images, then class numbers.

    Args:
        loader: The loader. Each slice counts as a patient of its own.
        device: Where features are computed.
    """

    def __init__(self, loader: Iterable[Any], device: torch.device) -> None:
        self.loader, self.device = loader, device
        with torch.random.fork_rng(devices=[]):
            mine = [_checked_labels(batch) for batch in loader]
        self.labels = _from_every_process(mine)

    def examples(self, extractors: Sequence[Extractor], most: int | None = None) -> Examples:
        features, labels, step = [], [], self._stride(most)
        with torch.random.fork_rng(devices=[]):
            for number, (images, classes, *_) in enumerate(self.loader):
                if number % step == 0:
                    features.append(image_features(extractors, images.to(self.device)).cpu())
                    labels.append(classes)
        table = _from_every_process(features)
        return Examples(table, _from_every_process(labels).long(), torch.arange(len(table)))


def image_features(extractors: Sequence[Extractor], images: Tensor) -> Tensor:
    """Return the extractors' features of a batch of a user's images, side by side."""
    blocks = []
    for extractor in extractors:
        with evaluating(extractor.to(images.device)):
            blocks.append(extract_batch(extractor, in_view(images, extractor.view)))
    return torch.cat(blocks, 1)


def in_view(images: Tensor, view: View) -> Tensor:
    """Treat a user's (B, 1 or 3, H, W) images as files are treated, so that both predict alike.

    That includes the intensity rule, so any range of values will do.
    """
    if view.volumes:
        raise SlicewiseError("This recipe measures volumes, which only a SliceDataModule gives.")
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise SlicewiseError(f"Images must be (B, 1 or 3, H, W), not {tuple(images.shape)}.")
    values = images.detach().cpu().movedim(1, -1)
    arrays = (values.float() if values.is_floating_point() else values).numpy()
    batches = SliceSet.from_arrays(list(arrays)).batches(view)
    return torch.from_numpy(np.concatenate([each.pixels for each in batches])).to(images.device)


def _checked_labels(batch: Any) -> Tensor:
    is_pair = isinstance(batch, Sequence) and len(batch) > 1
    if not (is_pair and all(isinstance(each, Tensor) for each in batch[:2])):
        raise SlicewiseError("Each batch of a DataLoader must be a pair: images, class numbers.")
    labels = batch[1]
    if labels.ndim != 1 or labels.is_floating_point() or (labels < 0).any():
        raise SlicewiseError("A DataLoader's labels must be (B,) class numbers, counted from 0.")
    return labels.long()


def _from_every_process(batches: list[Tensor]) -> Tensor:
    return torch.cat([batch for each in distributed.gather(lambda: batches) for batch in each])


@dataclass(frozen=True)
class TrainingData:
    """All that a recipe may learn from. The test part is not in it.

    Attributes:
        classes: The name of each class number.
        train: The training part.
        val: The validation part, if there is one.
        seed: Seeds the recipe's weights, shuffling and noise.
        may_train_on_val: False where the source itself set the validation part aside.
        read: How files became slices.
        sequences: The name of each channel; none if they are not known.
        negative: The number of the class that means "nothing found", if there is one.
        covariates: The columns that the model gets beside the images.
        focal: The classes whose studies' healthy slices have been relabelled as negative.
        is_final: Whether nothing is kept for a test, so that all should be learned from in the end.
    """

    classes: list[str]
    train: Part
    val: Part | None
    seed: int
    may_train_on_val: bool = False
    read: ReadOptions = field(default_factory=ReadOptions)
    sequences: Sequence[str] = ()
    negative: int | None = None
    covariates: Sequence[str] = ()
    focal: Sequence[int] = ()
    is_final: bool = False

    @property
    def digest(self) -> str:
        """Equal for the same slices and labels in the same parts."""
        parts = filter(None, (self.train, self.val))
        return digest(*(part.digest and part.digest + str(part.labels.tolist()) for part in parts))
