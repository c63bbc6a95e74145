"""Grad-CAM heat maps for convolutional networks and transformers, on the uncropped slice."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import grid_sample

from slicewise_core.data.options import STANDARD_SIZE
from slicewise_core.data.slices import SliceSet
from slicewise_core.explain.log_odds import log_odds
from slicewise_core.features.network import Network

_LEAST_SIDE = 4  # A coarser map cannot tell one part of the head from another.


def find_layer(network: Network, device: torch.device) -> nn.Module | None:
    """The last layer whose output is a map, of cells or of tokens, that the embedding depends on.

    In a transformer that reads its class token, this lies before the last attention.
    """
    if network.looks_twice:  # No one map then holds all the evidence.
        return None
    calls: list[tuple[nn.Module, Any]] = []
    seeded = torch.Generator().manual_seed(0)
    image = torch.rand(1, network.channels_in, network.size, network.size, generator=seeded).to(
        device
    )
    with ExitStack() as hooks:
        for each in network.modules():
            hook = each.register_forward_hook(lambda layer, _, out: calls.append((layer, out)))
            hooks.enter_context(hook)
        embedding = network.embed(image.requires_grad_())
    counts = Counter(layer for layer, _ in calls)
    maps = [(layer, out) for layer, out in calls[::-1] if counts[layer] == 1 and _is_map(out)]
    if not maps:
        return None

    last = maps[0][1]
    if last.ndim == 3:
        maps = [(layer, out) for layer, out in maps if out.shape == last.shape]
    else:  # A whole stage's output, rather than a step inside the block that follows it.
        depth = {layer: name.count(".") for name, layer in network.named_modules()}
        maps = [(layer, out) for layer, out in maps if out.ndim == 4]
        maps = [(layer, out) for layer, out in maps if out.shape[2] == last.shape[2]]
        maps.sort(key=lambda each: depth[each[0]])
    layers, outputs = zip(*maps, strict=True)
    direction = torch.randn(embedding.shape, generator=seeded).to(embedding)
    gradients = torch.autograd.grad(embedding, outputs, direction, materialize_grads=True)
    used = (layer for layer, each in zip(layers, gradients, strict=True) if _cells(each).any())
    return next(used, None)


def _is_map(output: Any) -> bool:
    if not (isinstance(output, Tensor) and output.requires_grad and output.ndim in (3, 4)):
        return False
    height, width = _cells(output).shape[2:]
    return height == width >= _LEAST_SIDE


def _cells(output: Tensor) -> Tensor:
    """A (B, C, h, w) view of tokens, or of a map with its channels first or last."""
    if output.ndim == 3:
        side = math.isqrt(output.shape[1])  # Class and register tokens come first.
        return output[:, -(side**2) :].unflatten(1, (side, side)).movedim(-1, 1)
    return output if output.shape[2] == output.shape[3] else output.movedim(-1, 1)


def grad_cam(
    layers: Sequence[tuple[Network, nn.Module]],
    logits: Callable[[Tensor], Tensor],
    slices: SliceSet,
    features: Tensor,
    targets: Tensor,
) -> Tensor:
    """(N, 1, 224, 224) evidence for the targets, summed over the networks that gave `features`."""
    features = features.clone().requires_grad_()
    (slopes,) = torch.autograd.grad(log_odds(logits(features), targets).sum(), features)
    widths = [len(network.feature_names) for network, _ in layers]
    heat = features.new_zeros(len(slices), 1, STANDARD_SIZE, STANDARD_SIZE)
    for (network, layer), slope in zip(layers, slopes.split(widths, 1), strict=True):
        for rows, pixels, _ in slices.batches(network.view):
            whole = torch.from_numpy(pixels).to(features.device)
            images = network.preprocess(whole) / 255
            evidence = _evidence(network, layer, images, slope[rows])
            if network.mirror:
                mirrored = _evidence(network, layer, images.flip(-1), slope[rows])
                evidence = (evidence + mirrored.flip(-1)) / 2
            side = whole.shape[-1]
            box = network.box(whole) / side if network.crop else heat.new_tensor([0, 1, 0, 1])
            heat[rows] += _place(evidence, box.expand(len(rows), 1, 4))
    return heat


def _evidence(network: Network, layer: nn.Module, images: Tensor, slope: Tensor) -> Tensor:
    """Signed Grad-CAM in the network's own frame, scaled so that map sizes are comparable."""
    from captum.attr import LayerGradCam

    # Captum wants channels first, so the layer's output passes through `tap` in that form.
    tap = nn.Identity()

    def reroute(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        rerouted = output.detach().clone()
        cells = _cells(rerouted)
        cells.copy_(tap(cells.clone()))
        return rerouted

    with layer.register_forward_hook(reroute):
        explainer = LayerGradCam(lambda batch: (network.embed(batch) * slope).sum(1), tap)
        evidence = explainer.attribute(images).detach()
    return evidence * evidence[0].numel()


def _place(maps: Tensor, boxes: Tensor) -> Tensor:
    """Stretch maps over (B, 1, 4) boxes, given as shares of the slice. Outside them is 0."""
    top, bottom, left, right = boxes.unsqueeze(-1).unbind(-2)
    centres = (torch.arange(STANDARD_SIZE, device=maps.device) + 0.5) / STANDARD_SIZE
    x, y = (centres - left) / (right - left), ((centres - top) / (bottom - top)).mT
    grid = 2 * torch.stack(torch.broadcast_tensors(x, y), -1) - 1
    inside = (grid.abs() <= 1).all(-1).unsqueeze(1)
    return grid_sample(maps, grid, padding_mode="border", align_corners=False) * inside
