"""Nearest-neighbour search over textures, under any flip, a block of rows at a time."""

import torch
from torch import Tensor

_PAIRS_PER_BLOCK = 2**20
_MIN_ROWS_PER_BLOCK = 128  # fewer would leave the matrix product waiting for memory


def nearest(query: Tensor, reference: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the distances and rows, (Q, count), of each query's nearest references.

    Both are (N, H, W) unit vectors with even sides. The distance is one minus the dot product
    under the best of the four flips. Memory grows with N, not with its square.
    """
    count = min(count, len(reference))
    rows_per_block = max(_PAIRS_PER_BLOCK // len(reference), _MIN_ROWS_PER_BLOCK)
    reference_parts = _symmetry_parts(reference).mT
    distances = query.new_empty(len(query), count)
    rows = torch.empty_like(distances, dtype=torch.int64)
    for start in range(0, len(query), rows_per_block):
        block = slice(start, start + rows_per_block)
        even, odd_in_x, odd_in_y, odd = _symmetry_parts(query[block]) @ reference_parts
        upright_or_turned = (odd_in_x + odd_in_y).abs_().add_(even).add_(odd)
        mirrored = odd_in_x.sub_(odd_in_y).abs_().add_(even).sub_(odd)
        best = torch.maximum(upright_or_turned, mirrored).topk(count, dim=1)
        distances[block], rows[block] = (1 - best.values).clamp(min=0), best.indices
    return distances, rows


def _symmetry_parts(images: Tensor) -> Tensor:
    """Split into the four parts that a flip at most negates, so four flips cost one product."""
    top, bottom = images.chunk(2, dim=1)
    parts = []
    for half in (top + bottom.flip(1), top - bottom.flip(1)):
        left, right = half.chunk(2, dim=2)
        parts += [left + right.flip(2), left - right.flip(2)]
    return torch.stack(parts).flatten(2) / 2
