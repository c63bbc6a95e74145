"""FESAE's feature enhancement: the strongest units take over the energy of the rest."""

import math

import torch
from torch import Tensor, nn

LOWEST_DYNAMIC_ALPHA = 0.5


class TopKEnergy(nn.Module):
    """Of d activations the k = ceil(α·d) largest win, in training and in inference.

    Each winner gains the losers' mean divided by α, and losers become 0. α = 1 changes nothing.

    >>> TopKEnergy(0.5)(torch.tensor([[1.0, 8.0, 3.0, 6.0]])).tolist()
    [[0.0, 12.0, 0.0, 10.0]]
    """

    def __init__(self, alpha: float) -> None:
        super().__init__()
        if not 0 < alpha <= 1:
            raise ValueError(f"alpha must be above 0 and at most 1, got {alpha}.")
        self.alpha = alpha

    def forward(self, activations: Tensor) -> Tensor:
        width = activations.shape[-1]
        # Rounded first, or 0.07 × 100 = 7.000000000000001 would give 8 winners.
        losers = width - math.ceil(round(self.alpha * width, 9))
        if not losers:
            return activations
        places = activations.detach().topk(losers, largest=False, sorted=False).indices
        # A mask, since the gradient of `topk` is a scatter that deterministic mode makes a sort.
        wins = torch.ones_like(activations).scatter_(-1, places, 0.0)
        kept = activations * wins
        lost = (activations - kept).sum(-1, keepdim=True)
        return kept.addcmul(wins, lost, value=1 / (losers * self.alpha))

    def get_extra_state(self) -> float:
        return self.alpha

    def set_extra_state(self, state: float) -> None:
        self.alpha = state


def dynamic_alpha(inputs: Tensor, activations: Tensor, reconstruction: Tensor) -> float:
    """α = 1 − redundancy × information, from (N, ·) values of one autoencoder.

    Redundancy is the mean absolute correlation between two units, and information the share of
    the input's variance that is reconstructed. So a layer silences units only as far as they
    repeat each other and already carry its input.
    """
    width = activations.shape[1]
    correlation = torch.corrcoef(activations.T).nan_to_num(0).abs().view(width, width)
    redundancy = (correlation.sum() - correlation.diagonal().sum()) / max(width * (width - 1), 1)
    variance = inputs.var(0, correction=0).mean().clamp(min=1e-12)
    information = (1 - (inputs - reconstruction).square().mean() / variance).clamp(0, 1)
    return round(max(1 - float(redundancy * information), LOWEST_DYNAMIC_ALPHA), 2)
