"""Rows of pixels on disk, for a training part that is too large for memory."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from slicewise_core.data.cache import Cache
from slicewise_core.errors import SlicewiseError

_MOST_BYTES = 2**30


def byte_rows(shape: Sequence[int]) -> "Tensor | DiskRows":
    """Make room for an (N, ...) uint8 tensor: in memory or, if it is large, on disk."""
    if math.prod(shape) < _MOST_BYTES:
        return torch.empty(shape, dtype=torch.uint8)
    return DiskRows(shape, Cache().folder)


class DiskRows:
    """Stands for an (N, ...) uint8 tensor, in a temporary file that goes when it does.

    Args:
        shape: The tensor's shape.
        folder: Where the file lies.
    """

    device, is_cpu = torch.device("cpu"), True

    def __init__(self, shape: Sequence[int], folder: Path) -> None:
        self.shape, self.row_bytes, self.folder = tuple(shape), math.prod(shape[1:]), folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def __setitem__(self, rows: Sequence[int], pixels: Tensor) -> None:
        try:
            for row, values in zip(rows, pixels.contiguous().numpy(), strict=True):
                self.file.seek(int(row) * self.row_bytes)
                self.file.write(values.data)
        except OSError as error:
            raise SlicewiseError(
                f"Cannot keep {math.prod(self.shape) / 1e9:.0f} GB of training slices in "
                f"{self.folder}: {error.strerror}. Move it with SLICEWISE_CACHE."
            ) from error

    def __getitem__(self, rows: Tensor) -> Tensor:
        pixels = torch.empty(len(rows), *self.shape[1:], dtype=torch.uint8)
        for row, values in zip(rows.tolist(), pixels.numpy(), strict=True):
            self.file.seek(row * self.row_bytes)
            self.file.readinto(values.data)
        return pixels
