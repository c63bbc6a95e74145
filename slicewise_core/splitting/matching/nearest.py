"""Nearest-neighbour search: exact in a set of usual size, and within cells in a large one."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

Rows = Tensor | slice
Similarity = Callable[[Rows, Rows], Tensor]

_PAIRS_PER_BLOCK = 2**19
_MIN_ROWS_PER_BLOCK = 128  # fewer would leave the matrix product waiting for memory
_MOST_EXACT_PAIRS = 10_000**2
_CELLS_SEARCHED = 16


def nearest(views: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """Return the distances and rows, (N, count), of each image's nearest, itself included.

    Args:
        views: One or more forms of the images, as (N, H, W) unit vectors with even sides. The
            distance is one minus the dot product under the best flip, in the view that agrees
            least.
        count: How many to return.
    """
    parts = [_symmetry_parts(view) for view in views]

    def similarity(rows: Rows, columns: Rows) -> Tensor:
        products = (part[:, rows] @ part[:, columns].mT for part in parts)
        return reduce(torch.minimum, map(_best_flip, products))

    values, rows = _search(similarity, similarity, len(views[0]), count, views[0].device)
    return (1 - values).clamp(min=0), rows


def nearest_outside(vectors: Tensor, owners: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the dot products and rows, (N, count), of each vector's nearest of another owner.

    Where there are too few, the remaining products are minus infinity.
    """

    def similarity(rows: Rows, columns: Rows) -> Tensor:
        return vectors[rows] @ vectors[columns].T

    def outside(rows: Rows, columns: Rows) -> Tensor:
        return similarity(rows, columns).masked_fill_(
            owners[rows, None] == owners[columns], -torch.inf
        )

    return _search(similarity, outside, len(vectors), count, vectors.device)


def _search(
    similarity: Similarity, ranking: Similarity, size: int, count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return each row's top values of `ranking`. `similarity` decides where to look for them."""
    everything, count = torch.arange(size, device=device), min(count, size)
    if size**2 <= _MOST_EXACT_PAIRS:
        return _top(ranking, everything, slice(None), size, count)

    # About √N rows each head a cell of the rows that are nearest to it. A row is compared with
    # the members of its nearest cells only, so time grows with N√N.
    heads = everything[:: math.isqrt(size)]
    cells = _top(similarity, everything, heads, len(heads), min(_CELLS_SEARCHED, len(heads)))[1]
    values = torch.full((size, count), -torch.inf, device=device)
    rows = everything[:, None].repeat(1, count)
    for cell in range(len(heads)):
        members, asking = everything[cells[:, 0] == cell], everything[(cells == cell).any(dim=1)]
        if len(members):
            found, places = _top(ranking, asking, members, len(members), min(count, len(members)))
            values[asking], best = torch.cat([values[asking], found], dim=1).topk(count, dim=1)
            rows[asking] = torch.cat([rows[asking], members[places]], dim=1).gather(1, best)
    return values, rows


def _top(
    similarity: Similarity, rows: Tensor, columns: Rows, width: int, count: int
) -> tuple[Tensor, Tensor]:
    """Work through `rows` in blocks, so that memory grows with N and not with its square."""
    values = torch.empty(len(rows), count, device=rows.device)
    places = torch.empty_like(values, dtype=torch.int64)
    step = max(_PAIRS_PER_BLOCK // max(width, 256), _MIN_ROWS_PER_BLOCK)
    for start in range(0, len(rows), step):
        block = slice(start, start + step)
        values[block], places[block] = similarity(rows[block], columns).topk(count, dim=1)
    return values, places


def _best_flip(products: Tensor) -> Tensor:
    even, odd_in_x, odd_in_y, odd = products.unbind()
    upright_or_turned = (odd_in_x + odd_in_y).abs_().add_(odd)
    mirrored = odd_in_x.sub_(odd_in_y).abs_().sub_(odd)
    return torch.maximum(upright_or_turned, mirrored).add_(even)


def _symmetry_parts(images: Tensor) -> Tensor:
    """Split into the four parts that a flip at most negates, so four flips cost one product."""
    top, bottom = images.chunk(2, dim=1)
    parts = images.new_empty(4, len(images), images.shape[1] * images.shape[2] // 4)
    for number, sign in enumerate((1, -1)):
        left, right = top.add(bottom.flip(1), alpha=sign).div_(2).chunk(2, dim=2)
        parts[2 * number] = (left + right.flip(2)).flatten(1)
        parts[2 * number + 1] = (left - right.flip(2)).flatten(1)
    return parts
