"""Choosing the slices to explain, and writing the maps, the ranking and the report."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from slicewise.runs.config import ConfigSource, load_config
from slicewise.runs.inference import open_checkpoint
from slicewise.runs.model import Model
from slicewise.runs.opening import announce
from slicewise.runs.results import skipped_notes
from slicewise.runs.tables import likeliest_findings, patient_keys
from slicewise.runs.targets import check_targets
from slicewise.workflows.explain.explainer import Explainer
from slicewise.workflows.segment import mask_names
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.outcomes import probability_columns
from slicewise_core.evaluation.subjects import DECIDING_SLICES, subject_numbers
from slicewise_core.features.screening import open_for
from slicewise_core.files import atomic_path, write_csv, write_text
from slicewise_core.progress import progress_bar
from slicewise_core.report.explanation import MOST_PICTURES, explanation_page, picture_pair

logger = logging.getLogger(__name__)

MAX_SLICES = 24
FOLDER, INDEX, RANKING, REPORT = "heatmaps", "heatmaps.csv", "feature_ranking.csv", "report.html"

_SAMPLE = 500
_NO_MAPS = (
    "This model measures whole volumes, so there are no heat maps. `slicewise predict --report` "
    "shows the measurements that mattered to each patient."
)
_COLUMNS = [
    *("path", "slice", "prediction", "probability", "unfamiliar", "heatmap", "peak", "explained"),
    *("subject", "verdict", "verdict_probability", "deciding", "weight"),
]


@dataclass
class Explanation:
    """What `explain` wrote: `maps` and `ranking` are its two tables."""

    method: str
    maps: pd.DataFrame
    ranking: pd.DataFrame
    notes: list[str]
    report: Path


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
        max_slices: The most slices to draw, first those that decided a patient's verdict.
        config: Settings of the data and the device.
        settings: Dotted keys and their values.
        overwrite: Replace results that are in `out`.
        trust: Class paths of your own that the checkpoint may use.
    """
    if max_slices < 0:
        raise SlicewiseError(f"--max_slices cannot be negative, but is {max_slices}.")
    model, job = open_checkpoint(checkpoint, load_config(config, source, settings), trust)
    max_slices = 0 if model.read.volumes else max_slices
    folder = Path(out).expanduser()
    everything = open_for(model.recipe.extractors, job.data.source_options, labelled=False)
    check_targets(folder, [INDEX, RANKING, REPORT], everything.files_read(), overwrite)
    announce(everything, job.device)

    slices = everything.subset(_sample(everything, max_slices))
    features = model.features(slices)
    table = _with_verdicts(model, slices, features)
    order = _in_turns(table["prediction"], slices.table["blank"])
    rows = np.sort(_deciding_first(table, order)[:max_slices])
    drawn = slices.subset(rows)
    names = [f"{FOLDER}/{name}" for name in mask_names(drawn.table)]
    check_targets(folder, names, everything.files_read(), overwrite)

    maps = table.iloc[rows].reset_index(drop=True).assign(heatmap=names, peak=0.0)
    maps["explained"] = maps["finding"].where(maps["deciding"] > 0, maps["prediction"])
    # Under attention, what decides a verdict is not what predicts a slice.
    explainers = {
        decided: Explainer(model, of_verdicts=decided) for decided in {*(maps["deciding"] > 0)}
    } or {False: Explainer(model)}
    method = " and ".join(sorted({each.method for each in explainers.values()}))
    if not model.read.volumes:
        logger.info("Drawing %d of %d slices, by %s.", len(rows), len(everything), method)
    ranking = explainers[max(explainers)].ranking(features[order[:_SAMPLE]])
    pictures = {}
    with progress_bar("Drawing heat maps", len(rows)) as advance:
        for decided, explainer in explainers.items():
            some = np.flatnonzero((maps["deciding"] > 0) == decided)
            classes = maps["explained"][some].tolist()
            for heat in explainer.draw(drawn.subset(some), features[rows[some]], classes):
                maps.loc[row := some[heat.row], "peak"] = heat.peak
                with atomic_path(folder / names[row]) as partial:
                    heat.image.save(partial)
                if row < MOST_PICTURES:
                    pictures[row] = picture_pair(heat.pixels, heat.image)
                advance(1)

    maps = maps[_COLUMNS]
    notes = [*_cap_notes(maps, len(everything), model.read.volumes), *skipped_notes(everything)]
    page = explanation_page(
        title=folder.absolute().name,
        method=method,
        pooling=model.recipe.pooling.describe(),
        maps=maps,
        pictures=[pictures[row] for row in sorted(pictures)],
        ranking=ranking,
        notes=notes,
    )
    write_csv(folder / INDEX, maps)
    write_csv(folder / RANKING, ranking)
    write_text(folder / REPORT, page)
    return Explanation(method, maps, ranking, notes, folder / REPORT)


