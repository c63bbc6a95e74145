"""The steps in which a CPU and a GPU want opposite things. The results are the same.

A CPU is quickest on as little data as will do. A GPU is quickest when it gets few calls, and is
never asked for a size, since the host must then wait for all that it has queued.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def in_pieces(
    work: Callable[[Tensor], Sequence[Tensor]], batch: Tensor, elements: int
) -> Sequence[Tensor]:
    """Return `work(batch)`, which must treat each row on its own.

    A CPU takes pieces that stay in its cache. A GPU and an exported graph get the batch whole.

    Args:
        work: Maps rows to tensors that have as many rows.
        batch: The rows.
        elements: About how many of the batch's elements each CPU thread gets at once.

    >>> in_pieces(lambda rows: [rows + 1], torch.arange(5), 2)[0].tolist()
    [1, 2, 3, 4, 5]
    """
    if not batch.is_cpu or torch.compiler.is_exporting():
        return work(batch)
    count = min(round(batch.numel() / (elements * torch.get_num_threads())), len(batch))
    if count < 2:
        return work(batch)
    return [torch.cat(parts) for parts in zip(*map(work, batch.tensor_split(count)), strict=True)]


def size_for(needed: Tensor, bound: int) -> int:
    """A size that is at least the greatest of `needed`, which is known not to pass `bound`."""
    return int(needed.max()) if needed.is_cpu else bound


def positions_to_visit(wanted: Tensor) -> Tensor:
    """The positions of the set elements of a boolean vector, and on a GPU all others too."""
    if wanted.is_cpu:
        return wanted.nonzero()[:, 0]
    return torch.arange(len(wanted), device=wanted.device)


def add_integers(totals: Tensor, index: Tensor, amounts: Tensor) -> Tensor:
    """`totals.scatter_add_` along the last axis, for integers.

    Their sum does not depend on their order, but in deterministic mode a GPU would sort them.
    """
    if totals.is_cpu or not (mode := torch.get_deterministic_debug_mode()):
        return totals.scatter_add_(-1, index, amounts)
    torch.set_deterministic_debug_mode(0)
    try:
        return totals.scatter_add_(-1, index, amounts)
    finally:
        torch.set_deterministic_debug_mode(mode)
