"""Exact percentiles of masked rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from slicewise_core.ops.moments import count_values

_CELLS = 1024


def masked_percentiles(values: Tensor, mask: Tensor, percents: Sequence[float]) -> Tensor:
    """Percentiles of the masked values of finite (N, P) rows, interpolated as NumPy does.

    Returns:
        (N, len(percents)); 0 for a row whose mask is empty.
    """
    size = mask.view(torch.uint8).sum(1, keepdim=True, dtype=torch.int32)
    position = torch.cat([(size - 1).clamp(min=0).double() * (p / 100) for p in percents], 1)
    ranks = torch.cat([position.floor(), position.ceil()], 1).long()
    if values.is_cpu:
        ranked = _select(values, mask, ranks)
    else:  # Sorting is quick there, and the size of a selection would have to be waited for.
        ranked = values.where(mask, torch.inf).sort().values.gather(1, ranks)
    below, above = ranked.chunk(2, 1)
    return below.lerp(above, position.frac().to(values.dtype)).where(size > 0, 0)


def _select(values: Tensor, mask: Tensor, ranks: Tensor) -> Tensor:
    """The masked values at `ranks`. Only the cells of a histogram that hold them are sorted."""
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    scale = (_CELLS - 1) / (high - low).where(high > low, 1)
    # Values outside the mask go to one more cell, after the last.
    cells = (values - low).mul_(scale).short()
    cells = cells.sub_(_CELLS).mul_(mask.view(torch.uint8)).add_(_CELLS).long()
    counts = count_values(cells, _CELLS + 1)
    ends = counts.cumsum(1)

    wanted = torch.searchsorted(ends, ranks, right=True)
    keep = torch.zeros_like(counts, dtype=torch.bool).scatter_(1, wanted, True)
    kept = keep.gather(1, cells).flatten().nonzero()[:, 0]
    ordered, order = values.flatten().gather(0, kept).sort()
    ordered = ordered[(kept // values.shape[1])[order].argsort(stable=True)]

    kept_ends = (counts * keep).flatten().cumsum(0).view_as(ends)
    return ordered[ranks + (kept_ends - ends).gather(1, wanted)]
