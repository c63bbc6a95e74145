"""Exporting a U-Net, or the ensemble of a cross-validation."""

import json
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_modules import UNet
from slicewise.workflows.export.checks import check_close
from slicewise_core.data.phantoms import CLASSES, draw_subject
from slicewise_core.errors import SlicewiseError
from slicewise_core.onnx_graph import run_onnx, to_onnx
from slicewise_core.segmentation.network import NetworkSegmenter

_CHANNELS = (
    " Each sequence has 2 × `neighbours` + 1 adjacent channels: the slices before, the slice "
    "itself, and the slices after. Where there is none, repeat the nearest."
)
_FINISHING = (
    "Resize the probabilities to the slice, bilinear. Where the background's is below a half, take "
    "the likeliest of the other classes. Remove the connected pieces, in 3D for a volume, that are "
    "smaller than `least_piece` times the largest."
)


class _Probabilities(nn.Module):
    def __init__(self, segmenter: NetworkSegmenter) -> None:
        super().__init__()
        self.segmenter = segmenter

    def forward(self, *pixels: Tensor) -> Tensor:
        return self.segmenter(pixels[0])


def export_unet(recipe: UNet, preparation: str) -> tuple[bytes, dict[str, Any]]:
    """Return the ONNX file, and its metadata with the `difference` that the check found.

    Args:
        recipe: A fitted model on the CPU, which needs no gradients.
        preparation: How a slice becomes an input's channel.
    """
    segmenter = recipe.segmenter
    design = segmenter.architecture = replace(segmenter.architecture, precision="float32")
    rng, size = np.random.default_rng(0), segmenter.size
    channels = design.depth * max(len(recipe.sequences), 1)
    pixels = torch.from_numpy(np.stack([draw_subject(c, channels, size, rng) for c in CLASSES]))
    classes = ["background", *recipe.classes]
    contract = {
        "classes": classes,
        "sequences": recipe.sequences,
        "neighbours": design.neighbours,
        "inputs": {"pixels": {"dtype": "uint8", "shape": ["batch", channels, size, size]}},
        "output": {
            "probabilities": {"dtype": "float32", "shape": ["batch", len(classes), size, size]}
        },
        "preparation": preparation + _CHANNELS,
        "finishing": _FINISHING,
        "least_piece": segmenter.least_piece,
        "read": asdict(recipe.read),
        "slicewise_version": version("slicewise"),
    }
    texts = {key: json.dumps(value, ensure_ascii=False) for key, value in contract.items()}
    module = _Probabilities(segmenter).eval()
    try:
        # Traced on fewer slices than it is run on, so that a fixed batch size would show.
        content = to_onnx(module, {"pixels": pixels[:3]}, ["probabilities"], texts)
        found = torch.from_numpy(run_onnx(content, {"pixels": pixels})[0])
    except Exception as error:  # The tracer, the converter and the runtime each raise their own.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise SlicewiseError(
            f"This U-Net, on {design.encoder}, has a step that ONNX cannot express: {reason}"
        ) from error
    check_close("probabilities", found, expected := module(pixels))
    return content, contract | {"difference": float((found - expected).abs().max())}
