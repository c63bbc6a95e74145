"""The processes of one run. With a single process, each function here is a plain call."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch.distributed as dist

from slicewise_core.errors import SlicewiseError

T = TypeVar("T")

_alone = ContextVar("alone", default=False)


def world_size() -> int:
    joined = dist.is_available() and dist.is_initialized() and not _alone.get()
    return dist.get_world_size() if joined else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def leave() -> None:
    """Close the process group before Python shuts down, or gloo's threads abort the process."""
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()  # A finished DDP wrapper keeps the group, and so its threads, alive in a cycle.


@contextmanager
def alone() -> Iterator[None]:
    """Work as a single process, for instance on a fold of one's own."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def gather(work: Callable[[], T]) -> list[T]:
    """Every process works and gets all the results, by rank. One's error is raised in all."""
    if world_size() == 1:
        return [work()]
    try:
        with alone():
            outcome: Any = work()
    except SlicewiseError as error:
        outcome = error
    except Exception as error:  # The others would wait for ever.
        logging.getLogger(__name__).exception("Process %d failed.", rank())
        outcome = SlicewiseError(f"{type(error).__name__}: {error}")
    outcomes: list[Any] = [None] * world_size()
    dist.all_gather_object(outcomes, outcome)
    for outcome in outcomes:
        if isinstance(outcome, SlicewiseError):
            raise outcome
    return outcomes


def on_rank_zero(work: Callable[[], T]) -> T:
    """The first process works, and all get its result."""
    leads = rank() == 0
    results: list[Any] = gather(lambda: work() if leads else None)
    return results[0]
