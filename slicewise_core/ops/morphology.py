"""Binary morphology on boolean (..., H, W) masks. Outside the mask's edges lies background."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from slicewise_core.ops.components import label_components


def dilate(masks: Tensor, radius: int) -> Tensor:
    """Grow by an octagon: `radius` steps, with a 3×3 cross and a 3×3 square in turn."""
    return _sweep(masks, radius, torch.bitwise_or)


def erode(masks: Tensor, radius: int) -> Tensor:
    """Shrink by the octagon of `dilate`."""
    return _sweep(masks, radius, torch.bitwise_and)


def opening(masks: Tensor, radius: int) -> Tensor:
    """Remove the parts that are too thin to hold the octagon."""
    return dilate(erode(masks, radius), radius)


def closing(masks: Tensor, radius: int) -> Tensor:
    """Fill the gaps that are too thin to hold the octagon."""
    closed = erode(dilate(F.pad(masks, [radius] * 4), radius), radius)
    return F.pad(closed, [-radius] * 4)


def fill_holes(masks: Tensor) -> Tensor:
    """Fill the background that cannot be reached from the edge by steps along rows and columns."""
    background = F.pad(~masks, (1, 1, 1, 1), value=True)
    labels, _ = label_components(background.reshape(-1, *background.shape[-2:]), diagonal=False)
    return (labels[:, 1:-1, 1:-1] != labels[:, :1, :1]).view(masks.shape)


def _sweep(masks: Tensor, radius: int, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    masks = masks.to(torch.uint8)  # Bytes are vectorised on the CPU, and booleans are not.
    for step in range(radius):
        padded = F.pad(masks, (1, 1, 1, 1))
        across = join(join(padded[..., :-2], padded[..., 2:]), padded[..., 1:-1])
        down = across if step % 2 else padded[..., 1:-1]
        masks = join(join(down[..., :-2, :], down[..., 2:, :]), across[..., 1:-1, :])
    return masks.bool()
