"""Keeping float32 arithmetic in float32, whatever the caller has switched on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


@contextmanager
def without_tf32() -> Iterator[None]:
    """Switch off TF32, in which NVIDIA's convolutions keep 10 bits of a float32 by default."""
    convolutions, products = torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = convolutions
        torch.set_float32_matmul_precision(products)


def full_precision(op: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
    """Switch autocast and TF32 off inside `op`, on the device of its first argument."""

    @wraps(op)
    def guarded(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        tf32 = without_tf32() if first.is_cuda else nullcontext()
        with torch.autocast(first.device.type, enabled=False), tf32:
            return op(first, *args, **kwargs)

    return guarded
