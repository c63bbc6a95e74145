"""Embeddings from a pretrained model: timm's, torchvision's, or one from the hub or a folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from slicewise_core.errors import SlicewiseError
from slicewise_core.features.network import Network, Precision
from slicewise_core.features.pretrained import hub
from slicewise_core.features.pretrained.libraries import TORCHVISION, build_model
from slicewise_core.nn.lesions import LesionMap, lesion_centres, lesion_loss
from slicewise_core.nn.warping import warp
from slicewise_core.ops.pooling import grid_means

IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CLOSE_UP = 0.45  # Its side, as a share of the slice's.


class Backbone(Network):
    """Embeddings from a pretrained model, frozen or fine-tuned.

    Args:
        name: A timm model, `torchvision:` and one of torchvision's, `owner/model` on the Hugging
            Face hub, or the folder of such a model.
        weights: `pretrained` (downloaded once), `random`, or the path of a weights file.
        size: The side of the network's input.
        grid: Pool the last feature map to this many cells per side; not for torchvision.
        trainable: Fine-tune on the training part before freezing.
        crop: Stretch the head's bounding box over the input.
        mirror: Average the embeddings of a slice and of its left-right mirror image.
        precision: `auto` takes bfloat16 where the device has it.
        rotations: Also average over the slice turned by each of these degrees.
        lesion_map: Learn where the lesion is, from any masks in the training part, and add the
            features of that place; not for torchvision.
        close_up: With `lesion_map`, also embed that place, enlarged to this side; 0 does not.
        architecture: What was read about a hub's or a folder's model. A checkpoint keeps it, and
            so needs neither.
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
        rotations: Sequence[float] = (),
        lesion_map: bool = False,
        close_up: int = 0,
        architecture: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(max(size, 2 * close_up), crop, mirror, precision, rotations)
        if grid < 1 or (grid > 1 and name.startswith(TORCHVISION)):
            raise ValueError("grid must be positive, and 1 for a torchvision model.")
        if close_up < 0 or (close_up and not lesion_map):
            raise ValueError("close_up must be a side in pixels, and needs lesion_map.")
        self.name, self.weights, self.grid, self.trainable = name, weights, grid, trainable
        self.side, self.close_up, self.pretrained = size, close_up, weights != "random"
        self.architecture: dict[str, Any] = {"name": name}
        if hub.is_repository(name):
            saved = architecture if architecture and architecture.get("source") == name else None
            read = saved or hub.read_architecture(name) | {"source": name}
            self.change_setting("architecture", read)
        # Weights come later, from `load_initial_weights` or from a checkpoint.
        self.model: Any = build_model(self.architecture, size, "random")
        self._set_scaling()
        self.lesion_map = self._make_lesion_map() if lesion_map else None
        self.learns_masks, self.looks_twice = lesion_map, bool(close_up)
        self.name_features()

    def _set_scaling(self) -> None:
        scaling = getattr(self.model, "pretrained_cfg", {}) | self.architecture
        channels = torch.arange(self.architecture.get("arguments", {}).get("in_chans", 3))
        for buffer, values in (
            ("mean", scaling.get("mean", IMAGENET_MEAN)),
            ("deviation", scaling.get("std", IMAGENET_DEVIATION)),
        ):
            given = torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)
            self.register_buffer(buffer, given[channels % len(given)])

    def _make_lesion_map(self) -> LesionMap:
        if not (self.trainable and hasattr(self.model, "forward_intermediates")):
            raise ValueError(
                "lesion_map needs `trainable`, and a model that timm can take feature maps from."
            )
        self.model.eval()
        with torch.no_grad(), self.explaining_size():
            _, maps = self._maps(torch.zeros(1, 1, self.size, self.size))
        return LesionMap(sum(each.shape[1] for each in maps))

    def load_initial_weights(self) -> None:
        if self.weights == "random":
            return
        weights: str | Path = self.weights
        if weights != "pretrained":
            if not (weights := Path(weights).expanduser()).is_file():
                problem = "is a folder; give it as `name`" if weights.is_dir() else "does not exist"
                raise SlicewiseError(f"The weights file {self.weights} {problem}.")
        elif hub.is_repository(self.name):
            weights = hub.weights_file(self.name)
        try:
            loaded = build_model(self.architecture, self.side, weights)
            self.model.load_state_dict(loaded.state_dict())
        except Exception as error:  # Hubs, HTTP clients and file formats each raise their own.
            reason = " ".join(str(error).split())[:300]
            advice = (
                "\nDownload them where there is a network, and pass the file as "
                "--model.extractor.weights PATH (in a stack, under --model.members.NAME)."
            )
            raise SlicewiseError(
                f"Cannot load the weights of {self.name} ({weights}): {reason}"
                + advice * (weights == "pretrained")
            ) from error

    def pretrained_layers(self) -> nn.Module:
        return self.model

    def set_channels(self, count: int) -> None:
        super().set_channels(count)
        colours = torch.arange(count) % len(self.mean)
        self.mean, self.deviation = self.mean[colours], self.deviation[colours]

    def embed(self, images: Tensor) -> Tensor:
        if self.lesion_map is None:
            return self._embed_whole(images)
        return torch.cat(self._look(images)[0], 1)

    def embed_in_training(self, images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        if self.lesion_map is None:
            return super().embed_in_training(images, masks)
        looks, logits = self._look(images, masks)
        if self.close_up:  # Each look must classify alone, or one would lean on the other.
            whole, close = looks
            looks = [pad(whole, (0, close.shape[1])), pad(close, (whole.shape[1], 0))]
        return torch.stack(looks, 1), lesion_loss(logits, masks)

    def _look(self, images: Tensor, masks: Tensor | None = None) -> tuple[list[Tensor], Tensor]:
        """The embeddings of the slice and of any close-up, and the lesion map's logits."""
        assert self.lesion_map
        last, maps = self._maps(images)
        logits, at_lesion = self.lesion_map(maps)
        looks = [torch.cat([self._pool(last).float(), at_lesion], 1)]
        if self.close_up:
            centres = lesion_centres(logits, masks)
            moves = pad(pad(centres, (2, 0), value=_CLOSE_UP), (1, 0))
            looks.append(self._embed_whole(warp(images, moves, (self.close_up,) * 2)).float())
        return looks, logits

    def _maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """What the model pools, and its last two (B, C, h, w) feature maps."""
        if self.size != self.side:
            images = interpolate(images, self.side, mode="bilinear", antialias=True)
        return self.model.forward_intermediates(self._scaled(images), indices=2)

    def _scaled(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)

    def _embed_whole(self, images: Tensor) -> Tensor:
        if self.grid == 1:
            return self.model(self._scaled(images))
        return self._pool(self.model.forward_features(self._scaled(images)))

    def _pool(self, maps: Tensor) -> Tensor:
        if self.grid == 1:
            return self.model.forward_head(maps)
        if maps.ndim == 3:
            patches = maps[:, getattr(self.model, "num_prefix_tokens", 0) :]
            maps = patches.mT.unflatten(-1, (round(patches.shape[1] ** 0.5), -1))
        elif maps.shape[1] != self.model.num_features:
            maps = maps.movedim(-1, 1)
        return grid_means(maps, self.grid).flatten(1)
