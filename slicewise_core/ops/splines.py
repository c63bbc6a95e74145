"""Cubic B-spline interpolation, one axis at a time."""

import torch
from torch import Tensor


def interpolate_spline(x: Tensor, positions: Tensor, dim: int) -> Tensor:
    """Read `x` at fractional indices along one axis. It is mirrored about its end points.

    Args:
        x: Floating-point values.
        positions: The (P,) indices, of the same type.
        dim: The axis, whose length becomes P.

    >>> interpolate_spline(torch.tensor([0.0, 4.0]), torch.tensor([0.5, 1.0]), 0).round().tolist()
    [2.0, 4.0]
    """
    length = x.shape[dim]
    knots = torch.arange(length, dtype=x.dtype, device=x.device)
    weights = torch.linalg.solve(_basis(knots, length).T, _basis(positions, length).T)
    return (x.movedim(dim, -1) @ weights).movedim(-1, dim)


def _basis(positions: Tensor, length: int) -> Tensor:
    """The (P, length) value of each knot's spline at each position."""
    knots = positions.floor()[:, None] + torch.arange(-1, 3, device=positions.device)
    gap = (positions[:, None] - knots).abs()
    values = ((2 - gap) ** 3 - 4 * (1 - gap).clamp(min=0) ** 3) / 6
    period = max(2 * length - 2, 1)
    folded = knots.long() % period
    basis = positions.new_zeros(len(positions), length)
    return basis.scatter_add_(1, folded.minimum(period - folded), values)
