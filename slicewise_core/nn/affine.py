"""Linear layers that are kept as one tensor, with the biases in its last row."""

from torch import Tensor


def affine(inputs: Tensor, layer: Tensor) -> Tensor:
    """Apply an (F + 1, ...) layer to (..., F) inputs, on their device."""
    layer = layer.to(inputs)
    return inputs @ layer[:-1] + layer[-1]
