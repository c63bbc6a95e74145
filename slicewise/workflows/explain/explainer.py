"""Heat maps and feature rankings of a model, by the method that suits it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

from lightning_modules import EstimatorHead
from slicewise.runs.model import Model
from slicewise_core.data.options import View
from slicewise_core.data.slices import SliceSet
from slicewise_core.explain.gradcam import find_layer, grad_cam
from slicewise_core.explain.importance import rank_features
from slicewise_core.explain.occlusion import occlusion
from slicewise_core.features.network import Network
from slicewise_core.report.explanation import overlay

_SLICES_PER_STEP = 4
_FLOAT_ERROR = 1e-4
_FAINT = 0.2  # Log-odds. Occlusion maps that peak lower are not scaled up to full colour.


class HeatMap(NamedTuple):
    """A row's position, its pixels at their own size, those under the map, and the map's peak."""

    row: int
    pixels: np.ndarray
    image: Image.Image
    peak: float


class Explainer:
    """Explains a model's predictions, by Grad-CAM if it is made of networks and torch heads.

    Args:
        model: The model. Its covariates take no part.
        of_verdicts: Explain what a slice adds to its subject's verdict. Under attention, that is
            not the slice's own prediction.
    """

    def __init__(self, model: Model, of_verdicts: bool = False) -> None:
        self.model, self.attends = model, of_verdicts and model.recipe.pooling.kind == "attention"
        self.recipe = model.recipe.to(model.device).requires_grad_(False).eval()
        self.layers = self._find_layers()
        self.method = "Grad-CAM" if self.layers else "occlusion"

    def _find_layers(self) -> list[tuple[Network, nn.Module]]:
        recipe, layers = self.recipe, []
        if not self.attends and any(isinstance(each, EstimatorHead) for each in recipe.modules()):
            return []
        for each in recipe.extractors:
            if not isinstance(each, Network):
                return []
            if (layer := find_layer(each, self.model.device)) is None:
                return []
            layers.append((each, layer))
        usual = recipe.novelty.scale.mean[None].clone().requires_grad_()
        return layers if self.logits(usual).requires_grad else []

    def logits(self, features: Tensor) -> Tensor:
        if self.attends:
            return self.recipe.pooling.attend(features)[:, : len(self.recipe.classes)]
        return self.recipe.scores(features) / self.recipe.temperature

    def heat(self, slices: SliceSet, features: Tensor, targets: Tensor) -> Tensor:
        """(N, h, w) evidence for each slice's target class; a map spans its whole slice."""
        features, targets = features.to(self.model.device), targets.to(self.model.device)
        if self.layers:
            return grad_cam(self.layers, self.logits, slices, features, targets)[:, 0].relu().cpu()
        gains = occlusion(self.recipe.extractors, self.logits, slices, targets, features.device)
        return gains.where(gains > _FLOAT_ERROR, 0)[:, 0].cpu()

    def draw(self, slices: SliceSet, features: Tensor, classes: Sequence[str]) -> Iterator[HeatMap]:
        """Yield the evidence for a class of each slice, over the first sequence that it has."""
        targets = torch.tensor([self.recipe.classes.index(name) for name in classes])
        for start in range(0, len(slices), _SLICES_PER_STEP):
            rows = np.arange(start, min(start + _SLICES_PER_STEP, len(slices)))
            some = slices.subset(rows)
            heats = self.heat(some, features[rows], targets[rows]).numpy()
            for (place,), pixels, _ in some.channel().batches(View(size=None), pixels_per_batch=1):
                peak = float(heats[place].max())
                full = (peak if self.layers else max(peak, _FAINT)) or 1
                image = overlay(pixels[0, 0], heats[place] / full)
                yield HeatMap(start + place, pixels[0, 0], image, peak)

    def ranking(self, features: Tensor) -> pd.DataFrame:
        recipe, features = self.recipe, features.to(self.model.device)
        return rank_features(
            self.logits, features, recipe.novelty, recipe.feature_names, recipe.classes
        )
