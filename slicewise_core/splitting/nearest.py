"""Nearest-neighbour search over textures, under any flip, a block of rows at a time."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

_PAIRS_PER_BLOCK = 2**19
_MIN_ROWS_PER_BLOCK = 128  # fewer would leave the matrix product waiting for memory


def nearest(
    query: Sequence[Tensor], reference: Sequence[Tensor], count: int
) -> tuple[Tensor, Tensor]:
    """Return the distances and rows, (Q, count), of each query's nearest references.

    Each side is one or more views of its images: (N, H, W) unit vectors with even sides. The
    distance is one minus the dot product under the best flip, in the view that agrees least.
    Memory grows with N, not with its square.
    """
    queries, references = len(query[0]), len(reference[0])
    count = min(count, references)
    rows_per_block = max(_PAIRS_PER_BLOCK // references, _MIN_ROWS_PER_BLOCK)
    reference_parts = [_symmetry_parts(view).mT for view in reference]
    distances = query[0].new_empty(queries, count)
    rows = torch.empty_like(distances, dtype=torch.int64)
    for start in range(0, queries, rows_per_block):
        block = slice(start, start + rows_per_block)
        per_view = (
            _best_flip(_symmetry_parts(view[block]) @ parts)
            for view, parts in zip(query, reference_parts, strict=True)
        )
        best = reduce(torch.minimum, per_view).topk(count, dim=1)
        distances[block], rows[block] = (1 - best.values).clamp(min=0), best.indices
    return distances, rows


def _best_flip(products: Tensor) -> Tensor:
    even, odd_in_x, odd_in_y, odd = products.unbind()
    upright_or_turned = (odd_in_x + odd_in_y).abs_().add_(odd)
    mirrored = odd_in_x.sub_(odd_in_y).abs_().sub_(odd)
    return torch.maximum(upright_or_turned, mirrored).add_(even)


def _symmetry_parts(images: Tensor) -> Tensor:
    """Split into the four parts that a flip at most negates, so four flips cost one product."""
    top, bottom = images.chunk(2, dim=1)
    parts = []
    for half in (top + bottom.flip(1), top - bottom.flip(1)):
        left, right = half.chunk(2, dim=2)
        parts += [left + right.flip(2), left - right.flip(2)]
    return torch.stack(parts).flatten(2) / 2
