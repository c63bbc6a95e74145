"""Outlining lesions with a U-Net, or with the mean of several."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from slicewise_core.devices import has_bfloat16, pixels_per_batch
from slicewise_core.errors import SlicewiseError
from slicewise_core.nn.modes import evaluating
from slicewise_core.segmentation.pieces import drop_small_pieces

_MEAN, _DEVIATION = 0.25, 0.22  # About those of a head in its frame, on a scale from 0 to 1.
_BACKGROUND_LOGIT = 4.0  # Most pixels are background, and a new network starts by saying so.
_BYTES_PER_PIXEL = 256
_USUAL_SIZES = 64, 192


@dataclass(frozen=True)
class Architecture:
    """What a U-Net is made of, and how it predicts.

    Attributes:
        encoder: A timm model that gives feature maps.
        weights: The encoder's: `pretrained` (downloaded once), `random`, or a file's path.
        size: The side of the square that slices are resized to; by default the training scans'
            own, up to 192.
        neighbours: How many slices above and below each slice the network also gets.
        decoder_channels: The width of each decoder block. Their number is the encoder's depth.
        mirror: Average the outputs for a slice and for its left-right mirror image.
        precision: `auto` takes bfloat16 where the device has it.
    """

    encoder: str = "resnet18.a1_in1k"
    weights: str = "pretrained"
    size: int | None = None
    neighbours: int = 1
    decoder_channels: Sequence[int] = (64, 32, 16, 16)
    mirror: bool = True
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    def __post_init__(self) -> None:
        if not 2 <= len(self.decoder_channels) <= 5 or min(self.decoder_channels) < 1:
            raise ValueError("decoder_channels takes two to five positive widths.")
        if self.size is not None and (not 32 <= self.size <= 1024 or self.size % self.stride):
            raise ValueError(f"size must be a multiple of {self.stride}, from 32 to 1024.")
        if not 0 <= self.neighbours <= 8:
            raise ValueError("neighbours must be from 0 to 8.")
        if self.precision not in ("auto", "float32", "bfloat16"):
            raise ValueError("precision must be auto, float32 or bfloat16.")

    @property
    def stride(self) -> int:
        """How many pixels lie along the side of one cell of the coarsest feature map."""
        return 2 ** len(self.decoder_channels)

    @property
    def depth(self) -> int:
        """How many slices of each sequence the network gets."""
        return 2 * self.neighbours + 1


class NetworkSegmenter(nn.Module):
    """U-Nets whose probabilities are averaged. A new one has a single network.

    Args:
        architecture: What each network is made of.

    Attributes:
        sequences: The name of each channel; none if they are not known.
        size: The side of the networks' input.
        labels: The mask value of each output after the background's.
        least_piece: Pieces smaller than this share of a scan's largest are removed.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.sequences: list[str] = []
        self.labels: list[int] = []
        self.size, self.least_piece = architecture.size or _USUAL_SIZES[1], 0.0
        self.networks: Any = nn.ModuleList([_make_unet(architecture)])
        self.set_labels([1])
        self.register_load_state_dict_pre_hook(_take_shape)

    # Its shape and its weights

    def choose_size(self, side: float) -> None:
        """Fit the input to scans with this side, unless the architecture has a size."""
        design, (least, most) = self.architecture, _USUAL_SIZES
        self.size = (
            design.size or round(min(max(side, least), most) / design.stride) * design.stride
        )

    def set_sequences(self, sequences: Sequence[str]) -> None:
        """Name the channels. The kernels of one sequence are shared out among several."""
        count, had = max(len(sequences), 1), max(len(self.sequences), 1)
        self.sequences = list(sequences)
        for first in map(_first_convolution, self.networks) if count != had else ():
            kernels = (
                first.weight.data.unflatten(1, (had, -1)).sum(1).repeat(1, count, 1, 1) / count
            )
            first.weight = nn.Parameter(kernels.contiguous(memory_format=torch.channels_last))
            first.in_channels = kernels.shape[1]

    def set_labels(self, labels: Sequence[int]) -> None:
        """Name the outputs. Other labels than before get a new last layer."""
        for network in self.networks if list(labels) != self.labels else ():
            old = network.segmentation_head[0]
            new: Any = nn.Conv2d(old.in_channels, len(labels) + 1, 3, padding=1)
            new.bias.data[0] += _BACKGROUND_LOGIT
            network.segmentation_head[0] = new.to(old.weight.device)
        self.labels = list(labels)

    def load_initial_weights(self) -> None:
        """Fetch the encoder's weights. Each sequence's own slice stands in for a colour."""
        design = self.architecture
        if design.weights == "random":
            return
        encoder = self.networks[0].encoder
        first, source = _first_convolution(encoder), _pretrained_encoder(design)
        colours, count = _first_convolution(source), max(len(self.sequences), 1)
        kernels = torch.zeros_like(first.weight, device="cpu")
        for index in range(max(count, 3)):
            channel = index % count * design.depth + design.neighbours
            kernels[:, channel] += colours.weight.data[:, index % 3] * min(3 / count, 1)
        colours.weight = nn.Parameter(kernels)
        encoder.load_state_dict(source.state_dict())

    def get_extra_state(self) -> dict[str, Any]:
        names = ("sequences", "labels", "size", "least_piece")
        return {name: getattr(self, name) for name in names} | {"networks": len(self.networks)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.size, self.least_piece = self.architecture.size or state["size"], state["least_piece"]

    # What it computes

    def summary(self) -> str:
        """Say what it outlines, and what it leaves out."""
        count, side = len(self.networks), self.size
        who = f"{count} U-Nets outline" if count > 1 else "The U-Net outlines"
        what = f"the labels {', '.join(map(str, self.labels))}" if self.labels[1:] else "one label"
        pieces = "Every piece of an outline is kept."
        if self.least_piece:
            pieces = f"Pieces under {self.least_piece:.0%} of a scan's largest are removed."
        return f"{who} {what} at {side} × {side}. {pieces}"

    def halves_precision(self, device: torch.device) -> bool:
        """Tell whether it computes in bfloat16 on a device."""
        precision = self.architecture.precision
        return has_bfloat16(device) if precision == "auto" else precision == "bfloat16"

    def logits(self, images: Tensor, network: int = 0) -> Tensor:
        """Map (B, sequences × depth, H, W) floats from 0 to 1 to one network's logits."""
        scaled = ((images - _MEAN) / _DEVIATION).contiguous(memory_format=torch.channels_last)
        return self.networks[network](scaled).float()

    def forward(self, pixels: Tensor, quick: bool = False) -> Tensor:
        """Map (B, sequences × depth, H, W) uint8 slices to (B, 1 + labels, H, W) probabilities.

        With `quick`, the mirror images are left out.
        """
        images, votes = pixels / 255, []
        halved = self.halves_precision(pixels.device)
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=halved):
            for network in range(len(self.networks)):
                votes.append(self.logits(images, network).softmax(1))
                if self.architecture.mirror and not quick:
                    votes.append(self.logits(images.flip(-1), network).softmax(1).flip(-1))
        return torch.stack(votes).mean(0)

    @torch.no_grad()
    def outline(self, slices: Tensor, is_volume: bool) -> Tensor:
        """Map (N, sequences, H, W) uint8 slices to (N, H, W) labels.

        Args:
            slices: At their own size, on the networks' device.
            is_volume: Whether they are those of one volume, in order, or unrelated.
        """
        design, device = self.architecture, slices.device
        pixels = max(self.size**2, slices[0, 0].numel())
        step = max(pixels_per_batch(device, _BYTES_PER_PIXEL) // pixels, 1)
        resized = torch.cat([resize_slices(some, self.size) for some in slices.split(step)])
        around = neighbour_rows(len(slices), design.neighbours, is_volume).to(device)
        values = torch.tensor([0, *self.labels], dtype=torch.int32, device=device)
        parts = []
        with evaluating(self):
            for rows in around.split(step):
                chances = self(resized[rows].transpose(1, 2).flatten(1, 2))
                chances = interpolate(chances, slices.shape[2:], mode="bilinear", antialias=True)
                parts.append(values[likeliest(chances)])
        labels = torch.cat(parts)
        # A slice with nothing on it holds no lesion, whatever its neighbours show.
        labels *= (slices.amax((2, 3)) > slices.amin((2, 3))).any(1)[:, None, None]
        scans = labels[None] > 0 if is_volume else labels > 0
        return labels * drop_small_pieces(scans, self.least_piece).view_as(labels)


def likeliest(probabilities: Tensor) -> Tensor:
    """Map (B, 1 + labels, H, W) to the number of each pixel's output.

    The labels are set against the background together, so that doubt between two leaves no hole.
    """
    return (probabilities[:, 1:].max(1).indices + 1) * (probabilities[:, 0] < 0.5)


def resize_slices(slices: Tensor, size: int) -> Tensor:
    """Stretch (N, C, H, W) uint8 slices to a square."""
    return interpolate(slices.float(), (size, size), mode="bilinear", antialias=True).round().byte()


def neighbour_rows(count: int, neighbours: int, is_volume: bool) -> Tensor:
    """Return for each slice its own and its neighbours' positions. It stands in for any it lacks.

    >>> neighbour_rows(3, 1, is_volume=True).tolist()
    [[0, 0, 1], [0, 1, 2], [1, 2, 2]]
    """
    offsets = torch.arange(-neighbours, neighbours + 1) * is_volume
    return (torch.arange(count)[:, None] + offsets).clamp(0, count - 1)


def _make_unet(design: Architecture) -> nn.Module:
    import timm
    from segmentation_models_pytorch import Unet

    # Names such as `hf-hub:...` would let a checkpoint start a download.
    if ":" in design.encoder or not timm.is_model(design.encoder):
        raise ValueError(f"{design.encoder!r} is not a timm model; see timm.list_models().")
    try:
        network = Unet(
            f"tu-{design.encoder}",
            encoder_depth=len(design.decoder_channels),
            encoder_weights=None,
            decoder_channels=design.decoder_channels,
            in_channels=design.depth,
        )
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{design.encoder} cannot be a U-Net's encoder: {error}") from error
    return network.to(memory_format=torch.channels_last)


def _pretrained_encoder(design: Architecture) -> nn.Module:
    from segmentation_models_pytorch.encoders import get_encoder

    options = {}
    if design.weights != "pretrained":
        if not (file := Path(design.weights).expanduser()).is_file():
            raise SlicewiseError(f"The weights file {design.weights} does not exist.")
        options["pretrained_cfg_overlay"] = {"file": str(file)}
    try:
        depth = len(design.decoder_channels)
        return get_encoder(f"tu-{design.encoder}", depth=depth, weights=True, **options)
    except Exception as error:  # Hubs, HTTP clients and file formats each raise their own.
        reason = str(error).strip().partition("\n")[0]
        raise SlicewiseError(
            f"Cannot load the weights of {design.encoder} ({design.weights}): {reason}\n"
            "Download them where there is a network, and pass the file as "
            "--model.network.weights PATH."
        ) from error


def _first_convolution(network: nn.Module) -> Any:
    return next(each for each in network.modules() if isinstance(each, nn.Conv2d))


def _take_shape(segmenter: NetworkSegmenter, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Size the layers for the weights that are about to be loaded."""
    if saved := state.get(f"{prefix}_extra_state"):
        segmenter.set_sequences(saved["sequences"])
        segmenter.set_labels(saved["labels"])
        networks = segmenter.networks
        del networks[saved["networks"] :]
        networks.extend(copy.deepcopy(networks[0]) for _ in range(len(networks), saved["networks"]))
