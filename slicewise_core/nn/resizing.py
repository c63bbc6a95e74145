"""Sizing a layer once the data is known."""

from torch import nn


def reshape_linear(layer: nn.Linear, inputs: int, outputs: int) -> None:
    """Give a linear layer a new shape and fresh weights.

    Its parameters stay the same objects, since LightningCLI makes an optimiser of them before
    any data is read.
    """
    fresh = nn.Linear(inputs, outputs).to(layer.weight)
    layer.in_features, layer.out_features = inputs, outputs
    for old, new in zip(layer.parameters(), fresh.parameters(), strict=True):
        old.data, old.grad = new.data, None
