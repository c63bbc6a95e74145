"""Loaders that cut a tensor of ready inputs into batches."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, SequentialSampler

from datamodules.masks import MaskedSlices
from datamodules.parts import SlicePart
from datamodules.spill import DiskRows
from slicewise_core import distributed
from slicewise_core.data.options import View


@dataclass(frozen=True)
class BatchPlan:
    """What a datamodule puts into its batches. The default suits any LightningModule.

    Attributes:
        inputs: Computes the inputs of a whole part, once; by default its uint8 slices at 224².
        batch_size: Rows per batch, over all devices together; `None` makes one batch.
        classes: The names that labels count; by default the source's own, sorted.
        first_epoch: The Trainer's epoch from which shuffling counts; with `None`, every epoch has
            the same order.
        parts: What stands in for the split's own `train` or `val` part.
    """

    inputs: Callable[[SlicePart], Tensor | DiskRows | MaskedSlices] | None = None
    batch_size: int | None = 32
    classes: Sequence[str] = ()
    first_epoch: int | None = 0
    parts: Mapping[str, Any] = field(default_factory=dict)


class ReadyBatch(NamedTuple):
    """The `inputs` that a `BatchPlan` computed, and their class numbers, -1 where unknown."""

    inputs: Tensor
    labels: Tensor


class _Batches(Dataset):
    """Gives a whole batch for a tensor of rows, which is far faster than row by row."""

    def __init__(self, inputs: Tensor | DiskRows, labels: Tensor, is_ready: bool) -> None:
        self.inputs, self.labels, self.is_ready = inputs, labels.to(inputs.device), is_ready

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        pair = self.inputs[rows], self.labels[rows]
        return ReadyBatch(*pair) if self.is_ready else pair


class BatchRows(DistributedSampler, SequentialSampler):
    """This process's rows of each batch. No row is repeated to even the processes out.

    Lightning would replace a sampler of any other class, under DDP or with `overfit_batches`.

    Args:
        rows: How many rows there are.
        plan: Gives the batch size.
        seed: With one, the order follows from it and the epoch alone, so a resumed run repeats it.
        weights: With a seed too, an epoch is `rows` draws by these, and not each row once.
    """

    def __init__(
        self, rows: int, plan: BatchPlan, seed: int | None, weights: Tensor | None = None
    ) -> None:
        super().__init__(range(rows), distributed.world_size(), distributed.rank())  # type: ignore[arg-type]
        self.rows, self.plan, self.shuffle_seed, self.weights = rows, plan, seed, weights

    def __len__(self) -> int:
        count = math.ceil(self.rows / (self.plan.batch_size or self.rows))
        if self.shuffle_seed is None:
            return count
        # Batch normalisation needs two rows in every process.
        return max(min(count, self.rows // (2 * self.num_replicas)), 1)

    def __iter__(self) -> Iterator[Tensor]:  # type: ignore[override]
        order = torch.arange(self.rows)
        if self.shuffle_seed is not None:
            first = self.plan.first_epoch
            seed = epoch_seed(self.shuffle_seed, 0 if first is None else self.epoch - first)
            generator = torch.Generator().manual_seed(seed)
            if self.weights is None:
                order = torch.randperm(self.rows, generator=generator)
            else:
                order = self.weights.multinomial(self.rows, replacement=True, generator=generator)
        for batch in order.tensor_split(len(self)):
            yield batch[self.rank :: self.num_replicas]


def epoch_seed(seed: int, epoch: int, rank: int = -1) -> int:
    """Derive a seed for one epoch, in one process or in all."""
    return hash((seed, epoch, rank)) % 2**32


def make_loader(part: SlicePart, plan: BatchPlan, seed: int | None = None) -> DataLoader:
    """Make the loader of a part.

    Args:
        part: The slices.
        plan: What the batches hold.
        seed: Shuffles them.
    """
    inputs = plan.inputs(part) if plan.inputs else part.pixels(View(), lambda pixels: pixels)
    batches: Dataset
    if isinstance(inputs, MaskedSlices):
        count = len(inputs) if seed is None else inputs.draws
        batches, sampler = inputs, BatchRows(count, plan, seed, inputs.weights())
    else:
        batches = _Batches(inputs, part.labels, is_ready=plan.inputs is not None)
        sampler = BatchRows(len(part.labels), plan, seed)
    return DataLoader(
        batches,
        batch_size=None,
        sampler=sampler,
        pin_memory=part.device.type == "cuda" and inputs.is_cpu,
        # Without a generator of its own, a loader draws from the global one whenever it restarts.
        generator=torch.Generator(),
    )
