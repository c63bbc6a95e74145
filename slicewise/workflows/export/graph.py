"""A recipe as one module that can be traced, and the reasons why some cannot."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from lightning_modules import EstimatorHead, Recipe, Stack
from slicewise_core.data.options import View
from slicewise_core.errors import SlicewiseError
from slicewise_core.estimators.torch_forms import Form, logits_form
from slicewise_core.features.sequences import unwrapped

INSTEAD = "Use the checkpoint itself, with `slicewise predict` or `slicewise.load`."

_MOST_BYTES = 2 * 10**9  # An ONNX file is one protobuf message, which ends at 2 GiB.


class FromPixels(nn.Module):
    """A recipe that takes its slices once for each size that its extractors read."""

    outputs = ("probabilities", "unfamiliar", "features")

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.sizes = sorted({each.view.size or 0 for each in recipe.extractors})

    def forward(self, *pixels: Tensor) -> tuple[Tensor, ...]:
        extractors = self.recipe.extractors
        parts = [each(pixels[self.sizes.index(each.view.size or 0)]) for each in extractors]
        features = torch.cat(parts, 1)
        return self.recipe.probabilities(features), self.recipe.novelty(features), features


def traceable(recipe: Recipe) -> Recipe:
    """Copy a recipe, with its scikit-learn heads in torch. Refuse one that cannot go whole."""
    if (size := sum(each.nbytes for each in recipe.parameters())) > _MOST_BYTES:
        raise SlicewiseError(f"This model has {size / 1e9:.1f} GB of weights; ONNX holds 2 GB.")
    for called, part in _parts(recipe):
        for extractor in part.extractors:
            if extractor.view.size is None or extractor.view != View(extractor.view.size):
                raise SlicewiseError(
                    f"{called} uses {type(unwrapped(extractor)).__name__}, which needs masks, raw "
                    "values, spacing or scans at their own size. ONNX export takes uint8 slices "
                    f"of a fixed size only. {INSTEAD}"
                )
    twin = copy.deepcopy(recipe)
    for called, part in _parts(twin):
        if isinstance(part, EstimatorHead):
            try:
                form = logits_form(part.pipeline, len(part.classes))
            except SlicewiseError as error:
                raise SlicewiseError(f"{called} cannot be exported: {error}. {INSTEAD}") from error
            part.scores = partial(_in_float64, form)  # type: ignore[method-assign]
    return twin


def _in_float64(form: Form, features: Tensor) -> Tensor:
    return form(features.double()).float()


def _parts(recipe: Recipe, called: str = "This model") -> Iterator[tuple[str, Recipe]]:
    """Each recipe that has extractors of its own, and what a message calls it."""
    if not isinstance(recipe, Stack):
        yield called, recipe
        return
    for name, member in zip(recipe.names, recipe.listed, strict=True):
        yield from _parts(member, f"The stack's member {name!r}")
