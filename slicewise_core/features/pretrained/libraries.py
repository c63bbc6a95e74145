"""Building a timm or torchvision model, without its classifier."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slicewise_core.features.pretrained.conversion import timm_weights

TORCHVISION = "torchvision:"


def build_model(architecture: dict[str, Any], size: int, weights: str | Path) -> nn.Module:
    """Build a model.

    Args:
        architecture: Its `name`, and for timm any `arguments` and whether its weights are
            `converted` from those of transformers.
        size: The side of its input.
        weights: `pretrained`, `random` or a file.
    """
    if (name := architecture["name"]).startswith(TORCHVISION):
        return _torchvision_model(name.removeprefix(TORCHVISION), weights)
    import timm

    options = _timm_options(architecture, size)
    if weights in ("random", "pretrained"):
        return timm.create_model(name, pretrained=weights == "pretrained", **options)
    # The count of classes is not the model's 0, so that timm drops any classifier.
    source: dict[str, Any] = {"file": str(weights), "num_classes": 1}
    if "arguments" in architecture:
        saved = timm.models.load_state_dict(str(weights), weights_only=True)
        source["state_dict"] = timm_weights(saved) if architecture.get("converted") else saved
        source["input_size"] = (options.get("in_chans", 3), size, size)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(2**40)
        untrained = timm.create_model(name, **options)
        torch.default_generator.manual_seed(2**40)
        model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source, **options)
    _check_loaded(model, untrained)
    return model


def _timm_options(architecture: dict[str, Any], size: int) -> dict[str, Any]:
    import timm

    name, arguments = architecture["name"], architecture.get("arguments", {})
    # A name with a prefix, or an option of timm's factory, could start a download.
    if ":" in name or not timm.is_model(name):
        raise ValueError(
            f"{name!r} is not a timm model; see timm.list_models(). A model on the hub is named "
            "as owner/model, and a folder as ./folder."
        )
    if reserved := arguments.keys() & inspect.signature(timm.create_model).parameters.keys():
        raise ValueError(f"An architecture cannot set {min(reserved)}.")
    try:
        is_fixed = getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False)
    except RuntimeError as error:
        raise ValueError(str(error)) from error
    return arguments | {"num_classes": 0} | ({"img_size": size} if is_fixed else {})


def _check_loaded(model: nn.Module, untrained: nn.Module) -> None:
    """timm leaves a layer that a file lacks as it was drawn, and does not say so."""
    for (path, layer), drawn in zip(model.named_modules(), untrained.modules(), strict=True):
        is_matrix = isinstance(layer, nn.Conv2d | nn.Linear)
        if is_matrix and layer.weight.any() and layer.weight.equal(drawn.weight):
            raise ValueError(f"The file has no weights for the layer {path}.")


def _torchvision_model(name: str, weights: str | Path) -> nn.Module:
    from torchvision import models

    model: Any = models.get_model(name)
    if weights == "pretrained":
        default = models.get_model_weights(name)["DEFAULT"]
        model.load_state_dict(default.get_state_dict(progress=False, weights_only=True))
    elif weights != "random":
        model.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    model.aux_logits = False  # Inception and GoogLeNet would return tuples in training.
    linear = [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    if linear:
        model.set_submodule(linear[-1], nn.Identity())
    return model