def _sample(slices: SliceSet, max_slices: int) -> np.ndarray:
    """The rows of whole subjects at random: enough to rank on, and to draw deciding slices of."""
    owners = subject_numbers(patient_keys(slices))
    shuffled = np.random.default_rng(0).permutation(owners.max() + 1)
    sizes = np.bincount(owners)[shuffled]
    has_enough = (sizes.cumsum() - sizes >= _SAMPLE) & (
        np.minimum(sizes, DECIDING_SLICES).cumsum() - DECIDING_SLICES >= max_slices
    )
    return np.flatnonzero(np.isin(owners, shuffled[~has_enough]))


def _with_verdicts(model: Model, slices: SliceSet, features: Tensor) -> pd.DataFrame:
    """Each slice with its subject's verdict. A subject's only slice does not count as deciding."""
    table, subjects = model.predict_patients(slices, features)
    columns, owners = probability_columns(model.classes), subject_numbers(patient_keys(slices))
    own = subjects.iloc[owners].reset_index(drop=True)
    return table.assign(
        owner=owners,
        probability=table[columns].max(axis=1),
        verdict=own["prediction"],
        finding=likeliest_findings(own, model.classes, model.recipe.pooling.negative),
        verdict_probability=own[columns].max(axis=1),
        deciding=table["deciding"].where(own["slices"] > 1, 0),
    )


def _deciding_first(table: pd.DataFrame, order: np.ndarray) -> np.ndarray:
    """Move the deciding rows to the front, subject by subject, with the verdicts taking turns."""
    deciding = table[table["deciding"] > 0]
    subjects = deciding.drop_duplicates("owner").set_index("owner")
    turns = pd.Index(_in_turns(subjects["verdict"], subjects["unfamiliar"]))
    first = deciding.index[np.lexsort((deciding["deciding"], turns.get_indexer(deciding["owner"])))]
    return pd.unique(np.concatenate([first, order]))


def _in_turns(predictions: pd.Series, blank: pd.Series) -> np.ndarray:
    """Row positions, shuffled so that the classes take turns and blank slices come last."""
    rows = pd.DataFrame({"blank": blank, "name": predictions}).sample(frac=1, random_state=0)
    rows["turn"] = rows.groupby(["blank", "name"]).cumcount()
    return rows.sort_values(["blank", "turn", "name"]).index.to_numpy(copy=True)


def _cap_notes(maps: pd.DataFrame, total: int, of_volumes: bool) -> list[str]:
    notes = []
    if of_volumes:
        notes.append(_NO_MAPS)
    elif len(maps) < total:
        how = "at random from each predicted class"
        if maps["deciding"].any():
            how = "first those that decided a patient's verdict"
        notes.append(
            f"Only {len(maps):,} of the {total:,} slices are drawn, {how}. For all of them, add "
            f"--max_slices {total}."
        )
    if total > _SAMPLE:
        notes.append(f"The features are ranked on a random sample of at most {_SAMPLE} slices.")
    return notes
