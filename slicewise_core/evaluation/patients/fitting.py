"""What the small models of this package are fitted with."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy


def minimise(loss: Callable[[Tensor], Tensor], start: Tensor, steps: int = 60) -> Tensor:
    """Return the parameters with the least loss, by L-BFGS from `start`."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        parameters = start.clone().requires_grad_()
        optimizer = torch.optim.LBFGS([parameters], max_iter=steps, line_search_fn="strong_wolfe")

        def step() -> Tensor:
            optimizer.zero_grad()
            (value := loss(parameters)).backward()
            return value

        optimizer.step(step)
    return parameters.detach()


def balanced(labels: Tensor, weights: Tensor) -> Tensor:
    """Rescale weights so that each class has the same total, and all together keep theirs."""
    totals = labels.bincount(weights)
    return (weights / totals[labels] * totals.sum() / (totals > 0).sum()).float()


def summed_log_loss(
    logits: Tensor, labels: Tensor, weights: Tensor, smoothing: float = 0
) -> Tensor:
    return cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing) @ weights
