"""`explain`: where a model looks, and which features it relies on."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn

from lightning_modules import EstimatorHead
from slicewise.runs.config import ConfigSource, load_config
from slicewise.runs.inference import open_checkpoint
from slicewise.runs.model import Model
from slicewise.runs.opening import announce
from slicewise.runs.results import skipped_notes
from slicewise.runs.targets import check_targets
from slicewise.workflows.segment import mask_names
from slicewise_core.data.options import View
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.outcomes import probability_columns
from slicewise_core.explain.gradcam import find_layer, grad_cam
from slicewise_core.explain.importance import rank_features
from slicewise_core.explain.occlusion import occlusion
from slicewise_core.features.network import Network
from slicewise_core.files import atomic_path, write_csv, write_text
from slicewise_core.progress import progress_bar
from slicewise_core.report.explanation import MOST_PICTURES, explanation_page, overlay, picture_pair

logger = logging.getLogger(__name__)

MAX_SLICES = 24
FOLDER, INDEX, RANKING, REPORT = "heatmaps", "heatmaps.csv", "feature_ranking.csv", "report.html"

_SAMPLE = 500
_SLICES_PER_STEP = 4
_FLOAT_ERROR = 1e-4
_FAINT = 0.2  # Log-odds. Occlusion maps that peak lower are not scaled up to full colour.


@dataclass
class Explanation:
    """What `explain` wrote: `maps` and `ranking` are its two tables."""

    method: str
    maps: pd.DataFrame
    ranking: pd.DataFrame
    notes: list[str]
    report: Path


class Explainer:
    """Explains a model's predictions, by Grad-CAM if it is made of networks and torch heads."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.recipe = model.recipe.to(model.device).requires_grad_(False).eval()
        self.layers = self._find_layers()
        self.method = "Grad-CAM" if self.layers else "occlusion"

    def _find_layers(self) -> list[tuple[Network, nn.Module]]:
        recipe, layers = self.recipe, []
        if any(isinstance(each, EstimatorHead) for each in recipe.modules()):
            return []
        for each in recipe.extractors:
            if not isinstance(each, Network):
                return []
            if (layer := find_layer(each, self.model.device)) is None:
                return []
            layers.append((each, layer))
        usual = recipe.novelty.scale.mean[None].clone().requires_grad_()
        return layers if recipe.scores(usual).requires_grad else []

    def logits(self, features: Tensor) -> Tensor:
        return self.recipe.scores(features) / self.recipe.temperature

    def heat(self, slices: SliceSet, features: Tensor) -> Tensor:
        """(N, h, w) evidence for each slice's predicted class; a map spans its whole slice."""
        features = features.to(self.model.device)
        targets = self.logits(features).argmax(1)
        if self.layers:
            return grad_cam(self.layers, self.logits, slices, features, targets)[:, 0].relu().cpu()
        gains = occlusion(self.recipe.extractors, self.logits, slices, targets, features.device)
        return gains.where(gains > _FLOAT_ERROR, 0)[:, 0].cpu()

    def ranking(self, features: Tensor) -> pd.DataFrame:
        recipe, features = self.recipe, features.to(self.model.device)
        return rank_features(
            self.logits, features, recipe.novelty, recipe.feature_names, recipe.classes
        )


