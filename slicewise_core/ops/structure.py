"""The structure tensor, and left-right symmetry."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from slicewise_core.ops.checks import as_float, check_batch

STRUCTURE_MAPS = ("strength", "coherence", "across", "diagonal")


def structure_tensor(images: Tensor, cell: int = 4) -> tuple[Tensor, Tensor, Tensor]:
    """Products of the gradient of (B, C, H, W) images, averaged over `cell` × `cell` squares.

    Returns:
        Row × row, row × column and column × column, each (B, C, H // cell, W // cell).
    """
    check_batch(images)
    down, right = torch.gradient(as_float(images), dim=(-2, -1))
    return (
        avg_pool2d(down * down, cell),
        avg_pool2d(down * right, cell),
        avg_pool2d(right * right, cell),
    )


def structure_maps(images: Tensor, cell: int = 4) -> Tensor:
    """`STRUCTURE_MAPS` of (B, 1, H, W) images: (B, 4, H // cell, W // cell).

    Strength is the root of the tensor's trace, and coherence its eigenvalues' difference over
    their sum. The last two are coherence times the cosine and sine of twice the gradient's angle.
    """
    rows, mixed, columns = structure_tensor(images, cell)
    trace = rows + columns
    across, diagonal = (part / trace.clamp(min=1e-12) for part in (columns - rows, 2 * mixed))
    return torch.cat([trace.sqrt(), across.hypot(diagonal), across, diagonal], 1)


def mirror(images: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Flip (B, C, H, W) images about the middle of columns left..right-1, each given as (B, C).

    What would come from outside the image is 0.
    """
    check_batch(images)
    width = images.shape[-1]
    source = (left + right - 1)[..., None, None] - torch.arange(width, device=images.device)
    inside = source.clamp(0, width - 1)
    return images.gather(-1, inside.expand_as(images)) * (inside == source)
