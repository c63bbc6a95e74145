"""Connected components, found by joining horizontal runs.

The number of runs depends on the data, so finding and joining them waits for the device three
times, or more in a maze.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slicewise_core.ops.moments import count_values
from slicewise_core.ops.per_device import positions_to_visit, size_for

# Rounds of joining that a GPU does before it is asked whether any edge is left.
_ROUNDS_UNASKED = 6


class Runs(NamedTuple):
    """The runs of equal values in a batch's framed and flattened planes, zeros included.

    Attributes:
        start: Where each run starts.
        length: Its number of pixels.
        value: The value that they share.
        root: The first run of its component.
        is_first: Whether it is that run, and not of zeros.
        plane_size: The number of pixels in a framed plane.
    """

    start: Tensor
    length: Tensor
    value: Tensor
    root: Tensor
    is_first: Tensor
    plane_size: int

    def areas(self) -> Tensor:
        """For each run, the number of pixels whose root it is."""
        return count_values(self.root, len(self.root), self.length)

    def plane(self, runs: Tensor) -> Tensor:
        return self.start.gather(0, runs) // self.plane_size


class Components(NamedTuple):
    """The components of a batch, numbered in the raster order of their first pixels.

    Attributes:
        plane: For each component, the index of the plane that holds it.
        value: For each component, the value that its pixels share.
        area: For each component, its number of pixels.
        run_component: For each run of the framed planes, its component; -1 for a run of zeros.
        run_length: For each run of the framed planes, its number of pixels.
    """

    plane: Tensor
    value: Tensor
    area: Tensor
    run_component: Tensor
    run_length: Tensor


def frame(planes: Tensor) -> Tensor:
    """Surround each plane or volume with zeros, so that flat offsets never join two rows."""
    return F.pad(planes, (1, 1) * (planes.ndim - 1))


def flat_offset(framed: Tensor, step: Sequence[int]) -> int:
    """How far a step along each axis of a plane or volume leads in the flattened batch."""
    return sum(count * framed.shape[axis:].numel() for axis, count in enumerate(step, 2))


def find_runs(planes: Tensor, *, diagonal: bool = True) -> Runs:
    """Join the runs of (N, H, W) or (N, D, H, W) arrays into sets of equal, non-zero values.

    Args:
        planes: Booleans or integers.
        diagonal: Whether elements that touch at an edge or a corner are connected.
    """
    framed = frame(planes)
    line = framed.flatten()
    is_start = F.pad(line[1:] != line[:-1], (1, 0), value=True)
    starts = is_start.nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_full((1,), len(line)))
    run_at = is_start.cumsum(0).sub_(1)
    values = line.gather(0, starts)
    filled = values != 0

    def matches(offset: int) -> Tensor:
        return (line.gather(0, (starts + offset).clamp_(0, len(line) - 1)) == values) & filled

    def edges(touches: Tensor, offset: Tensor | int) -> Tensor:
        runs = positions_to_visit(touches)  # One that touches nothing is joined to itself.
        return torch.stack([runs, run_at.gather(0, (starts + offset * touches).gather(0, runs))])

    # Of two runs that touch, the one that starts later touches the other with its first pixel.
    to_parent, links = torch.zeros_like(starts), []
    for row, stride in enumerate(_row_offsets(framed, diagonal)):
        above, below = matches(-stride), matches(stride - 1)
        step = above * stride
        if diagonal:
            step += (matches(-stride - 1) & ~above) * (stride + 1)
        else:
            below &= matches(stride)
        links.append(edges(below, stride - 1))
        if not row:
            to_parent = step
        else:  # A run has one parent, so its further neighbours become edges.
            links.append(edges((step > 0) & (to_parent > 0), -step))
            to_parent = to_parent.where(to_parent > 0, step)
    # A parent lies in an earlier row.
    trees = _roots(run_at.gather(0, starts - to_parent), framed.shape[1:-1].numel())
    root = _merge(trees, *torch.cat(links, 1))
    is_first = (root == torch.arange(len(root), device=root.device)) & filled
    return Runs(starts, lengths, values, root, is_first, framed.shape[1:].numel())


def find_components(planes: Tensor, *, diagonal: bool = True) -> Components:
    """Number the connected sets of equal, non-zero values. The arguments are `find_runs`'."""
    runs = find_runs(planes, diagonal=diagonal)
    first = runs.is_first.nonzero()[:, 0]
    number = (runs.is_first.cumsum(0) * runs.is_first).gather(0, runs.root)
    value, area = (each.gather(0, first) for each in (runs.value, runs.areas()))
    return Components(runs.plane(first), value, area, number - 1, runs.length)


def label_components(planes: Tensor, *, diagonal: bool = True) -> tuple[Tensor, Components]:
    """Give each pixel of planes or volumes its component's number, and -1 where it is zero.

    >>> label_components(torch.tensor([[[1, 0, 1], [1, 0, 2]]]))[0].tolist()
    [[[0, -1, 1], [0, -1, 2]]]
    """
    found = find_components(planes, diagonal=diagonal)
    framed = torch.Size([len(planes), *(side + 2 for side in planes.shape[1:])])
    labels = found.run_component.repeat_interleave(found.run_length, output_size=framed.numel())
    return labels.view(framed)[:, *[slice(1, -1)] * (planes.ndim - 1)], found


def _row_offsets(framed: Tensor, diagonal: bool) -> list[int]:
    """The flat offsets of the later rows that a row touches."""
    if framed.ndim == 3:
        return [framed.shape[-1]]
    steps = [(0, 1, 0), (1, 0, 0), *([(1, -1, 0), (1, 1, 0)] if diagonal else [])]
    return [flat_offset(framed, step) for step in steps]


def _roots(parent: Tensor, depth: int) -> Tensor:
    """Follow pointers, at most `depth` in a row, to their ends. Each step doubles the stride."""
    for step in range(depth.bit_length()):
        parent, before = parent.gather(0, parent), parent
        if step % 2 and parent.is_cpu and torch.equal(parent, before):
            break
    return parent


def _merge(root: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Unite the trees that the edges (left, right) join, each under its smallest root."""
    left, right = root.gather(0, left), root.gather(0, right)
    apart = (left != right).nonzero()[:, 0]
    if not len(apart):
        return root
    left, right = left.gather(0, apart), right.gather(0, apart)

    # Only the roots that an edge still touches go on. There are at most two for each edge.
    touched = torch.zeros_like(root, dtype=torch.bool)
    rank = touched.index_fill_(0, left, True).index_fill_(0, right, True).cumsum(0).sub_(1)
    left, right = rank.gather(0, left), rank.gather(0, right)
    parent = torch.arange(size_for(rank[-1:] + 1, 2 * len(apart)), device=root.device)
    nodes = torch.searchsorted(rank, parent)
    for _ in range(1 if root.is_cpu else _ROUNDS_UNASKED):
        parent.scatter_reduce_(0, left.maximum(right), left.minimum(right), "amin")
        parent = _roots(parent, len(parent))
        left, right = parent.gather(0, left), parent.gather(0, right)
    united = nodes.gather(0, _merge(parent, left, right)).gather(0, rank.clamp_(min=0))
    return united.where(touched, torch.arange(len(root), device=root.device)).gather(0, root)
