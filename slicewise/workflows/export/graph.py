"""A recipe as one module that can be traced, and the reasons why some cannot."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from lightning_modules import EstimatorHead, Recipe, Stack
from slicewise_core.data.options import View
from slicewise_core.data.studies.found import ONE_SIGNAL_PIXEL_IN, SIGNAL_LEVEL
from slicewise_core.errors import SlicewiseError
from slicewise_core.estimators.torch_forms import Form, logits_form
from slicewise_core.evaluation.subjects import LEAST_VOTES
from slicewise_core.features.identity import identity
from slicewise_core.features.sequences import PerSequence, unwrapped

INSTEAD = "Use the checkpoint itself, with `slicewise predict` or `slicewise.load`."

_MOST_BYTES = 2 * 10**9  # An ONNX file is one protobuf message, which ends at 2 GiB.


class FromEvidence(nn.Module):
    """A recipe's pooling of one subject. It takes evidence, votes, and covariates if it has any."""

    outputs = ("verdict", "weights")

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.verdicts = recipe.verdicts

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        evidence, votes, *covariates = inputs
        rows = torch.arange(votes.shape[0]).where(votes, -1)
        verdicts, weights = self.verdicts(evidence, next(iter(covariates), None), rows[None])
        return verdicts[0], weights[0]


class FromPixels(nn.Module):
    """A whole recipe. It takes slices at each of its `sizes`, then `present`, then covariates.

    Attributes:
        sizes: Those that its extractors read.
        takes_present: Whether it must be told which sequences a study has.
    """

    outputs = ("probabilities", "unfamiliar", "verdict", "weights", "evidence", "features")

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, self.pooling = recipe, FromEvidence(recipe)
        self.sizes = sorted({each.view.size or 0 for each in recipe.extractors})
        self.takes_present = any(isinstance(each, PerSequence) for each in recipe.extractors)
        # Members and folds often share an extractor, which the graph then holds once.
        self.keys = [identity(unwrapped(each), recipe.device) for each in recipe.extractors]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        parts, done = [], dict[str, Tensor]()
        for key, each in zip(self.keys, self.recipe.extractors, strict=True):
            if key not in done:
                pixels = inputs[self.sizes.index(each.view.size or 0)]
                done[key] = each.of_each(pixels) if isinstance(each, PerSequence) else each(pixels)
            if isinstance(each, PerSequence):
                parts.append(each.filled(done[key], inputs[len(self.sizes)]))
            else:
                parts.append(done[key])
        return self.from_features(torch.cat(parts, 1), *inputs)

    def from_features(self, features: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Compute the outputs, for which the batch is one subject's slices."""
        recipe, covariates = self.recipe, inputs[len(self.sizes) + self.takes_present :]
        logits = recipe.scores(features) / recipe.temperature
        probabilities = recipe.fused(logits, next(iter(covariates), None)).softmax(1)
        evidence = recipe.pooling.evidence(logits.softmax(1), features)
        unfamiliar = recipe.novelty(features)
        # The rules of `Summary.of` and of `voters`, which work on NumPy's arrays.
        signal = (inputs[0] > SIGNAL_LEVEL).float().mean((2, 3)).amax(1)
        filled = signal * ONE_SIGNAL_PIXEL_IN >= 1
        votes = filled & (unfamiliar <= 1)
        votes = votes & (votes.float().sum() / filled.float().sum() >= LEAST_VOTES)
        verdict, weights = self.pooling(evidence, votes, *covariates)
        verdict = verdict.where(weights.sum() > 0, torch.nan)
        return probabilities, unfamiliar, verdict, weights, evidence, features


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
