"""How fast each layer of a pretrained network learns, and which do not."""

from collections.abc import Iterator

from torch import nn

_BLOCKS = 12  # Layer-wise decay is usually quoted for a transformer of twelve blocks.


def usual_learning_rate(network: nn.Module) -> float:
    """Return a peak learning rate at which AdamW fine-tunes a network of this family."""
    kinds = {type(layer).__name__ for layer in network.modules()}
    has_attention = any("Attention" in kind for kind in kinds)
    if any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules()):
        return 3e-4 if has_attention else 1e-3
    if has_attention:
        return 5e-5
    # Such as ConvNeXt. Adam changes a wide layer's output more, and nothing here rescales it.
    weights = sum(each.numel() for each in network.parameters())
    return 5e-4 if weights < 10**7 else 2e-4


def depths(network: nn.Module) -> Iterator[tuple[nn.Module, float]]:
    """Yield each layer that has weights of its own, and the share of such layers before it."""
    layers = [each for each in network.modules() if [*each.parameters(recurse=False)]]
    return ((layer, number / len(layers)) for number, layer in enumerate(layers))


def freeze(network: nn.Module, share: float, depthwise: bool) -> None:
    """Stop some layers from learning.

    Args:
        network: The network.
        share: Of its layers, counted from the input.
        depthwise: Also its depthwise filters, whose gradients are slow on a CPU.
    """
    for layer, depth in depths(network):
        is_depthwise = isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1
        if depth < share or (depthwise and is_depthwise):
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)


def rate_shares(network: nn.Module, decay: float) -> dict[nn.Parameter, float]:
    """Return each parameter's share of the learning rate.

    Args:
        network: The network.
        decay: The share falls by this factor with each twelfth of the way back to the input.
    """
    return {
        parameter: decay ** (_BLOCKS - 1 - int(depth * _BLOCKS))
        for layer, depth in depths(network)
        for parameter in layer.parameters(recurse=False)
    }
