"""Tracing a checkpoint, and writing the graph with all that a reader must know of it."""

import base64
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_modules import Recipe, UNet
from slicewise.runs.exported import FORMAT_VERSION
from slicewise.runs.inherited import Saved
from slicewise.runs.targets import check_file_target
from slicewise.workflows.export.checks import (
    check_close,
    check_heads,
    check_outputs,
    trial_evidence,
    trial_inputs,
)
from slicewise.workflows.export.graph import INSTEAD, FromEvidence, FromPixels, traceable
from slicewise.workflows.export.outlines import export_unet
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.network import Network
from slicewise_core.features.sequences import unwrapped
from slicewise_core.files import atomic_path
from slicewise_core.onnx_graph import run_onnx, to_onnx

logger = logging.getLogger(__name__)

_PREPARATION = (
    "Grey slices, upright. Stretch each slice, or each volume as a whole, so that its 0.1 and "
    "99.9 percentiles become 0 and 255. Round to uint8. Resize to the input's square, bilinear "
    "with antialiasing, without keeping the aspect ratio. Do not crop or normalise further. "
    "Several `sequences` are the channels, in that order, and one that is missing is zeros."
)


def export(
    checkpoint: str | Path, *, out: str | Path, overwrite: bool = False, trust: Sequence[str] = ()
) -> dict[str, Any]:
    """Write ONNX, once ONNX Runtime has been seen to agree with torch.

    Args:
        checkpoint: The model.
        out: An .onnx file.
        overwrite: Replace that file.
        trust: Class paths of your own that the checkpoint may use.

    Returns:
        The file's metadata, and the largest `difference` in a probability that the check found.
    """
    target = Path(out).expanduser()
    check_file_target(target, (".onnx",), [checkpoint], overwrite)
    recipe = Saved.open(checkpoint, trust).recipe.requires_grad_(False)
    recipe.check_fitted()
    logger.info("Device: cpu, where ONNX is traced and checked. This can take minutes.")
    is_unet = isinstance(recipe, UNet)
    content, result = export_unet(recipe, _PREPARATION) if is_unet else _export_classifier(recipe)
    with atomic_path(target) as partial:
        partial.write_bytes(content)
    return result


def _export_classifier(recipe: Recipe) -> tuple[bytes, dict[str, Any]]:
    for network in (each for each in recipe.modules() if isinstance(each, Network)):
        network.precision = "float32"
    module, twin = FromPixels(recipe).eval(), FromPixels(traceable(recipe)).eval()
    check_heads(recipe, twin.recipe)

    inputs = trial_inputs(module)
    outputs = _described(dict(zip(module.outputs, module(*inputs.values()), strict=True)))
    outputs["verdict"]["shape"] = [len(recipe.classes)]
    contract = {
        "format_version": FORMAT_VERSION,
        "classes": recipe.classes,
        "sequences": recipe.sequences,
        "covariates": [asdict(each) for each in recipe.covariates],
        "inputs": _described(inputs),
        "output": outputs,
        "preparation": _PREPARATION,
        "read": asdict(recipe.read),
        "pooling": {"text": recipe.pooling.describe(), "negative": recipe.pooling.negative},
        "operating_point": recipe.operating_point,
        "slicewise_version": version("slicewise"),
    }
    metadata = contract | {"pooling_graph": base64.b64encode(_pooling_graph(recipe)).decode()}
    content, found = _trace(twin, inputs, metadata, recipe)
    difference = check_outputs(module, list(inputs.values()), found)
    return content, contract | {"difference": difference}


def _pooling_graph(recipe: Recipe) -> bytes:
    """The pooling by itself, for a subject whose slices do not fit in one batch."""
    module, inputs = FromEvidence(recipe).eval(), trial_evidence(recipe)
    content, (verdict, weights) = _trace(module, inputs, {}, recipe)
    expected_verdict, expected_weights = module(*inputs.values())
    check_close("verdicts", verdict, expected_verdict)
    # Slices that tie may swap their weights.
    check_close("weights", weights.sort().values, expected_weights.sort().values)
    return content


def _trace(
    module: FromPixels | FromEvidence,
    inputs: dict[str, Tensor],
    metadata: dict[str, Any],
    recipe: Recipe,
) -> tuple[bytes, list[Tensor]]:
    """Return a module's ONNX file, and what ONNX Runtime makes of the inputs with it."""
    # Traced on fewer slices than it is run on, so that a fixed batch size would show.
    examples = {name: values[:3] for name, values in inputs.items()}
    texts = {key: json.dumps(value, ensure_ascii=False) for key, value in metadata.items()}
    try:
        content = to_onnx(module, examples, module.outputs, texts)
        return content, list(map(torch.from_numpy, run_onnx(content, inputs)))
    except Exception as error:  # The tracer, the converter and the runtime each raise their own.
        names = dict.fromkeys(type(unwrapped(each)).__name__ for each in recipe.extractors)
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise SlicewiseError(
            f"This model, on {' and '.join(names)}, has a step that ONNX cannot express: "
            f"{reason}\n{INSTEAD}"
        ) from error


def _described(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {
        name: {"dtype": each.numpy().dtype.name, "shape": ["batch", *each.shape[1:]]}
        for name, each in tensors.items()
    }
