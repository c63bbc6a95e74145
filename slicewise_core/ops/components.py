"""Connected components, found by joining horizontal runs.

The number of runs depends on the data, so these functions wait for the device a few times.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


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


def find_components(planes: Tensor, *, diagonal: bool = True) -> Components:
    """Find the connected sets of equal, non-zero values in (N, H, W) or (N, D, H, W) arrays.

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
        runs = touches.nonzero()[:, 0]
        return torch.stack([runs, run_at.gather(0, (starts + offset).gather(0, runs))])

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
    root = _merge(_roots(run_at.gather(0, starts - to_parent)), *torch.cat(links, 1))

    is_first = (root == torch.arange(len(root), device=root.device)) & filled
    first = is_first.nonzero()[:, 0]
    number = (is_first.cumsum(0) * is_first).gather(0, root)
    area = lengths.new_zeros(len(first) + 1).scatter_add_(0, number, lengths)[1:]
    plane = starts.gather(0, first) // framed.shape[1:].numel()
    return Components(plane, values.gather(0, first), area, number - 1, lengths)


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


def _roots(parent: Tensor) -> Tensor:
    """Follow a forest's pointers to their ends, doubling the stride at each step."""
    while True:
        parent = parent.gather(0, parent)
        ancestor = parent.gather(0, parent)
        if torch.equal(ancestor, parent):
            return parent
        parent = ancestor


def _merge(root: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Unite the trees that the edges (left, right) join, each under its smallest root."""
    left, right = root.gather(0, left), root.gather(0, right)
    apart = (left != right).nonzero()[:, 0]
    if not len(apart):
        return root
    left, right = left.gather(0, apart), right.gather(0, apart)

    # Only the roots that an edge still touches go on to the next round.
    touched = torch.zeros_like(root, dtype=torch.bool)
    touched.index_fill_(0, left, True).index_fill_(0, right, True)
    nodes, rank = touched.nonzero()[:, 0], touched.cumsum(0).sub_(1)
    left, right = rank.gather(0, left), rank.gather(0, right)
    parent = torch.arange(len(nodes), device=root.device)
    parent.scatter_reduce_(0, left.maximum(right), left.minimum(right), "amin")
    united = nodes.gather(0, _merge(_roots(parent), left, right))
    return root.scatter(0, nodes, united).gather(0, root)
