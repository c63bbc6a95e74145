"""Extractors that are neural networks, and so can be trained."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from slicewise_core.data.options import STANDARD_SIZE, View
from slicewise_core.devices import has_bfloat16
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.base import Extractor
from slicewise_core.nn.small_cnn import small_cnn
from slicewise_core.nn.warping import warp
from slicewise_core.ops.head import crop_to_box, head_box

Precision = Literal["auto", "float32", "bfloat16"]

_LIVE_OUTPUTS = 4
_PREPROCESSING_BYTES = 32


class Network(Extractor):
    """A network's embeddings. A subclass defines `embed`, then calls `name_features`.

    Attributes:
        channels_in: How many sequences it takes.
        training_bytes: About the memory that training takes for each slice of a batch.
        learns_masks: Whether `embed_in_training` has a use for masks.
        must_learn: The weights that are never frozen.
        looks_twice: Whether a slice passes through its layers more than once.
    """

    learns_masks = looks_twice = False

    def __init__(
        self,
        size: int,
        crop: bool,
        mirror: bool,
        precision: Precision,
        rotations: Sequence[float] = (),
    ) -> None:
        super().__init__()
        self.size, self.crop, self.mirror, self.precision = size, crop, mirror, precision
        self.rotations = [math.radians(each) for each in rotations]
        self.view, self.channels_in = View(max(size, STANDARD_SIZE)), 1
        self.must_learn: list[Tensor] = []

    def embed(self, images: Tensor) -> Tensor:
        """Map (B, channels_in, size, size) floats between 0 and 1 to (B, F)."""
        raise NotImplementedError

    def embed_in_training(self, images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, V, F) embeddings, each of which must tell the class, and a (B,) further loss.

        Args:
            images: As for `embed`.
            masks: (B, 1, size, size) shares of each pixel that are lesion; all -1 where unknown.
        """
        return self.embed(images).unsqueeze(1), images.new_zeros(len(images))

    def pretrained_layers(self) -> nn.Module:
        """Return the part that freezing and layer-wise decay apply to."""
        return self

    @contextmanager
    def explaining_size(self) -> Iterator[None]:
        """Turn the failure of a trial run into a message about the input's size."""
        try:
            yield
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"The network does not take this size: {error}") from error

    def name_features(self) -> None:
        """Run one image through, to learn the embedding's width and the memory that it takes."""
        self.to(memory_format=torch.channels_last).eval()
        sizes = [0]

        def note_size(_: nn.Module, __: Any, output: Any) -> None:
            sizes.append(output.nbytes if isinstance(output, Tensor) else 0)

        with ExitStack() as hooks, torch.no_grad():
            for layer in self.modules():
                if not any(layer.children()):
                    hooks.enter_context(layer.register_forward_hook(note_size))
            with self.explaining_size():
                width = self.embed(torch.zeros(1, self.channels_in, self.size, self.size)).shape[1]
        self.feature_names = [f"embedding_{index}" for index in range(width)]
        # Inference holds a few layers' outputs at once, and training all of them.
        pixels = max(self.size, STANDARD_SIZE) ** 2
        self.bytes_per_pixel = max(_LIVE_OUTPUTS * max(sizes) // pixels, _PREPROCESSING_BYTES)
        self.training_bytes = sum(sizes)

    def set_channels(self, count: int) -> None:
        """Take several sequences, by widening the first convolution.

        Its kernels are repeated in turn, and scaled so that its output keeps its size.
        """
        first = next((each for each in self.modules() if isinstance(each, nn.Conv2d)), None)
        if first is None or first.groups != 1:
            raise SlicewiseError(
                f"{type(self).__name__} has no first convolution to widen to {count} sequences. "
                "Pick one with --data.sequences, or define set_channels."
            )
        # Sequences that start with the same kernels differ only by what this layer learns.
        self.must_learn = [first.weight] if count > first.in_channels else []
        kernels = first.weight.data[:, torch.arange(count) % first.in_channels]
        kernels = kernels * first.in_channels / count
        first.weight.data = kernels.contiguous(memory_format=torch.channels_last)
        first.in_channels = self.channels_in = count

    def preprocess(self, slices: Tensor, masks: Tensor | None = None) -> Tensor:
        """Crop and resize uint8 slices to the network's input, still as uint8.

        Args:
            slices: (B, C, H, W).
            masks: (B, 1, H, W) uint8 that becomes a last channel, cropped and resized alike.
        """
        box = self.box(slices) if self.crop else None
        if masks is not None:
            slices = torch.cat([slices, masks], 1)
        if box is not None:
            slices = crop_to_box(slices, box.expand(-1, slices.shape[1], -1), slices.shape[-1])
        if slices.shape[-2:] == (self.size, self.size):
            return slices
        resized = interpolate(slices.float(), self.size, mode="bilinear", antialias=True)
        # Off the exact halves, which ONNX Runtime and torch would round differently.
        return (resized + 1e-3).round().to(torch.uint8)

    def box(self, slices: Tensor) -> Tensor:
        """Return the (B, 1, 4) box around the head in any of the sequences."""
        return head_box(slices.amax(1, keepdim=True) if self.channels_in > 1 else slices)

    def dtype_on(self, device: torch.device) -> torch.dtype:
        halved = has_bfloat16(device) if self.precision == "auto" else self.precision == "bfloat16"
        return torch.bfloat16 if halved else torch.float32

    def forward(self, slices: Tensor, masks: Tensor | None = None) -> Tensor:
        return self.infer(self.preprocess(slices))

    def infer(self, inputs: Tensor) -> Tensor:
        """Map preprocessed uint8 slices to float32 embeddings, as in prediction."""
        halved = self.dtype_on(inputs.device) == torch.bfloat16
        embeddings = []
        for images in self._variants(inputs / 255):
            with torch.autocast(inputs.device.type, torch.bfloat16, enabled=halved):
                embeddings.append(self.embed(images).float())
        return torch.stack(embeddings).mean(0)

    def _variants(self, images: Tensor) -> Iterator[Tensor]:
        """The images, and their turned and mirrored copies."""
        for side in (images, images.flip(-1)) if self.mirror else (images,):
            yield side
            for angle in self.rotations:
                move = side.new_tensor([angle, 1, 1, 0, 0])
                yield warp(side, move.expand(side.shape[0], -1), (self.size, self.size))


class SmallCNN(Network):
    """Convolution, max-pooling, dropout and flatten, learned from the training part.

    Args:
        size: The side of the network's input.
        channels: The width of each block.
        dropout: The share of outputs dropped in training.
        crop: Stretch the head's bounding box over the input.
        mirror: Average the embeddings of a slice and of its left-right mirror image.
        precision: `auto` takes bfloat16 where the device has it.
    """

    trainable = True

    def __init__(
        self,
        size: int = 64,
        channels: Sequence[int] = (16, 32, 64, 128, 128),
        dropout: float = 0.2,
        crop: bool = True,
        mirror: bool = True,
        precision: Precision = "auto",
    ) -> None:
        super().__init__(size, crop, mirror, precision)
        self.layers = small_cnn(channels, dropout)
        self.name_features()

    def embed(self, images: Tensor) -> Tensor:
        return self.layers(images - 0.5).flatten(1)
