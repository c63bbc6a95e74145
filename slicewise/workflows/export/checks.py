"""Seeing that an exported graph computes what its checkpoint does."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_modules import Recipe
from slicewise.workflows.export.graph import INSTEAD, FromPixels
from slicewise_core.data.options import STANDARD_SIZE
from slicewise_core.data.phantoms import CLASSES, draw_subject
from slicewise_core.data.readers.intensity import resize, to_uint8
from slicewise_core.errors import SlicewiseError

# Usual differences are far smaller, but a resized pixel that falls on a half may round either way.
TOLERANCE = 5e-3

_ROUNDING = 1e-3  # In standard deviations of a feature.
_TYPICAL_ROWS = 64


def trial_inputs(sizes: Sequence[int], channels: int) -> dict[str, Tensor]:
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


def check_outputs(module: FromPixels, inputs: Sequence[Tensor], found: Sequence[Tensor]) -> float:
    """Refuse outputs that are not the module's. Return the largest difference in a probability."""
    recipe, expected = module.recipe, module(*inputs)
    difference = _largest(found[0], expected[0])
    # Rounding can send a feature down another branch of a tree, so the head then gets the same.
    drift = recipe.novelty.scale(found[2]) - recipe.novelty.scale(expected[2])
    if difference > TOLERANCE and drift.square().mean().sqrt() < _ROUNDING:
        check_close("probabilities", found[0], recipe.probabilities(found[2]))
    else:
        check_close("probabilities", found[0], expected[0])
    check_close("unfamiliar scores", found[1].log1p(), recipe.novelty(found[2]).log1p())
    return difference


def check_heads(recipe: Recipe, twin: Recipe) -> None:
    """Compare two recipes on features like their training data's, from which phantoms lie far."""
    novelty, seeded = recipe.novelty, torch.Generator().manual_seed(0)
    along = torch.randn(_TYPICAL_ROWS, len(novelty.variances), generator=seeded)
    scaled = (along * novelty.variances.sqrt()) @ novelty.axes.T
    features = novelty.scale.mean + novelty.scale.deviation * scaled
    check_close("probabilities", twin.probabilities(features), recipe.probabilities(features))


def check_close(what: str, found: Tensor, expected: Tensor) -> None:
    if not (difference := _largest(found, expected)) <= TOLERANCE:
        raise SlicewiseError(
            f"The exported {what} differ from the checkpoint's by {difference:.2g}, and the limit "
            f"is {TOLERANCE}, so nothing was written. {INSTEAD}"
        )


def _largest(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).abs().max())
