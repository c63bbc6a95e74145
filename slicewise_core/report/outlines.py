"""The report on a set of outlines."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from slicewise_core.data.slices import SliceSet
from slicewise_core.data.stacks import lesion_sequence, stream_stacks
from slicewise_core.evaluation.overlap import pool
from slicewise_core.files import write_text
from slicewise_core.ops.morphology import erode
from slicewise_core.report.page import data_uri, decimal, percent, render
from slicewise_core.segmentation.outlines import unpack

FOUND_COLOUR, GIVEN_COLOUR = (255, 96, 0), (0, 170, 255)

_SLICES_SHOWN = 5
_LARGEST_PICTURE = 512, 512


def draw_outlines(pixels: Tensor, found: Tensor, truth: Tensor | None, shown: int = 0) -> Tensor:
    """Draw boolean (N, H, W) masks on (N, C, H, W) uint8 slices, as (N, H, W, 3) pictures.

    Args:
        pixels: The slices.
        found: Outlined in orange.
        truth: Outlined in blue.
        shown: The channel to draw on. A slice that lacks it shows the brightest of the others.
    """
    grey = pixels[:, shown]
    grey = grey.where(grey.amax((1, 2), keepdim=True) > 0, pixels.amax(1))
    pictures, thickness = grey[..., None].expand(-1, -1, -1, 3), max(1, min(grey.shape[1:]) // 256)
    for masks, colour in ((truth, GIVEN_COLOUR), (found, FOUND_COLOUR)):
        if masks is not None:
            edge = masks & ~erode(masks, thickness)
            pictures = pictures.new_tensor(colour).where(edge[..., None], pictures)
    return pictures


def score_rows(metrics: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Return each score's name, its value with any 95% interval, and what it was taken over."""

    def shown(value: float | None, limits: Sequence[float] | None, form: Any = decimal) -> str:
        return form(value) + (f" ({form(limits[0])} to {form(limits[1])})" if limits else "")

    def counted(count: int, one: str) -> str:
        return f"{count:,} {one}{'s' * (count != 1)}"

    def mean(key: str, form: Any = decimal) -> str:
        return shown(metrics[key], metrics["intervals"][key], form)

    unit = "group" if metrics["n_inferred"] else "patient"
    patients = f"{counted(metrics['n_subjects'], unit)} with a lesion"
    free, healthy = metrics["n_lesion_free_slices"], metrics["n_lesion_free_subjects"]
    rows = []
    if metrics["n_subjects"]:
        rows += [
            (f"Mean Dice per {unit}", mean("dice"), patients),
            (f"Median Dice per {unit}", decimal(metrics["median_dice"]), patients),
            *(
                (f"Mean Dice of label {label}", shown(each["dice"], each["interval"]), over)
                for label, each in metrics["per_label"].items()
                for over in [f"{counted(each['n'], unit)} with it"]
            ),
            (
                "Mean Dice per slice",
                mean("slice_dice"),
                f"{counted(metrics['n_slices'] - free, 'slice')} with a lesion",
            ),
            (
                f"Median 95% Hausdorff distance, {metrics['hd95_unit']}",
                decimal(metrics["hd95"], 1),
                patients,
            ),
            ("Median error of the lesion's size", f"{metrics['volume_error']:.1%}", patients),
        ]
        if metrics["volume_error_ml"] is not None:
            rows.append(("Mean volume error, ml", decimal(metrics["volume_error_ml"], 1), patients))
        rows.append(
            (f"{unit.title()}s whose lesion was missed", f"{metrics['n_missed']:,}", patients)
        )
    if free:
        share = mean("marked_share", percent)
        rows.append(("Lesion-free slices with a mark", share, counted(free, "slice")))
    if healthy:
        marked = f"{metrics['n_marked_subjects']:,}"
        rows.append((f"Lesion-free {unit}s with a mark", marked, counted(healthy, unit)))
    return rows


def write_outline_report(
    path: Path,
    *,
    title: str,
    metrics: Mapping[str, Any],
    table: pd.DataFrame | None,
    slices: SliceSet,
    training: Sequence[Any] = (),
    config: str = "",
) -> None:
    """Write one HTML file that needs no network and no script.

    Args:
        path: The file to write.
        title: The page's heading.
        metrics: What `score_outlines` gave, with any `notes`, `method`, `about` and `as_given`.
        table: The scored slices, indexed by their rows in `slices`.
        slices: Where the pictures come from.
        training: Plots of the training.
        config: The run's settings as YAML.
    """
    as_given = metrics.get("as_given")
    page = render(
        "outlines.html",
        title=title,
        about=metrics.get("about"),
        notes=metrics.get("notes"),
        method=metrics.get("method"),
        scores=score_rows(metrics) if "n_slices" in metrics else [],
        as_given=score_rows(as_given) if as_given else [],
        folds=metrics.get("folds"),
        examples=_examples(table, slices) if table is not None and len(table) else [],
        training=training,
        config=config,
    )
    write_text(path, page)


def _examples(table: pd.DataFrame, slices: SliceSet) -> list[dict[str, Any]]:
    """The best, the median and the worst patient, each on slices spread over what is marked."""
    ranked = pool(table, "group").query("true_area > 0").sort_values("dice", kind="stable")
    places = {len(ranked) - 1: "Best", (len(ranked) - 1) // 2: "Median", 0: "Worst"}
    examples = []
    for place, heading in places.items() if len(ranked) else ():
        patient = ranked.iloc[place]
        own = table[(table["group"] == patient.name) & (table["area"] + table["true_area"] > 0)]
        steps = (np.arange(_SLICES_SHOWN) + 0.5) * len(own) / _SLICES_SHOWN
        chosen = own.iloc[np.unique(steps.astype(int))]
        pictures = chosen.assign(
            uri=_pictures(slices.subset(chosen.index), chosen["outline"]),
            in_volume=slices.table["is_volume"].to_numpy()[chosen.index],
        )
        name = patient["subject"] or patient["path"]
        shown = {"name": name, "dice": patient["dice"], "pictures": pictures.to_dict("records")}
        examples.append(shown | {"heading": heading})
    return examples


def _pictures(slices: SliceSet, outlines: pd.Series) -> list[str]:
    uris = {}
    for rows, pixels, labels, _ in stream_stacks(slices):
        found = np.stack([unpack(outlines.iloc[row], pixels.shape[2:]) for row in rows])
        truth = None if labels is None else torch.from_numpy(labels > 0)
        grey, marked = torch.from_numpy(pixels), torch.from_numpy(found)
        drawn = draw_outlines(grey, marked, truth, lesion_sequence(slices)).numpy()
        for row, picture in zip(rows, drawn, strict=True):
            image, content = Image.fromarray(picture), io.BytesIO()
            image.thumbnail(_LARGEST_PICTURE)
            image.save(content, format="PNG")
            uris[row] = data_uri("image/png", content)
    return [uris[row] for row in range(len(slices))]
