"""The two kinds of batch: a whole feature matrix, or a handful of uint8 slices."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Sampler, TensorDataset

from slicewise_core import distributed
from slicewise_core.data.slices import SliceSet
from slicewise_core.features.network import Network


class FeatureBatch(NamedTuple):
    features: Tensor
    labels: Tensor
    groups: Tensor


def feature_loader(batch: FeatureBatch) -> DataLoader:
    """One batch of all rows. The head cuts it up on the device, far faster than a loader could."""
    return _loader([batch])


def _loader(dataset: Any, **options: Any) -> DataLoader:
    # Without a generator of its own, a loader draws from the global one whenever it restarts.
    return DataLoader(dataset, batch_size=None, generator=torch.Generator(), **options)


def shuffled_batches(rows: int, batch_size: int, seed: int, device: torch.device) -> list[Tensor]:
    """This process's part of each batch of one epoch. Batches are even, so none is a lone row."""
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(seed)).to(device)
    count = batch_count(rows, batch_size)
    return [
        batch[distributed.rank() :: distributed.world_size()] for batch in order.tensor_split(count)
    ]


def batch_count(rows: int, batch_size: int) -> int:
    # Batch normalisation needs two rows in every process.
    return max(min(math.ceil(rows / batch_size), rows // (2 * distributed.world_size())), 1)


class ShuffledBatches(Sampler[Tensor]):
    """An order that follows from the seed and the epoch alone, so a resumed run repeats it."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self.rows, self.batch_size, self.seed, self.epoch = rows, batch_size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return batch_count(self.rows, self.batch_size)

    def __iter__(self) -> Iterator[Tensor]:
        seed = epoch_seed(self.seed, self.epoch)
        yield from shuffled_batches(self.rows, self.batch_size, seed, torch.device("cpu"))


def epoch_seed(seed: int, epoch: int, rank: int = -1) -> int:
    return hash((seed, epoch, rank)) % 2**32


def pixel_loader(
    slices: SliceSet,
    labels: Tensor,
    network: Network,
    *,
    batch_size: int,
    seed: int | None,
    device: torch.device,
) -> DataLoader:
    """Batches of slices that were cropped and resized once. With a `seed` they are shuffled."""
    pixels = torch.empty(len(slices), 1, network.size, network.size, dtype=torch.uint8)
    for batch in slices.batches(network.view):
        pixels[batch.rows] = network.preprocess(torch.from_numpy(batch.pixels).to(device)).cpu()
    in_order = torch.arange(len(slices)).split(batch_size)
    return _loader(
        TensorDataset(pixels, labels),
        sampler=in_order if seed is None else ShuffledBatches(len(slices), batch_size, seed),
        pin_memory=device.type == "cuda",
    )
