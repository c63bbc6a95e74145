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
    columns = (cosine * x + right) - sine * aspect * y
    rows = (sine / aspect * x + down) + cosine * y
    return grid_sample(images, torch.stack([columns, rows], -1), mode, align_corners=False)
