"""Weights for an ensemble's members."""

import numpy as np
import torch
from torch import Tensor

# The pull towards equal weights, in units of summed log loss. Validation parts are small.
_PULL = 20.0


def fit_blend(log_probabilities: Tensor, labels: Tensor) -> Tensor:
    """The (M,) weights, none negative, under which (N, K, M) held-out votes have least log loss."""
    from scipy.optimize import minimize  # Slow to import, and `predict` has no use for it.
    from scipy.special import log_softmax

    votes, truth = log_probabilities.double().cpu().numpy(), labels.cpu().numpy()
    equal = np.full(votes.shape[-1], 1 / votes.shape[-1])

    def loss(weights: np.ndarray) -> float:
        fit = -log_softmax(votes @ weights, axis=1)[np.arange(len(truth)), truth].sum()
        return fit + _PULL * np.square(weights - equal).sum()

    return torch.from_numpy(minimize(loss, equal, bounds=[(0, None)] * len(equal)).x).float()
