"""Counting on a CPU what a GPU would be asked to do."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode  # Where torch's manual has it.

aten = torch.ops.aten
_NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class Tally:
    """Kernel launches, host syncs, and the bytes of the tensors that live now and at most."""

    launches: int = 0
    syncs: int = 0
    held: int = 0
    peak: int = 0


@contextmanager
def metering() -> Iterator[Tally]:
    """Count the block's work, which takes the branches that a GPU would."""
    tally = Tally()
    with mock.patch.object(Tensor, "is_cpu", False), _Copies(tally), _Kernels(tally):
        yield tally


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _waits(op: Any, args: tuple, kwargs: dict) -> bool:
    """Whether an op needs a value on the host: its result, that result's size, or an error code."""
    if op.overloadpacket is aten.index:
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    if op.overloadpacket is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    checks = op.overloadpacket in (aten._linalg_eigh, aten._linalg_svd, aten._linalg_check_errors)
    return checks or bool(_WAITING_TAGS.intersection(op.tags))


class _Kernels(TorchDispatchMode):
    """Takes each op that is not a view for one launch, and follows the memory that ops touch."""

    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.tally, self.alive = tally, set[int]()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "aten":
            with self:  # In inference mode, ops that are made of others arrive whole.
                if (parts := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return parts
        result = op(*args, **kwargs)
        is_idle = op.namespace != "aten" or op.is_view or op.overloadpacket in _NO_KERNEL
        self.tally.launches += not is_idle
        self.tally.syncs += _waits(op, args, kwargs)
        for tensor in _tensors([args, result]):
            if id(storage := tensor.untyped_storage()) not in self.alive:
                self.alive.add(id(storage))
                self.tally.held += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.tally.peak = max(self.tally.peak, self.tally.held)
        return result

    def _free(self, storage: int, size: int) -> None:
        self.alive.discard(storage)
        self.tally.held -= size


class _Copies(TorchFunctionMode):
    """Counts the copies to and from the host, which are no ops while all is on the CPU."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally

    def __torch_function__(
        self, call: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if call is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else args[1:]
            self.tally.syncs += sum(isinstance(index, list) for index in indices)
        elif call in (torch.tensor, torch.as_tensor):
            self.tally.syncs += "device" in kwargs and not [*_tensors([*args, *kwargs.values()])]
        else:
            self.tally.syncs += call in (Tensor.tolist, Tensor.cpu, Tensor.new_tensor)
        return call(*args, **kwargs)
