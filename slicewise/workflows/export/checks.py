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


def trial_inputs(module: FromPixels) -> dict[str, Tensor]:
    """Phantoms of every class, noise and a blank, at each size and under the inputs' names."""
    rng, channels = np.random.default_rng(0), max(len(module.recipe.sequences), 1)
    slices = [draw_subject(label, 1, STANDARD_SIZE, rng)[0] for label in CLASSES]
    slices += [slices[-1][30:, :-50], rng.random((32, 32)), np.zeros((32, 32))]
    inputs = {
        "pixels" if len(module.sizes) == 1 else f"pixels_{size}": torch.from_numpy(
            np.stack([resize(to_uint8(each), size) for each in slices])[:, None].repeat(channels, 1)
        )
        for size in module.sizes
    }
    if module.takes_present:
        inputs["present"] = torch.ones(len(slices), channels, dtype=torch.bool)
        inputs["present"][1, 0] = False
    return inputs | _trial_covariates(module.recipe, len(slices))


def trial_evidence(recipe: Recipe) -> dict[str, Tensor]:
    """The pooling's inputs for a made-up subject, of whose slices every third has no vote."""
    features = _typical_features(recipe)
    evidence = recipe.pooling.evidence(recipe.probabilities(features), features)
    votes = torch.arange(len(features)) % 3 > 0
    return {"evidence": evidence, "votes": votes} | _trial_covariates(recipe, len(features))


def _trial_covariates(recipe: Recipe, rows: int) -> dict[str, Tensor]:
    if not recipe.fusion:
        return {}
    shape = rows, len(recipe.fusion.joint) - 1
    return {"covariates": torch.randn(shape, generator=torch.Generator().manual_seed(0))}


def _typical_features(recipe: Recipe) -> Tensor:
    """Rows like the training data's, from which phantoms may lie too far to try a head on."""
    novelty, seeded = recipe.novelty, torch.Generator().manual_seed(0)
    along = torch.randn(_TYPICAL_ROWS, len(novelty.variances), generator=seeded)
    scaled = (along * novelty.variances.sqrt()) @ novelty.axes.T
    return novelty.scale.mean + novelty.scale.deviation * scaled


def check_heads(recipe: Recipe, twin: Recipe) -> None:
    """Refuse a traceable twin whose heads are not the recipe's."""
    features = _typical_features(recipe)
    check_close("probabilities", twin.probabilities(features), recipe.probabilities(features))


def check_outputs(module: FromPixels, inputs: Sequence[Tensor], found: Sequence[Tensor]) -> float:
    """Refuse outputs that are not the module's. Return the largest difference in a probability."""
    probabilities, unfamiliar, verdict, *_, features = found
    end_to_end, after_features = module(*inputs), module.from_features(features, *inputs)
    # Rounding can send a feature down another branch of a tree, so the head gets the same ones.
    scale = module.recipe.novelty.scale
    is_rounding = (scale(features) - scale(end_to_end[-1])).square().mean().sqrt() < _ROUNDING
    check_close("probabilities", probabilities, (after_features if is_rounding else end_to_end)[0])
    check_close("unfamiliar scores", unfamiliar.log1p(), after_features[1].log1p())
    check_close("verdicts", verdict.nan_to_num(-1), after_features[2].nan_to_num(-1))
    return _largest(probabilities, end_to_end[0])


def check_close(what: str, found: Tensor, expected: Tensor) -> None:
    if not (difference := _largest(found, expected)) <= TOLERANCE:
        raise SlicewiseError(
            f"The exported {what} differ from the checkpoint's by {difference:.2g}, and the limit "
            f"is {TOLERANCE}, so nothing was written. {INSTEAD}"
        )


def _largest(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).abs().max())
