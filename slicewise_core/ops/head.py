"""Finding the head in a slice, cropping to it, and removing its skull."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from slicewise_core.ops.checks import check_batch
from slicewise_core.ops.precision import full_precision

BACKGROUND_LEVEL = 20


def head_mask(images: Tensor, threshold: int = BACKGROUND_LEVEL) -> Tensor:
    """Mark the head in (B, C, H, W) images on the 0..255 scale, dark inner parts included.

    A pixel belongs to it when there is tissue on both sides, in its row and in its column.
    """
    check_batch(images)
    tissue = images > threshold
    return _between_ends(tissue, -1) & _between_ends(tissue, -2)


def _ends(marked: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Positions along `dim` counted from 1, and the first and last marked one."""
    length = marked.shape[dim]
    position = torch.arange(1, length + 1, device=marked.device, dtype=torch.int16)
    position = position.view(length, *[1] * (-dim - 1))
    marked = marked.to(torch.int16)
    first = length + 1 - (marked * (length + 1 - position)).amax(dim, keepdim=True)
    return position, first, (marked * position).amax(dim, keepdim=True)


def _between_ends(marked: Tensor, dim: int) -> Tensor:
    position, first, last = _ends(marked, dim)
    return (position >= first) & (position <= last)


def head_box(images: Tensor, threshold: int = BACKGROUND_LEVEL) -> Tensor:
    """The (B, C, 4) top, bottom, left and right of the head; bottom and right lie just outside.

    Rows and columns with under 2% tissue, such as lettering, do not count. With no head,
    the box is the image.
    """
    check_batch(images)
    # On a CPU, clamping bytes is several times faster than comparing them. One clamp of both
    # ends would not do: onnxscript breaks a graph in which two of those read the same input.
    tissue = images.to(torch.uint8).clamp(min=threshold).sub_(threshold).clamp_(max=1).short()
    edges = []
    for across in (-1, -2):
        occupied = tissue.sum(across, dtype=torch.int16) > 0.02 * images.shape[across]
        _, first, last = _ends(occupied, -1)
        edges += [(first - 1).where(last > 0, 0), last.where(last > 0, occupied.shape[-1])]
    return torch.cat(edges, -1).long()


def crop_to_head(images: Tensor, size: int) -> Tensor:
    """Stretch the head of uint8 (B, 1, H, W) slices over (B, 1, size, size), by nearest pixel."""
    return crop_to_box(images, head_box(images), size)


def crop_to_box(images: Tensor, box: Tensor, size: int) -> Tensor:
    """`crop_to_head`, for a `head_box` that is already known."""
    top, bottom, left, right = box.unsqueeze(-1).unbind(-2)
    centres = 2 * torch.arange(size, device=images.device) + 1
    rows = top + centres * (bottom - top) // (2 * size)
    columns = left + centres * (right - left) // (2 * size)
    # Whole rows are copied at once, which a gather would do pixel by pixel.
    lines = images.flatten(0, 2)
    firsts = torch.arange(0, lines.shape[0], images.shape[2], device=images.device)
    strips = lines.index_select(0, (rows + firsts.view(-1, images.shape[1], 1)).flatten())
    return strips.unflatten(0, rows.shape).gather(3, columns.unsqueeze(-2).expand(-1, -1, size, -1))


@full_precision
def remove_skull(images: Tensor, thickness: float = 0.14) -> Tensor:
    """Blank the outer `thickness` of the head's radius in uint8 (B, 1, H, W) slices.

    The rule is geometric: on a slice that has no skull, it removes cortex.
    """
    top, bottom, left, right = head_box(images).unsqueeze(-1).unbind(-2)

    def magnified(low: Tensor, high: Tensor, side: int) -> Tensor:
        centre = (low + high) / side - 1
        position = (2 * torch.arange(side, device=images.device) + 1) / side - 1
        return centre + (position - centre) / (1 - thickness)

    height, width = images.shape[-2:]
    x, y = magnified(left, right, width), magnified(top, bottom, height).mT
    grid = torch.stack(torch.broadcast_tensors(x, y), -1)
    shrunk = grid_sample(head_mask(images).float(), grid, mode="nearest", align_corners=False)
    return images * (shrunk > 0)