def explain(
    checkpoint: str | Path,
    source: str | Path | None = None,
    *,
    out: str | Path,
    max_slices: int = MAX_SLICES,
    config: ConfigSource = (),
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    trust: Sequence[str] = (),
) -> Explanation:
    """Write heat maps, a ranking of the features, and a report.

    Args:
        checkpoint: The model.
        source: A file, a folder or a manifest.
        out: The folder for the results.
        max_slices: The most slices to draw, shared among the predicted classes.
        config: Settings of the data and the device.
        settings: Dotted keys and their values.
        overwrite: Replace results that are in `out`.
        trust: Class paths of your own that the checkpoint may use.
    """
    if max_slices < 0:
        raise SlicewiseError(f"--max_slices cannot be negative, but is {max_slices}.")
    model, job = open_checkpoint(checkpoint, load_config(config, source, settings), trust)
    if model.read.volumes:
        raise SlicewiseError(
            "This model measures whole volumes, and `explain` works on slices. "
            "`slicewise features --ckpt_path` writes what it measures."
        )
    folder = Path(out).expanduser()
    everything = job.data.source_options.open(labelled=False)
    check_targets(folder, [INDEX, RANKING, REPORT], everything.files_read(), overwrite)
    announce(everything, job.device)

    slices = everything.subset(_sample(everything, max(_SAMPLE, max_slices)))
    features = model.features(slices)
    table = model.predict_slices(slices, features)
    order = _in_turns(table["prediction"], slices.table["blank"])
    rows = np.sort(order[:max_slices])
    drawn = slices.subset(rows)
    names = [f"{FOLDER}/{name}" for name in mask_names(drawn.table)]
    check_targets(folder, names, everything.files_read(), overwrite)

    explainer = Explainer(model)
    logger.info("Drawing %d of %d slices, by %s.", len(rows), len(everything), explainer.method)
    ranking = explainer.ranking(features[order])
    peaks, pictures = np.zeros(len(rows)), {}
    for row, pixels, heat in _maps(explainer, drawn, features[rows]):
        peaks[row] = heat.max()
        full = heat.max() if explainer.layers else max(heat.max(), _FAINT)
        image = overlay(pixels, heat / (full or 1))
        with atomic_path(folder / names[row]) as partial:
            image.save(partial)
        if row < MOST_PICTURES:
            pictures[row] = picture_pair(pixels, image)

    table["probability"] = table[probability_columns(model.classes)].max(axis=1)
    maps = table.iloc[rows][["path", "slice", "prediction", "probability", "unfamiliar"]]
    maps = maps.reset_index(drop=True).assign(heatmap=names, peak=peaks)
    notes = [*_cap_notes(len(rows), len(slices), len(everything)), *skipped_notes(everything)]
    page = explanation_page(
        title=folder.absolute().name,
        method=explainer.method,
        maps=maps,
        pictures=[pictures[row] for row in sorted(pictures)],
        ranking=ranking,
        notes=notes,
    )
    write_csv(folder / INDEX, maps)
    write_csv(folder / RANKING, ranking)
    write_text(folder / REPORT, page)
    return Explanation(explainer.method, maps, ranking, notes, folder / REPORT)


def _sample(slices: SliceSet, count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(len(slices))[:count])


def _in_turns(predictions: pd.Series, blank: pd.Series) -> np.ndarray:
    """Row positions, shuffled so that the classes take turns and blank slices come last."""
    rows = pd.DataFrame({"blank": blank, "name": predictions}).sample(frac=1, random_state=0)
    rows["turn"] = rows.groupby(["blank", "name"]).cumcount()
    return rows.sort_values(["blank", "turn", "name"]).index.to_numpy(copy=True)


def _maps(
    explainer: Explainer, slices: SliceSet, features: Tensor
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each row's position, its pixels at their own size, and its heat."""
    with progress_bar("Drawing heat maps", len(slices)) as advance:
        for start in range(0, len(slices), _SLICES_PER_STEP):
            rows = np.arange(start, min(start + _SLICES_PER_STEP, len(slices)))
            some = slices.subset(rows)
            heat = explainer.heat(some, features[rows]).numpy()
            for places, pixels, _ in some.channel().batches(View(size=None), pixels_per_batch=1):
                yield start + places[0], pixels[0, 0], heat[places[0]]
            advance(len(rows))


def _cap_notes(drawn: int, sampled: int, total: int) -> list[str]:
    notes = []
    if drawn < total:
        notes.append(
            f"Only {drawn:,} of the {total:,} slices are drawn, at random from each predicted "
            f"class. For all of them, add --max_slices {total}."
        )
    if sampled < total:
        notes.append(f"The features are ranked on a random sample of at most {sampled:,} slices.")
    return notes
