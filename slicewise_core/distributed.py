"""The processes of one run. With a single process, each function here is a plain call."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch.distributed as dist

from slicewise_core.errors import SlicewiseError

T = TypeVar("T")

_alone = ContextVar("alone", default=False)
_shares_errors = ContextVar("shares_errors", default=False)


def world_size() -> int:
    """Return how many processes work together."""
    joined = dist.is_available() and dist.is_initialized() and not _alone.get()
    return dist.get_world_size() if joined else 1


def rank() -> int:
    """Return this process's number among those that work together."""
    return dist.get_rank() if world_size() > 1 else 0


def alone() -> AbstractContextManager[None]:
    """Work as a single process, for instance on a fold of one's own."""
    return _switched_on(_alone)


def sharing_errors() -> AbstractContextManager[None]:
    """Have `gather` raise one process's error in all, so that they can go on together."""
    return _switched_on(_shares_errors)


@contextmanager
def _switched_on(switch: ContextVar[bool]) -> Iterator[None]:
    token = switch.set(True)
    try:
        yield
    finally:
        switch.reset(token)


def gather(work: Callable[[], T]) -> list[T]:
    """Run `work` alone in every process, and give each all the results, by rank."""
    if world_size() == 1:
        return [work()]
    try:
        with alone():
            outcome: Any = work()
    except Exception as error:
        if not _shares_errors.get():
            raise
        outcome = error
        if not isinstance(error, SlicewiseError):
            logging.getLogger(__name__).exception("Process %d failed.", rank())
            outcome = SlicewiseError(f"{type(error).__name__}: {error}")
    outcomes: list[Any] = [None] * world_size()
    dist.all_gather_object(outcomes, outcome)
    for outcome in outcomes:
        if isinstance(outcome, SlicewiseError):
            raise outcome
    return outcomes


def on_rank_zero(work: Callable[[], T]) -> T:
    """Run `work` in the first process, and give every process its result or its error."""
    leads = rank() == 0
    with sharing_errors():
        results: list[Any] = gather(lambda: work() if leads else None)
    return results[0]
