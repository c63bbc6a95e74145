"""Outlining a source, and writing its masks, volumes and scores."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from slicewise.runs.targets import check_targets
from slicewise.workflows.segment.names import OVERLAYS, mask_names, volume_names
from slicewise.workflows.segment.writing import write_images, write_nifti
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.stacks import SliceStack, lesion_sequence, rows_of_studies
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.overlap import dice, pool, score_outlines
from slicewise_core.files import write_csv, write_json
from slicewise_core.report.outlines import draw_outlines, write_outline_report
from slicewise_core.segmentation.outlines import Segmenter, measure, outline_stacks, with_names
from slicewise_core.segmentation.solidity import SoliditySegmenter

TABLE, VOLUMES, SCORES, REPORT = "segmentation.csv", "volumes.csv", "scores.json", "report.html"

# Takes the slices and the measurements of those with a mask, and gives the metrics and the rows
# that they rest on.
Scorer = Callable[[SliceSet, pd.DataFrame], tuple[dict[str, Any], pd.DataFrame]]


def segment(
    slices: SliceSet,
    out: Path,
    *,
    segmenter: Segmenter | None = None,
    device: torch.device | str,
    overwrite: bool = False,
    scorer: Scorer | None = None,
) -> dict[str, Any]:
    """Write a mask and an overlay per slice, a NIfTI mask per volume, and tables of them.

    Where the user has given masks, the scores against them and a report are written too.

    Args:
        slices: The slices, with the sequences that the segmenter takes.
        out: The folder to write to.
        segmenter: A `UNet`'s, on `device`; by default the threshold method.
        device: Where to compute.
        overwrite: Replace earlier files.
        scorer: Leaves the patients that a model learned from out of the scores.

    Returns:
        `slices`; `empty`, the number in which nothing was found; `scored`, the number that came
        with a mask; `dice`, the mean over those with a lesion, or `None`; `table`, the table's
        path; `volumes`, their number; `notes`; and `scores`, as in scores.json, or `None`.
    """
    if slices.options.volumes:
        raise SlicewiseError("`segment` finds the volumes itself; leave --data.read.volumes out.")
    segmenter = segmenter or SoliditySegmenter()
    volumes = [rows for rows in rows_of_studies(slices) if slices.table["is_volume"].iat[rows[0]]]
    names, niftis = mask_names(slices.table), volume_names(slices.table, volumes)
    has_mask = np.array([bool(study.masked) for study in slices.studies])
    tables = [TABLE, *[VOLUMES] * bool(volumes), *[SCORES, REPORT] * bool(has_mask.any())]
    overlays = (f"{OVERLAYS}/{name}" for name in names)
    check_targets(out, [*tables, *names, *overlays, *niftis], slices.files_read(), overwrite)
    if REPORT in tables and (out / "metrics.json").exists():
        raise SlicewiseError(f"{out} holds a run, with a report of its own. Choose another --out.")

    nifti_of = {rows[0]: name for rows, name in zip(volumes, niftis, strict=True)}
    measured, labels = [], segmenter.labels
    for stack, found in outline_stacks(segmenter, slices, device):
        found = found.astype(np.min_scalar_type(max(labels)))
        _write_slices(out, names, slices, stack, found if len(labels) > 1 else found * 255)
        if stack.is_volume:
            _write_volume(out / nifti_of[stack.rows[0]], slices, stack, found)
        measured.append(measure(slices, stack, found, labels))
    table = _with_patients(with_names(slices, measured), slices)

    by_slice = table[["path", "slice"]].assign(mask=names, area=table["area"])
    write_csv(
        out / TABLE, by_slice.assign(dice=dice(table).round(4)) if has_mask.any() else by_slice
    )
    if volumes:
        firsts = slices.table.iloc[list(nifti_of)].assign(mask=niftis)
        write_csv(out / VOLUMES, _volume_table(table, firsts))
    lesions = dice(table)[table["true_area"] > 0]
    return {
        "slices": len(slices),
        "empty": int((table["area"] == 0).sum()),
        "scored": int(has_mask.sum()),
        "dice": float(lesions.mean()) if len(lesions) else None,
        "table": str(out / TABLE),
        "volumes": len(volumes),
        "notes": _volume_notes(slices, volumes, table),
        "scores": _write_scores(out, slices, table[has_mask], scorer) if has_mask.any() else None,
    }


def _write_slices(
    out: Path, names: list[str], slices: SliceSet, stack: SliceStack, masks: np.ndarray
) -> None:
    truth = None if stack.labels is None else torch.from_numpy(stack.labels > 0)
    pixels, found = torch.from_numpy(stack.pixels), torch.from_numpy(masks > 0)
    overlays = draw_outlines(pixels, found, truth, lesion_sequence(slices))
    write_images([out / names[row] for row in stack.rows], masks)
    write_images([out / OVERLAYS / names[row] for row in stack.rows], overlays.numpy())


def _write_volume(target: Path, slices: SliceSet, stack: SliceStack, found: np.ndarray) -> None:
    study = slices.studies[stack.rows[0]]
    whole = np.zeros(study.grid.shape, found.dtype)
    whole[slices.table["slice"].to_numpy()[stack.rows]] = found
    write_nifti(target, whole, study.grid, study.stored)


def _with_patients(table: pd.DataFrame, slices: SliceSet) -> pd.DataFrame:
    """Without an ID, a scan is a group of its own. Lone slices may be one patient's, though."""
    has_id = table["subject"] != ""
    groups = table["subject"].where(has_id, table["scan"])
    return table.assign(group=groups, block=groups.where(has_id | slices.table["is_volume"], ""))


def _volume_table(table: pd.DataFrame, firsts: pd.DataFrame) -> pd.DataFrame:
    """The content of volumes.csv, given each volume's first row and the name of its `mask`."""
    pooled = pool(table, "scan").loc[table["scan"][firsts.index]].set_axis(firsts.index)
    found = pooled.filter(regex="^millilitres")
    scores = pooled.filter(regex="^dice").join(pooled[["true_millilitres", "hd95", "hd95_unit"]])
    named = firsts[["subject", "study", "path", "mask"]].join(found.assign(voxels=pooled["area"]))
    return (named.join(scores) if pooled["true_area"].notna().any() else named).round(4)


def _volume_notes(slices: SliceSet, volumes: list[np.ndarray], table: pd.DataFrame) -> list[str]:
    partial = sum(len(rows) < slices.grid(rows[0]).shape[0] for rows in volumes)
    unknown = sum(np.isnan(table["voxel_ml"].iat[rows[0]]) for rows in volumes)
    counts = {
        "Volumes whose masks and millilitres cover only the slices that were chosen": partial,
        "Volumes that state no spacing, and so have no millilitres": unknown,
    }
    return [f"{what}: {count:,}." for what, count in counts.items() if count]


def _write_scores(
    out: Path, slices: SliceSet, table: pd.DataFrame, scorer: Scorer | None
) -> dict[str, Any]:
    metrics, shown = scorer(slices, table) if scorer else (score_outlines(table), table)
    metrics = {"notes": [], "method": []} | metrics
    write_json(out / SCORES, metrics)
    title = out.absolute().name
    write_outline_report(out / REPORT, title=title, metrics=metrics, table=shown, slices=slices)
    return metrics
