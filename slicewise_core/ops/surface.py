"""Measures of the surface of boolean (N, D, H, W) masks.

The surface is that of marching cubes: its vertices lie midway between a set and an unset voxel.
A `spacing` is the (N, 3) distance between voxels along each axis.
"""

from functools import cache
from itertools import combinations, product

import torch
import torch.nn.functional as F
from torch import Tensor

from slicewise_core.ops.components import frame
from slicewise_core.ops.moments import count_values
from slicewise_core.ops.outline import extents, widest_span
from slicewise_core.ops.per_device import positions_to_visit

_CORNERS = list(product((0, 1), repeat=3))
# Cubes 1 to 127, where bit i says that corner i is set. A digit is one of the cube's 12 edges, and
# three make a triangle. The cuts are those that give PyRadiomics' area and volume for each cube.
_TRIANGLES = """
    021 034 132342 165 025265 034165 264654534 357 021357 054574 152572742 163673 023267273
    014164674 264674 289 081891 034289 139349489 165289 085895965 034165289 345485895965 289357
    081891357 054574289 159574549489 163673289 083893963673 014164674289 486896467 4a8 0214a8
    0383a8 13a1a2a82 1654a8 0252654a8 0383a8165 2686585383a8 3574a8 0213574a8 0585787a8
    1525727a2a82 1636734a8 0232672734a8 0181671787a8 2672787a8 2494a9 0414a1a91 0323a9392 1393a9
    1652494a9 0454a9495965 0323a9392165 3a9395965 2494a9357 0414a1a91357 0525727a2a92 15a57a1a9
    1636732494a9 04a0a9096067073 01606707a0a9092 6797a9 69b 02b29b0b1b61 03469b 13b34b42b29b1b6
    1959b5 02b29b0b5 0141949b4b54534 2949b5954534 3595693979b7 0232939b3b73156 0595690949b7974
    1562979b7274 1939b3b73 0232939b3b73 01419b1b4b74 2979b7274 2868b6 08b0b1b61 03234838b3b6362
    1363464868b6 1252858b5 0858b5 0123454858b5 3454858b5 2838b3b73236356 08b0b3b73156 0525624878b7
    1564878b7 12328b2b3b73 08b0b3b73 0124878b7 4878b7 4a6ab6468698 0414a1ab1b61298 0363a6ab6068698
    13a1a6ab6298 1949841454ab4b5 04b4ab0b5298 0181983a5ab5 2983a5ab5 3545646949847ab 0431562987ab
    0585686987ab 1562987ab 1939838437ab 0432987ab 0181987ab 2987ab 2464a6ab6 0414a1ab1b61
    0323ab3b2b62 13a1a6ab6 12524a2a5ab5 04b4ab0b5 0123a5ab5 3a5ab5 2464363567ab 0431567ab 0525627ab
    1567ab 1232437ab 0437ab 0127ab 7ab
""".split()  # noqa: SIM905
_MOST_TRIANGLES = 5
_DISTANCES_AT_ONCE = 2**22


def volume_and_area(masks: Tensor, spacing: Tensor) -> tuple[Tensor, Tensor]:
    """The volume inside the surface, and its area.

    As in PyRadiomics, the volume is a sum of cones from one voxel before the array's corner. That
    point matters only where voxels meet at an edge, and leave a gap in the surface.
    """
    cubes = frame(masks.view(torch.uint8))
    for axis, weight in ((3, 2), (2, 4), (1, 16)):
        side = cubes.shape[axis] - 1
        cubes = cubes.narrow(axis, 0, side) + cubes.narrow(axis, 1, side) * weight
    normals, cones = (table.to(masks.device, non_blocking=True) for table in _cube_tables())
    volume = cones.new_zeros(len(masks))
    for axis in range(3):
        layers = count_values(cubes.movedim(axis + 1, 1).flatten(2), 256).double()
        position = torch.arange(layers.shape[1], dtype=torch.float64, device=masks.device)
        volume += position @ layers @ normals[..., axis].sum(1) / 3
    counts, voxel = layers.sum(1), spacing.prod(1)
    areas = (normals * (voxel[:, None] / spacing)[:, None, None]).norm(dim=3).sum(2)
    return (volume + counts @ cones) * voxel, (counts * areas).sum(1)


def diameters(masks: Tensor, spacing: Tensor) -> Tensor:
    """The greatest distances between vertices: in a plane across each axis, then in space: (N, 4).

    The number of vertices depends on the data, so this waits for the device.
    """
    vertices, spacing = _vertices(masks), spacing / 2
    outermost, spans = vertices.clone(), []
    for across, down, along in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
        order = 0, across + 1, down + 1, along + 1
        first, last = extents(vertices.permute(order))
        steps = torch.stack([spacing[:, down], spacing[:, along]], 1)
        steps = steps.repeat_interleave(first.shape[1], 0)
        in_planes = widest_span(first.flatten(0, 1), last.flatten(0, 1), steps)
        spans.append(in_planes.view(len(masks), -1).amax(1))
        # A vertex that lies between two others is no end of the longest line.
        at = torch.arange(vertices.shape[along + 1], dtype=first.dtype, device=masks.device)
        outermost.permute(order).logical_and_((at == first[..., None]) | (at == last[..., None]))
    points = outermost.nonzero()[:, 1:].split(outermost.count_nonzero((1, 2, 3)).tolist())
    in_space = [_longest(own * step) for own, step in zip(points, spacing, strict=True)]
    return torch.stack([*spans, torch.stack(in_space)], 1)


@cache
def _cube_tables() -> tuple[Tensor, Tensor]:
    """For each cube, its triangles' normals, as long as their areas, and its cones' volume."""
    corners = torch.tensor(_CORNERS, dtype=torch.float64, device="cpu")
    edges = [(a, b) for a, b in combinations(range(8), 2) if (a ^ b).bit_count() == 1]
    midpoints = torch.stack([corners[a] + corners[b] for a, b in edges]) / 2
    padded = (cube.ljust(3 * _MOST_TRIANGLES, "0") for cube in ["", *_TRIANGLES])
    digits = [int(digit, 16) for cube in padded for digit in cube]
    a, b, c = midpoints[digits].view(128, _MOST_TRIANGLES, 3, 3).unbind(2)
    normals = torch.linalg.cross(b - a, c - a) / 2
    cones = (a * normals).sum((1, 2)) / 3
    # A cube's complement has the same triangles, facing the other way.
    return torch.cat([normals, -normals.flip(0)]), torch.cat([cones, -cones.flip(0)])


def _vertices(masks: Tensor) -> Tensor:
    """Mark the vertices on a grid of half voxels, where the voxels lie at odd positions."""
    vertices = masks.new_zeros(len(masks), *(2 * side + 1 for side in masks.shape[1:]))
    for axis in range(3):
        places = (slice(0 if other == axis else 1, None, 2) for other in range(3))
        vertices[:, *places] = F.pad(masks, (0, 0) * (2 - axis) + (1, 1)).diff(dim=axis + 1)
    return vertices


def _longest(points: Tensor) -> Tensor:
    if not len(points):
        return points.new_zeros(())
    # Nor is a point too near the middle to beat the longest line from the farthest point.
    radii = (points - (points.amin(0) + points.amax(0)) / 2).norm(dim=1)
    known = (points - points[radii.argmax(keepdim=True, dim=0)]).norm(dim=1).amax()
    points = points[positions_to_visit(radii + radii.amax() >= 0.999 * known)]
    blocks = points.split(max(_DISTANCES_AT_ONCE // len(points), 1))
    return torch.stack([torch.cdist(block, points).amax() for block in blocks]).amax()
