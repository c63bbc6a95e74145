"""Gathering what each patient's page shows, and writing the pages."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from PIL import Image, ImageFilter

from slicewise.runs.tables import likeliest_findings, patient_keys
from slicewise_core.data.covariates import Covariate
from slicewise_core.data.options import View
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.studies.listed import Remark
from slicewise_core.files import write_text
from slicewise_core.progress import progress_bar
from slicewise_core.report.patients import (
    INDEX,
    About,
    Panel,
    Patient,
    index_page,
    page_names,
    patient_page,
    picture,
)

if TYPE_CHECKING:
    from slicewise.workflows.explain import Explainer

# A subject, and whether it is the path of a scan that has no ID.
Key = tuple[str, bool]

_UNFAMILIAR_SHOWN = 3
_MEASUREMENTS_SHOWN = 5
_OUTLINE = (255, 200, 0)


class Pages:
    """The patients of a source, and the name of each one's page.

    Args:
        slices: What was read.
    """

    def __init__(self, slices: SliceSet) -> None:
        self.slices = slices
        self.rows: dict[Key, list[int]] = defaultdict(list)
        for row, (subject, path) in enumerate(patient_keys(slices).itertuples(index=False)):
            self.rows[subject or path, not subject].append(row)
        self.remarks: dict[Key, list[Remark]] = defaultdict(list)
        for remark in slices.remarks:
            key = remark.subject or remark.path, not remark.subject
            self.remarks[key].append(remark)
            if remark.subject:  # Also a patient of whom nothing could be read gets a page.
                self.rows.setdefault(key, [])
        self.names = dict(zip(self.rows, page_names(list(self.rows)), strict=True))
        self.unowned = sum(each.failed and not each.subject for each in slices.remarks)

    @property
    def files(self) -> list[str]:
        return [INDEX, *self.names.values()]

    def write(self, folder: Path, verdicts: "Verdicts", about: About) -> None:
        """Write each patient's page, and then the index."""
        listed = []
        with progress_bar("Writing pages", len(self.rows)) as advance:
            for key, rows in self.rows.items():
                patient = verdicts.patient(key, self.slices, rows) if rows else Patient(*key)
                self._add_remarks(patient, self.remarks[key])
                write_text(folder / self.names[key], patient_page(patient, about))
                listed.append(patient.index_row(self.names[key]))
                advance(1)
        page = index_page(listed, about, self.slices.summary(), self.slices.failures)
        write_text(folder / INDEX, page)

    def _add_remarks(self, patient: Patient, remarks: list[Remark]) -> None:
        for path, _, text, failed in remarks:
            if failed:
                patient.left_out.append(f"{path} could not be used: {text}")
            else:
                is_unused = text.startswith("Left out")
                (patient.left_out if is_unused else patient.remarks).append(f"{path}: {text}.")
        patient.unowned_failures = self.unowned


