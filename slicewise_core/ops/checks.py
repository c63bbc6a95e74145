"""What the ops ask of their input, and the precision that they keep."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def check_batch(images: Tensor) -> None:
    if images.ndim != 4:
        raise ValueError(f"Expected a (B, C, H, W) tensor, got shape {tuple(images.shape)}.")


def as_float(values: Tensor) -> Tensor:
    """float64 stays; all else becomes float32, since half precision overflows on pixel sums."""
    return values if values.dtype == torch.float64 else values.float()


def full_precision(op: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
    """Switch autocast off inside `op`, on the device of its first argument."""

    @wraps(op)
    def guarded(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with torch.autocast(first.device.type, enabled=False):
            return op(first, *args, **kwargs)

    return guarded
