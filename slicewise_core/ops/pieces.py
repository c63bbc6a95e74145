"""Working through a batch in pieces that stay in the processor's cache."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def in_pieces(
    work: Callable[[Tensor], Sequence[Tensor]], batch: Tensor, elements: int
) -> Sequence[Tensor]:
    """Return `work(batch)`, which must treat each row on its own.

    A GPU, which is slowed by the number of calls, and an exported graph get the batch whole.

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
