"""Measures of the outline of boolean (N, H, W) masks.

The outline is that of marching squares: it runs through the midpoints of the pixels' edges.
A `spacing` is the (N, 2) distance between rows and between columns.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_FAR = 2**24
_BLOCK = 16  # Rows whose slopes to all later rows are held at once.


def extents(masks: Tensor) -> tuple[Tensor, Tensor]:
    """The first and last set column of each row. In an empty row, first lies far beyond last."""
    width = masks.shape[-1]
    count = torch.arange(1, width + 1, dtype=torch.int32, device=masks.device)
    after, before = (masks * count).amax(-1), (masks * count.flip(0)).amax(-1)
    return (width - before).where(after > 0, _FAR), (after - 1).where(after > 0, -_FAR)


def area_and_perimeter(masks: Tensor, spacing: Tensor) -> tuple[Tensor, Tensor]:
    """The area inside the outline, and its length. Pixels that meet at a corner stay apart."""
    padded = F.pad(masks.to(torch.uint8), (1, 1, 1, 1))
    falling = padded[:, :-1, :-1] + padded[:, 1:, 1:]
    corners = falling + padded[:, :-1, 1:] + padded[:, 1:, :-1]
    one, two, three, four = ((corners == n).sum((1, 2)).double() for n in (1, 2, 3, 4))
    crossed = ((corners == 2) & (falling != 1)).sum((1, 2))
    straight, tips = two - crossed, one + 2 * crossed
    level = ((corners == 2) & (padded[:, :-1, :-1] == padded[:, :-1, 1:])).sum((1, 2))
    down, across = spacing.unbind(1)
    area = (four + (7 * three + 4 * straight + tips) / 8) * down * across
    slanted = (tips + three) * torch.hypot(down, across) / 2
    return area, level * across + (straight - level) * down + slanted


def diameter(masks: Tensor, spacing: Tensor) -> Tensor:
    """The greatest distance between two points of the outline; 0 for an empty mask."""
    if masks.shape[1] > masks.shape[2]:
        masks, spacing = masks.mT, spacing.flip(1)
    return widest_span(*_half_pixel_extents(masks), spacing / 2)


def widest_span(left: Tensor, right: Tensor, spacing: Tensor) -> Tensor:
    """The greatest distance within each plane's points, given the (N, H) `extents` of its rows."""
    y = torch.arange(left.shape[1], device=left.device) * spacing[:, :1]
    # Expanded, (right - left)² + (y - y')² for all pairs of rows is one matrix product.
    filled = (left <= right)[..., None]
    a, b = (torch.stack([x * spacing[:, 1:], y], 2) for x in (right, left))
    ones = torch.ones_like(a[..., :1])
    a = torch.cat([-2 * a, a.square().sum(2, keepdim=True), ones], 2) * filled
    b = torch.cat([b, ones, b.square().sum(2, keepdim=True)], 2) * filled
    return (a @ b.mT).amax((1, 2)).clamp(min=0).sqrt()


def solidity(masks: Tensor) -> Tensor:
    """The share of the pixels in the outline's convex hull that are set; 0 for an empty mask.

    >>> solidity(torch.tensor([[[1, 0, 1], [1, 1, 1]]]).bool()).item()
    0.8333333333333334
    """
    left, right = _half_pixel_extents(masks)
    # The margin keeps a pixel whose centre lies exactly on the hull.
    first, minus_last = (
        (_convex_envelope(side)[:, 1::2] / 2 - 1e-6).ceil() for side in (left, -right)
    )
    hull = (1 - minus_last - first).clamp(min=0).sum(1)
    return masks.sum((1, 2)) / hull.clamp(min=1)


def _half_pixel_extents(masks: Tensor) -> tuple[Tensor, Tensor]:
    """The outline's ends on every half row, in half pixels."""
    if masks.shape[1] > masks.shape[2]:
        masks = masks.mT  # The callers compare all pairs of rows, so take the shorter side.
    first, last = extents(masks)
    sides = []
    for side in (2 * first, -2 * last):
        padded = F.pad(side, (1, 1), value=2 * _FAR)
        between = padded[:, :-1].minimum(padded[:, 1:])
        sides.append(torch.stack([between, padded[:, 1:] - 1], 2).flatten(1)[:, :-1].double())
    return sides[0], -sides[1]


def _convex_envelope(x: Tensor) -> Tensor:
    """The greatest convex function that lies nowhere above the rows of `x`."""
    y = torch.arange(x.shape[1], device=x.device, dtype=x.dtype)
    least = []
    for start in range(0, len(y) - 1, _BLOCK):
        origins, later = slice(start, min(start + _BLOCK, len(y) - 1)), slice(start + 1, None)
        ahead = y[later] - y[origins, None]
        slopes = (x[:, None, later] - x[:, origins, None]).div_(ahead.clamp(min=1))
        least.append(slopes.add_(torch.where(ahead > 0, 0.0, math.inf).double()).amin(2))
    # From a vertex the least slope ahead is the envelope's; from any other point it is smaller.
    steps = torch.cat(least, 1).cummax(1).values
    before = F.pad(steps, (1, 0), value=-math.inf)
    is_vertex = F.pad(steps, (0, 1), value=math.inf) > before
    vertex = (is_vertex * torch.arange(len(y), device=x.device)).cummax(1).values
    return x.gather(1, vertex) + F.pad(steps, (0, 1)) * (y - vertex)
