"""What the ops ask of their input."""

import torch
from torch import Tensor


def check_batch(images: Tensor) -> None:
    if images.ndim != 4:
        raise ValueError(f"Expected a (B, C, H, W) tensor, got shape {tuple(images.shape)}.")


def as_float(values: Tensor) -> Tensor:
    """float64 stays; all else becomes float32, since half precision overflows on pixel sums."""
    return values if values.dtype == torch.float64 else values.float()
