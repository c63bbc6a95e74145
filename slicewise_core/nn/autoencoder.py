"""The sparse autoencoder that FESAE stacks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from slicewise_core.nn.energy import TopKEnergy
from slicewise_core.nn.scaling import Centre


@dataclass(frozen=True)
class Penalties:
    """What pretraining adds to the reconstruction error. Each is divided by the input's width.

    Attributes:
        l2: Weight of half the sum of squared weights.
        l1: Weight of the sum of absolute weights.
        sparsity: Weight of the KL divergence of each unit's mean activation from `proportion`.
        proportion: The mean activation that a unit should have.
    """

    l2: float = 0.001
    l1: float = 0.0
    sparsity: float = 1.0
    proportion: float = 0.05

    def __post_init__(self) -> None:
        if not 0 < self.proportion < 1 or min(self.l2, self.l1, self.sparsity) < 0:
            raise ValueError("Penalties cannot be negative, and proportion lies between 0 and 1.")


class SparseAutoencoder(nn.Module):
    """A sigmoid encoder, the energy layer and a linear decoder. Calling it gives the code."""

    def __init__(self, inputs: int, hidden: int, alpha: float) -> None:
        super().__init__()
        self.encoder = nn.Linear(inputs, hidden)
        self.energy = TopKEnergy(alpha)
        self.rescale = Centre(hidden)
        self.decoder = nn.Linear(hidden, inputs)

    def activate(self, inputs: Tensor) -> Tensor:
        return self.encoder(inputs).sigmoid()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.rescale(self.energy(self.activate(inputs)))

    @torch.no_grad()
    def fit_code_scale(self, inputs: Tensor) -> None:
        """A sparse code varies so little that, unscaled, the next layer would ignore it."""
        self.rescale.fit(self.energy(self.activate(inputs)))

    def loss(self, inputs: Tensor, penalties: Penalties) -> Tensor:
        """The mean squared reconstruction error of (B, inputs) rows, plus the penalties."""
        activations = self.activate(inputs)
        error = nn.functional.mse_loss(self.decoder(self.energy(activations)), inputs)
        wanted, mean = penalties.proportion, activations.mean(0).clamp(1e-6, 1 - 1e-6)
        # The divergence is the cross-entropy less a constant. On a GPU each term is a launch.
        entropy = -wanted * math.log(wanted) - (1 - wanted) * math.log(1 - wanted)
        crossed = nn.functional.binary_cross_entropy(
            mean, torch.full_like(mean, wanted), reduction="sum"
        )
        terms = [(penalties.sparsity, crossed - entropy * len(mean))]
        for weights in (self.encoder.weight.flatten(), self.decoder.weight.flatten()):
            terms.append((penalties.l2 / 2, weights.dot(weights)))
            if penalties.l1:
                terms.append((penalties.l1, weights.abs().sum()))
        for factor, term in terms:
            error = error.add(term, alpha=factor / inputs.shape[1])
        return error
