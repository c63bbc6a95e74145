"""Feature scaling that travels inside a checkpoint."""

import torch
from torch import Tensor, nn


class Centre(nn.Module):
    """Zero mean per column and unit variance over all, so that quiet columns stay quiet."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(()))

    def fit(self, code: Tensor) -> None:
        self.mean.copy_(code.mean(0))
        self.deviation.copy_((code - self.mean).square().mean().sqrt().clamp(min=0.01))

    def forward(self, code: Tensor) -> Tensor:
        return (code - self.mean) / self.deviation


class Standardise(nn.Module):
    """Zero mean and unit variance per column, cut off at `limit` deviations."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int, limit: float) -> None:
        super().__init__()
        self.limit = limit
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))

    def fit(self, features: Tensor) -> None:
        deviation, mean = torch.std_mean(features.double(), 0, correction=0)
        self.mean.copy_(mean)
        # Scaling a constant column would blow its rounding noise up.
        self.deviation.copy_(deviation.where(deviation > 1e-6 * mean.abs() + 1e-9, 1))

    def forward(self, features: Tensor) -> Tensor:
        return ((features - self.mean) / self.deviation).clamp(-self.limit, self.limit)
