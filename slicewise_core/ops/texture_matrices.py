"""Texture matrices of a region, as the Image Biomarker Standardisation Initiative defines them.

Each function takes int16 (N, H, W) grey levels, 1 to `levels` in the region and 0 outside it,
and returns float64 counts whose row i stands for level i + 1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from slicewise_core.ops.components import find_components, frame

DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))
_NEIGHBOURS = (*DIRECTIONS, *((-down, -right) for down, right in DIRECTIONS))


def histogram(index: Tensor, bins: int, weights: Tensor | None = None) -> Tensor:
    """Count the values 0 to `bins` − 1 along the last dimension, without waiting for the device."""
    if weights is None:
        weights = torch.ones((), dtype=torch.int32, device=index.device).expand(index.shape)
    return weights.new_zeros(*index.shape[:-1], bins).scatter_add_(-1, index.long(), weights)


def cooccurrence_matrices(grey: Tensor, levels: int) -> Tensor:
    """Symmetric counts of neighbouring pairs in each direction: (N, 4, levels, levels)."""
    side = levels + 1
    framed, row = frame(grey), grey.to(_index_type(side**2)) * side
    pairs = [histogram((row + _shifted(framed, *step)).flatten(1), side**2) for step in DIRECTIONS]
    counts = torch.stack(pairs, 1).unflatten(2, (side, side))[..., 1:, 1:]
    return (counts + counts.mT).double()


def run_length_matrices(grey: Tensor, levels: int) -> Tensor:
    """Counts of runs in each direction, column j for length j + 1: (N, 4, levels, longest run)."""
    framed, longest = frame(grey), max(grey.shape[1:])
    line = framed.flatten()
    ahead = [
        _equal_ahead(line, down * framed.shape[-1] + right, longest) for down, right in DIRECTIONS
    ]
    width = int(torch.stack([counts.amax() for counts in ahead]).amax()) + 2
    row = line.to(_index_type((levels + 1) * width)) * width
    cells = [(row + counts.to(row.dtype)).view(len(grey), -1) for counts in ahead]
    pixels = torch.stack([histogram(index, (levels + 1) * width) for index in cells], 1)
    # Each run longer than j has exactly one pixel with j more ahead of it.
    return -pixels.unflatten(2, (-1, width))[:, :, 1:].diff().double()


def size_zone_matrix(grey: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """Counts of 8-connected zones, with a column only for each size that occurs in the plane.

    Returns:
        The (N, levels, columns) counts and the (N, columns) sizes. Spare columns have size 1.
    """
    count, span = len(grey), grey[0].numel() + 1
    zones = find_components(grey)
    kinds, kind_of_zone = torch.unique(zones.plane * span + zones.area, return_inverse=True)
    plane = kinds // span
    column = torch.arange(len(kinds), device=grey.device) - torch.searchsorted(plane, plane)
    width = int(F.pad(column, (1, 0)).max()) + 1
    sizes = kinds.new_ones(count * width).scatter_(0, plane * width + column, kinds % span)
    cells = (zones.plane * levels + zones.value - 1) * width + column.gather(0, kind_of_zone)
    counts = histogram(cells, count * levels * width)
    return counts.view(count, levels, width).double(), sizes.view(count, width).double()


def dependence_matrix(grey: Tensor, levels: int) -> Tensor:
    """Counts of pixels, column j for j neighbours of the same level: (N, levels, 9)."""
    framed, cells = frame(grey), grey * 9 + 8
    for step in _NEIGHBOURS:
        cells -= (_shifted(framed, *step) ^ grey).sign_()
    return histogram(cells.flatten(1), (levels + 1) * 9).view(len(grey), -1, 9)[:, 1:].double()


def tone_differences(grey: Tensor, levels: int) -> Tensor:
    """Per level, the summed distance of its pixels from their neighbours' mean: (N, levels)."""
    total, neighbours = _sum_of_neighbours(grey), _sum_of_neighbours(grey.sign())
    distance = (grey * neighbours - total).abs_().double().div_(neighbours.clamp_(min=1))
    return histogram(grey.flatten(1), levels + 1, distance.flatten(1))[:, 1:]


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


def _shifted(framed: Tensor, down: int, right: int) -> Tensor:
    height, width = framed.shape[-2:]
    return framed[:, 1 + down : height - 1 + down, 1 + right : width - 1 + right]


def _sum_of_neighbours(planes: Tensor) -> Tensor:
    framed = frame(planes)
    rows = framed[:, :-2] + framed[:, 1:-1] + framed[:, 2:]
    return rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] - planes
