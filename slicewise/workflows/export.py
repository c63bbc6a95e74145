"""`export`: a checkpoint as one ONNX file, from pixels to probabilities."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_modules import EstimatorHead, Recipe, Stack
from slicewise.runs.model import load
from slicewise.runs.targets import check_file_target
from slicewise_core.data.options import STANDARD_SIZE, View
from slicewise_core.data.phantoms import CLASSES, draw_subject
from slicewise_core.data.readers.intensity import resize, to_uint8
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.network import Network
from slicewise_core.files import atomic_path
from slicewise_core.onnx_graph import run_onnx, to_onnx

logger = logging.getLogger(__name__)

OUTPUT = "probabilities"
# Usual differences are far smaller, but a resized pixel that falls on a half may round either way.
TOLERANCE = 5e-3

_MOST_BYTES = 2 * 10**9  # An ONNX file is one protobuf message, which ends at 2 GiB.
_PREPARATION = (
    "Grey slices, upright. Stretch each slice, or each volume as a whole, so that its 0.1 and "
    "99.9 percentiles become 0 and 255. Round to uint8. Resize to the input's square, bilinear "
    "with antialiasing, without keeping the aspect ratio. Do not crop or normalise further. "
    "Several `sequences` are the channels, in that order, and one that is missing is zeros."
)


class _FromPixels(nn.Module):
    """A recipe that takes its slices once for each size that its extractors read."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.sizes = sorted({each.view.size or 0 for each in recipe.extractors})

    def forward(self, *pixels: Tensor) -> Tensor:
        extractors = self.recipe.extractors
        parts = [each(pixels[self.sizes.index(each.view.size or 0)]) for each in extractors]
        return self.recipe.probabilities(torch.cat(parts, 1))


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
        The file's metadata (`classes`, `sequences`, `inputs`, `output`, `preparation`, `read` and
        `slicewise_version`), and the largest `difference` in a probability that the check found.
    """
    target = Path(out).expanduser()
    check_file_target(target, (".onnx",), [checkpoint], overwrite)
    model = load(checkpoint, device="cpu", trust=trust)
    model.recipe.check_fitted()
    _check_recipe(model.recipe)
    for extractor in model.recipe.extractors:
        if isinstance(extractor, Network):
            extractor.precision = "float32"
    module = _FromPixels(model.recipe).requires_grad_(False).eval()
    inputs = _trial_inputs(module.sizes, max(len(model.recipe.sequences), 1))
    contract = {
        "classes": model.classes,
        "sequences": model.recipe.sequences,
        "inputs": {
            name: {"dtype": "uint8", "shape": ["batch", *pixels.shape[1:]]}
            for name, pixels in inputs.items()
        },
        "output": {OUTPUT: {"dtype": "float32", "shape": ["batch", len(model.classes)]}},
        "preparation": _PREPARATION,
        "read": asdict(model.read),
        "slicewise_version": version("slicewise"),
    }
    metadata = {key: json.dumps(value, ensure_ascii=False) for key, value in contract.items()}

    logger.info("Device: cpu, where ONNX is traced and checked. This can take a minute.")
    expected = module(*inputs.values()).numpy()
    try:
        # Traced on fewer slices than it is checked on, so that a fixed batch size would show.
        examples = {name: pixels[:3] for name, pixels in inputs.items()}
        content = to_onnx(module, examples, OUTPUT, metadata)
        difference = float(np.abs(run_onnx(content, inputs) - expected).max())
    except Exception as error:  # The tracer, the converter and the runtime each raise their own.
        names = " and ".join(dict.fromkeys(type(each).__name__ for each in model.recipe.extractors))
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise SlicewiseError(
            f"This model, on {names}, has a step that ONNX cannot express: {reason}\n"
            "Use the checkpoint itself, with `slicewise predict` or `slicewise.load`."
        ) from error
    if not difference <= TOLERANCE:
        raise SlicewiseError(
            f"ONNX Runtime's probabilities differ from torch's by {difference:.2g}, and the limit "
            f"is {TOLERANCE}, so nothing was written. Use the checkpoint itself."
        )
    with atomic_path(target) as partial:
        partial.write_bytes(content)
    return contract | {"difference": difference}


def _check_recipe(recipe: Recipe, called: str = "This model") -> None:
    if isinstance(recipe, Stack):
        for name, member in zip(recipe.names, recipe.listed, strict=True):
            _check_recipe(member, f"The stack's member {name!r}")
    if isinstance(recipe, EstimatorHead):
        raise SlicewiseError(
            f"{called} has a scikit-learn head ({type(recipe.steps[-1]).__name__}), which cannot "
            "be exported. Train a recipe such as fesae or finetune for ONNX, or use this "
            "checkpoint with `slicewise predict` or `slicewise.load`."
        )
    for extractor in recipe.extractors:
        if extractor.view.size is None or extractor.view != View(extractor.view.size):
            raise SlicewiseError(
                f"{called} uses {type(extractor).__name__}, which needs masks, raw values, "
                "spacing or scans at their own size. ONNX export takes uint8 slices of a fixed "
                "size only."
            )
    if (size := sum(each.nbytes for each in recipe.parameters())) > _MOST_BYTES:
        raise SlicewiseError(f"{called} has {size / 1e9:.1f} GB of weights; ONNX holds 2 GB.")


def _trial_inputs(sizes: Sequence[int], channels: int) -> dict[str, Tensor]:
    """Phantoms of every class, noise and a blank, at each size and under the inputs' names."""
    rng = np.random.default_rng(0)
    slices = [draw_subject(label, 1, STANDARD_SIZE, rng)[0] for label in CLASSES]
    slices += [slices[-1][30:, :-50], rng.random((32, 32)), np.zeros((32, 32))]
    return {
        "pixels" if len(sizes) == 1 else f"pixels_{size}": torch.from_numpy(
            np.stack([resize(to_uint8(each), size) for each in slices])[:, None].repeat(channels, 1)
        )
        for size in sizes
    }
