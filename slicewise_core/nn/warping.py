"""Turning, zooming and shifting each image of a batch by amounts of its own."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample


def pixel_centres(count: int, device: torch.device) -> Tensor:
    """Return where a row's pixels lie, in a frame that runs from -1 to 1."""
    return (2 * torch.arange(count, device=device) + 1) / count - 1


def warp(images: Tensor, moves: Tensor, shape: tuple[int, int], mode: str = "bilinear") -> Tensor:
    """Cut a turned rectangle out of each image. What lies outside the frame is 0.

    Args:
        images: (B, C, H, W) floats.
        moves: (B, 5): the rectangle's angle in radians, its width and height as shares of the
            frame's, and its centre's x and y between -1 and 1. A negative width mirrors it.
        shape: The height and width of the result.
        mode: As in `grid_sample`.
    """
    angle, width, height, right, down = moves[..., None, None].unbind(1)
    x = width * pixel_centres(shape[1], images.device)
    y = height * pixel_centres(shape[0], images.device)[:, None]
    cosine, sine, aspect = angle.cos(), angle.sin(), images.shape[2] / images.shape[3]
    by_column = torch.stack([cosine * x + right, sine / aspect * x + down], -1)
    by_row = torch.stack([-sine * aspect * y, cosine * y], -1)
    # Whole rows are added at once, since a CPU is slow over an innermost axis of two.
    grid = by_column.flatten(2) + by_row.repeat(1, 1, shape[1], 1).flatten(2)
    return grid_sample(images, grid.unflatten(2, (-1, 2)), mode, align_corners=False)
