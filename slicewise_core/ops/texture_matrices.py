"""Texture matrices of a region, as the Image Biomarker Standardisation Initiative defines them.

Each function takes int16 grey levels, 1 to `levels` in the region and 0 outside it, as (N, H, W)
planes or (N, D, H, W) volumes. It returns float64 counts whose row i stands for level i + 1.
"""

import math
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from slicewise_core.ops.components import find_runs, flat_offset, frame
from slicewise_core.ops.moments import count_values
from slicewise_core.ops.per_device import positions_to_visit, size_for


def directions(dims: int) -> list[tuple[int, ...]]:
    """The steps to a neighbour, one of each opposite pair: 4 in a plane, and 13 in a volume."""
    return [step for step in product((-1, 0, 1), repeat=dims) if step > (0,) * dims]


def cooccurrence_matrices(grey: Tensor, levels: int) -> Tensor:
    """Symmetric counts of neighbouring pairs in each direction: (N, directions, G, G)."""
    side = levels + 1
    framed, row = frame(grey), grey.to(_index_type(side**2)) * side
    steps = directions(grey.ndim - 1)
    pairs = [count_values((row + _shifted(framed, step)).flatten(1), side**2) for step in steps]
    counts = torch.stack(pairs, 1).unflatten(2, (side, side))[..., 1:, 1:]
    return (counts + counts.mT).double()


def run_length_matrices(grey: Tensor, levels: int) -> Tensor:
    """Counts of runs, column j for length j + 1: (N, directions, levels, lengths)."""
    framed = frame(grey)
    line, ahead = framed.flatten(), []
    for step in directions(grey.ndim - 1):
        longest = min(side for side, moves in zip(grey.shape[1:], step, strict=True) if moves)
        ahead.append(_equal_ahead(line, flat_offset(framed, step), longest))
    farthest = torch.stack([counts.amax().int() for counts in ahead])
    width = size_for(farthest, max(grey.shape[1:]) - 1) + 2
    row = line.to(_index_type((levels + 1) * width)) * width
    cells = [(row + counts.to(row.dtype)).view(len(grey), -1) for counts in ahead]
    pixels = torch.stack([count_values(index, (levels + 1) * width) for index in cells], 1)
    # Each run longer than j has exactly one pixel with j more ahead of it.
    return -pixels.unflatten(2, (-1, width))[:, :, 1:].diff().double()


def size_zone_matrix(grey: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """Counts of zones, joined at corners too, with a column only for each size that occurs.

    Returns:
        The (N, levels, columns) counts and the (N, columns) sizes. Spare columns have size 1.
    """
    count, span = len(grey), grey[0].numel() + 1
    runs = find_runs(grey)
    firsts = positions_to_visit(runs.is_first)
    area = (runs.areas() * runs.is_first).gather(0, firsts)  # 0 where the run starts no zone.
    keys, order = (runs.plane(firsts) * span + area).sort()
    level = runs.value.gather(0, firsts.gather(0, order)).clamp(min=1)
    plane, area = keys // span, keys % span
    is_new = ((keys.diff(prepend=keys[:1] - 1) > 0) & (area > 0)).long()
    kinds = count_values(plane, count, is_new)
    column = (is_new.cumsum(0) - 1 - (kinds.cumsum(0) - kinds).gather(0, plane)).clamp_(min=0)
    # Zones of k different sizes cover at least k (k + 1) / 2 pixels.
    width = max(size_for(kinds, math.isqrt(2 * span)), 1)
    sizes = count_values(plane * width + column, count * width, area * is_new).clamp_(min=1)
    cells = (plane * levels + level - 1) * width + column
    counts = count_values(cells, count * levels * width, area.sign())
    return counts.view(count, levels, width).double(), sizes.view(count, width).double()


def dependence_matrix(grey: Tensor, levels: int) -> Tensor:
    """Counts of pixels, column j for j neighbours of the same level: (N, levels, 9 or 27)."""
    dims = grey.ndim - 1
    width = 3**dims
    framed, cells = frame(grey), grey * width + (width - 1)
    for step in filter(any, product((-1, 0, 1), repeat=dims)):
        cells -= (_shifted(framed, step) ^ grey).sign_()
    counts = count_values(cells.flatten(1), (levels + 1) * width)
    return counts.view(len(grey), -1, width)[:, 1:].double()


def tone_differences(grey: Tensor, levels: int) -> Tensor:
    """Per level, the summed distance of its pixels from their neighbours' mean: (N, levels)."""
    total, neighbours = _sum_of_neighbours(grey), _sum_of_neighbours(grey.sign())
    # Each number of neighbours has a column, so that whole numbers are summed and then divided.
    width = 3 ** (grey.ndim - 1)
    cells, distance = grey * width + neighbours, (grey * neighbours - total).abs_().long()
    sums = count_values(cells.flatten(1), (levels + 1) * width, distance.flatten(1))
    divisor = torch.arange(width, device=grey.device).clamp(min=1)
    return (sums.view(len(grey), -1, width)[:, 1:].double() / divisor).sum(2)


def _index_type(count: int) -> torch.dtype:
    """Narrow integers are faster, since more of them fit in a cache line and a register."""
    return torch.int16 if count < 2**15 else torch.int32


def _equal_ahead(line: Tensor, step: int, longest: int) -> Tensor:
    """For each non-zero element, how many equal ones follow it at intervals of `step`."""
    unbroken = torch.zeros_like(line, dtype=torch.uint8 if longest <= 256 else _index_type(longest))
    unbroken[:-step] = line[:-step].sign() & ~(line[:-step] ^ line[step:]).sign_()
    ahead = unbroken.clone()
    # Each pass doubles the distance that has been looked at.
    for doubling in range(max(longest - 2, 0).bit_length()):
        shift = step << doubling
        ahead[:-shift].add_(unbroken[:-shift] * ahead[shift:])
        unbroken[:-shift] = unbroken[:-shift] & unbroken[shift:]
    return ahead


def _shifted(framed: Tensor, step: Sequence[int]) -> Tensor:
    for axis, count in enumerate(step, 1):
        framed = framed.narrow(axis, 1 + count, framed.shape[axis] - 2)
    return framed


def _sum_of_neighbours(planes: Tensor) -> Tensor:
    total = frame(planes)
    for axis, side in enumerate(planes.shape[1:], 1):
        before, own, after = (total.narrow(axis, start, side) for start in range(3))
        total = before + own + after
    return total - planes