@dataclass
class Verdicts:
    """A model's predictions, as the pages need them.

    Attributes:
        model: A recipe or an `ExportedModel`.
        negative: The number of its class that means "nothing found".
        table: The slices, from `predict_patients`.
        patients: The subjects, from the same.
        features: Each slice's.
        explainer: Draws the heat maps, if the model can have any.
    """

    model: Any
    negative: int | None
    table: pd.DataFrame
    patients: pd.DataFrame
    features: Any = None
    explainer: "Explainer | None" = None

    @cached_property
    def _by_key(self) -> dict[Key, dict[str, Any]]:
        findings = likeliest_findings(self.patients, self.model.classes, self.negative)
        rows = self.patients.assign(finding=findings).to_dict("records")
        return {(row["subject"], row["inferred"]): row for row in rows}

    def patient(self, key: Key, slices: SliceSet, rows: list[int]) -> Patient:
        """Gather the page of the patient who has these rows."""
        own, pooled = slices.subset(rows), self._by_key[key]
        table = self.table.iloc[rows].reset_index(drop=True)
        patient = Patient(
            *key, pooled["prediction"], pooled["finding"], left_out=_missing_sequences(own)
        )
        patient.remarks = _covariates(own, self.model.covariates)
        patient.slices = table = table.assign(
            blank=own.table["blank"],
            numbered=own.table["is_volume"] & (not own.options.volumes),
            probability=table[f"p_{patient.explained}"],
        )
        show: Callable[[SliceSet, dict[str, Any]], Panel]
        show = _volume_panel if own.options.volumes else _slice_panel
        records = table.to_dict("records")
        odd = np.flatnonzero(table["unfamiliar"] & ~table["blank"])
        spread = np.array_split(odd, min(len(odd), _UNFAMILIAR_SHOWN) or 1)
        shown = [part[len(part) // 2] for part in spread if len(part)]
        patient.unfamiliar = [show(own.subset(row), records[row]) for row in shown]
        if not patient.verdict:
            return patient

        patient.probabilities = {name: pooled[f"p_{name}"] for name in self.model.classes}
        patient.flagged = pooled.get("flagged")
        deciding = table["deciding"][table["deciding"] > 0].sort_values().index.to_numpy(copy=True)
        patient.deciding = [show(own.subset(row), records[row]) for row in deciding]
        if self.explainer:
            features = self.features[np.take(rows, deciding)]
            if own.options.volumes:
                patient.measurements = _measurements(self.explainer, features[:1])
            else:
                _add_heat(patient, self.explainer, own.subset(deciding), features)
        return patient


def describe_model(
    path: str | Path, model: Any, pooling: str, slices: SliceSet, method: str = ""
) -> About:
    """Gather what all pages say of a model.

    Args:
        path: Its file.
        model: A recipe or an `ExportedModel`.
        pooling: A sentence on its pooling.
        slices: What it was given.
        method: How its heat maps are made, if it has any.
    """
    chosen = slices.options.slices
    facts = {
        "Model": "/".join(Path(path).absolute().parts[-2:]),
        "Classes": ", ".join(model.classes),
        "Sequences": ", ".join(model.sequences),
        "Slices": "" if chosen == "all" else f"Of a volume only {chosen} are read.",
        "Written": f"{datetime.now():%Y-%m-%d %H:%M}, by Slicewise {version('slicewise')}",
    }
    facts = {name: text for name, text in facts.items() if text}
    whole = slices.options.volumes
    return About(facts, method, pooling, whole, model.operating_point)


def _missing_sequences(own: SliceSet) -> list[str]:
    lacking = {
        (path, name): None
        for path, present in zip(patient_keys(own)["group"], own.present(), strict=True)
        for name, is_there in zip(own.sequences, present, strict=False)
        if not is_there
    }
    return [
        f"The model also takes {name}, which the study of {path} lacks." for path, name in lacking
    ]


def _covariates(own: SliceSet, covariates: list[Covariate]) -> list[str]:
    given = ((each.name, each.cells(own.covariates).unique()) for each in covariates)
    return [
        f"The verdict also rests on {name}: {', '.join(cell or 'not given' for cell in cells)}."
        for name, cells in given
    ]


def _spacing(one: SliceSet, row: int = 0) -> list[float]:
    return one.table[["row_mm", "column_mm"]].iloc[row].tolist()


def _slice_panel(one: SliceSet, row: dict[str, Any]) -> Panel:
    """The one slice of a set, in each sequence that it has."""
    channels = next(one.batches(View(size=None))).pixels[0]
    named = zip(one.sequences or [""], channels, one.present()[0], strict=True)
    pictures = {
        name: picture(Image.fromarray(pixels), _spacing(one))
        for name, pixels, is_there in named
        if is_there
    }
    return Panel(row, pictures)


def _volume_panel(one: SliceSet, row: dict[str, Any]) -> Panel:
    """Three slices of the one volume of a set: through its mask if it has one, else its head."""
    count = one.grid(0).shape[0]
    every = one.subset([0] * count)
    every = replace(every, table=every.table.assign(slice=range(count))).channel()
    planes = list(every.batches(View(size=None, masks=True), pixels_per_batch=1))
    marked = [each for each in planes if each.masks is not None and each.masks.any()]
    among = marked or [each for each in planes if each.pixels.any()] or planes
    pictures = {}
    for (number,), pixels, masks in (among[len(among) * quarter // 4] for quarter in (1, 2, 3)):
        image = Image.fromarray(pixels[0, 0]).convert("RGB")
        if marked and masks is not None:
            around = Image.fromarray(masks[0, 0]).convert("L").filter(ImageFilter.MaxFilter(3))
            image.paste(_OUTLINE, mask=Image.fromarray((np.asarray(around) > 0) & ~masks[0, 0]))
        pictures[f"slice {number}"] = picture(image, _spacing(one))
    return Panel(row, pictures, "The outline is the mask that came with it." if marked else "")


def _add_heat(patient: Patient, explainer: "Explainer", slices: SliceSet, features: Any) -> None:
    for row, _, image, peak in explainer.draw(slices, features, [patient.explained] * len(slices)):
        panel = patient.deciding[row]
        pictures = panel.pictures | {"heat map": picture(image, _spacing(slices, row))}
        patient.deciding[row] = Panel(panel.row, pictures, "" if peak else "No part stands out.")


def _measurements(explainer: "Explainer", features: Any) -> list[dict[str, Any]]:
    """The leader of each group of features that matters most to one volume."""
    recipe, ranking = explainer.recipe, explainer.ranking(features)
    leaders = ranking[ranking["importance"] > 0].drop_duplicates("group").head(_MEASUREMENTS_SHOWN)
    columns = [recipe.feature_names.index(name) for name in leaders["feature"]]
    usual = recipe.novelty.scale.mean[columns].tolist()
    return leaders.assign(value=features[0, columns].tolist(), usual=usual).to_dict("records")
