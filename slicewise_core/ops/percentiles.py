"""Exact percentiles of masked rows, without sorting whole rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from slicewise_core.ops.texture_matrices import histogram

_CELLS = 1024


def masked_percentiles(values: Tensor, mask: Tensor, percents: Sequence[float]) -> Tensor:
    """Percentiles of the masked values of finite (N, P) rows, interpolated as NumPy does.

    A histogram shows which cells hold the wanted ranks, and only those cells are sorted.

    Returns:
        (N, len(percents)); 0 for a row whose mask is empty.
    """
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    scale = (_CELLS - 1) / (high - low).where(high > low, 1)
    # Values outside the mask go to one more cell, after the last.
    cells = (values - low).mul_(scale).short()
    cells = cells.sub_(_CELLS).mul_(mask.view(torch.uint8)).add_(_CELLS).long()
    counts = histogram(cells, _CELLS + 1)
    ends = counts.cumsum(1)
    size = ends[:, _CELLS - 1 : _CELLS]

    position = torch.cat([(size - 1).clamp(min=0).double() * (p / 100) for p in percents], 1)
    ranks = torch.cat([position.floor(), position.ceil()], 1).long()
    wanted = torch.searchsorted(ends, ranks, right=True)
    keep = torch.zeros_like(counts, dtype=torch.bool).scatter_(1, wanted, True)
    kept = keep.gather(1, cells).flatten().nonzero()[:, 0]
    ordered, order = values.flatten().gather(0, kept).sort()
    ordered = ordered[(kept // values.shape[1])[order].argsort(stable=True)]

    kept_ends = (counts * keep).flatten().cumsum(0).view_as(ends)
    below, above = ordered[ranks + (kept_ends - ends).gather(1, wanted)].chunk(2, 1)
    return below.lerp(above, position.frac().to(values.dtype)).where(size > 0, 0)
