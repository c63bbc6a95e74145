"""Embeddings from any timm or torchvision model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from slicewise_core.errors import SlicewiseError
from slicewise_core.features.network import Network, Precision
from slicewise_core.ops.pooling import grid_means

TORCHVISION = "torchvision:"
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Backbone(Network):
    """Embeddings from a timm or torchvision model, frozen or fine-tuned.

    Args:
        name: A timm model, or `torchvision:` and one of torchvision's.
        weights: `pretrained` (downloaded once), `random`, or the path of a weights file.
        size: The side of the network's input.
        grid: Pool the last feature map to this many cells per side; timm models only.
        trainable: Fine-tune on the training part before freezing.
        crop: Stretch the head's bounding box over the input.
        mirror: Average the embeddings of a slice and of its left-right mirror image.
        precision: `auto` takes bfloat16 where the device has it.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        name: str = "resnet18.a1_in1k",
        weights: str = "pretrained",
        size: int = 224,
        grid: int = 1,
        trainable: bool = False,
        crop: bool = False,
        mirror: bool = False,
        precision: Precision = "auto",
    ) -> None:
        super().__init__(size, crop, mirror, precision)
        if grid < 1 or (grid > 1 and name.startswith(TORCHVISION)):
            raise ValueError("grid must be positive, and 1 for a torchvision model.")
        self.name, self.weights, self.grid, self.trainable = name, weights, grid, trainable
        self.pretrained = weights != "random"
        # Weights come later, from `load_initial_weights` or from a checkpoint.
        self.model: Any = self._create("random")
        scaling = getattr(self.model, "pretrained_cfg", {})
        for buffer, values in (
            ("mean", scaling.get("mean", IMAGENET_MEAN)),
            ("deviation", scaling.get("std", IMAGENET_DEVIATION)),
        ):
            self.register_buffer(buffer, torch.tensor(values).view(-1, 1, 1))
        self.name_features()

    def load_initial_weights(self) -> None:
        if self.weights == "random":
            return
        if self.weights != "pretrained" and not Path(self.weights).is_file():
            raise SlicewiseError(f"The weights file {self.weights} does not exist.")
        try:
            self.model.load_state_dict(self._create(self.weights).state_dict())
        except Exception as error:  # Hubs, HTTP clients and file formats each raise their own.
            reason = str(error).strip().partition("\n")[0]
            raise SlicewiseError(
                f"Cannot load the weights of {self.name} ({self.weights}): {reason}\n"
                "Download them where there is a network, and pass the file as "
                "--model.extractor.weights PATH (in a stack, under --model.members.NAME)."
            ) from error

    def _create(self, weights: str) -> nn.Module:
        if self.name.startswith(TORCHVISION):
            return _torchvision_model(self.name.removeprefix(TORCHVISION), weights)
        return _timm_model(self.name, weights, self.size)

    def set_channels(self, count: int) -> None:
        super().set_channels(count)
        colours = torch.arange(count) % len(self.mean)
        self.mean, self.deviation = self.mean[colours], self.deviation[colours]

    def embed(self, images: Tensor) -> Tensor:
        colour = (images - self.mean) / self.deviation
        colour = colour.contiguous(memory_format=torch.channels_last)
        if self.grid == 1:
            return self.model(colour)
        maps = self.model.forward_features(colour)
        if maps.ndim == 3:
            patches = maps[:, getattr(self.model, "num_prefix_tokens", 0) :]
            maps = patches.mT.unflatten(-1, (round(patches.shape[1] ** 0.5), -1))
        elif maps.shape[1] != self.model.num_features:
            maps = maps.movedim(-1, 1)
        return grid_means(maps, self.grid).flatten(1)


def _timm_model(name: str, weights: str, size: int) -> nn.Module:
    import timm

    # Names such as `hf-hub:...` would let a checkpoint start a download.
    if ":" in name or not timm.is_model(name):
        raise ValueError(f"{name!r} is not a timm model; see timm.list_models().")
    options: dict[str, Any] = {"pretrained": weights != "random", "num_classes": 0}
    try:
        if getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False):
            options["img_size"] = size
    except RuntimeError as error:
        raise ValueError(str(error)) from error
    if weights not in ("random", "pretrained"):
        options["pretrained_cfg_overlay"] = {"file": weights}
    return timm.create_model(name, **options)


def _torchvision_model(name: str, weights: str) -> nn.Module:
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
