"""Scores of outlines against the user's masks, patient by patient.

The tables here are those of `segmentation.outlines`, with a `group` for each patient, and a `block`
for what intervals take to be independent.
"""

from typing import Any

import numpy as np
import pandas as pd

from slicewise_core.evaluation.intervals import Estimate, Rate, estimate

OVERALL = ("dice", "median_dice", "slice_dice", "hd95", "volume_error", "marked_share")

_AREAS = ("area", "true_area", "overlap")


def dice(table: pd.DataFrame, suffix: str = "") -> pd.Series:
    """Return each row's Dice. It is NaN, and never 1, where both masks are empty."""
    found, truth, overlap = (table[name + suffix] for name in _AREAS)
    return 2 * overlap / (found + truth).where(found + truth > 0)


def labels_of(table: pd.DataFrame) -> list[str]:
    """List the labels that were measured one by one."""
    return [name.removeprefix("area_") for name in table if name.startswith("area_")]


def pool(table: pd.DataFrame, by: str) -> pd.DataFrame:
    """Sum the slices of each `scan` or `group`, and score the sums.

    Millilitres and `hd95` are means over a patient's scans. Where some scans state their spacing,
    `hd95` leaves out those that do not.
    """
    is_free, in_mm = table["true_area"] == 0, table["hd95_unit"] == "mm"
    suffixes = ["", *(f"_{label}" for label in labels_of(table))]
    amounts = table[[name + suffix for suffix in suffixes for name in _AREAS]].assign(
        slices=1, lesion_free=is_free, marked=is_free & (table["area"] > 0)
    )
    sums = amounts.groupby(table[by], sort=False).sum(min_count=1)
    areas = {f"millilitres{suffix}": f"area{suffix}" for suffix in suffixes}
    volumes = pd.DataFrame(
        {
            name: table[area] * table["voxel_ml"]
            for name, area in (areas | {"true_millilitres": "true_area"}).items()
        }
    )
    scans = [table[by].to_numpy(), table["scan"].to_numpy()]
    distances = table["hd95"].where(in_mm | ~in_mm.any())
    per_scan = volumes.groupby(scans).sum(min_count=1).assign(hd95=distances.groupby(scans).first())
    scores = {f"dice{suffix}": dice(sums, suffix) for suffix in suffixes}
    firsts = table.groupby(table[by], sort=False)[table.columns.difference([*amounts, "hd95", by])]
    return firsts.first().join([sums, per_scan.groupby(level=0).mean()]).assign(**scores)


def score_outlines(table: pd.DataFrame) -> dict[str, Any]:
    """Score the slices that have a mask. The result is plain data, in which None is undefined.

    Dice, `hd95` and `volume_error` are over the patients with a lesion, and `slice_dice` is over
    the slices with one. `marked_share` is the share of lesion-free slices that got a mark.
    """
    everyone = pool(table, "group")
    patients, is_free = everyone[everyone["true_area"] > 0], table["true_area"] == 0
    means = {
        "dice": _mean(patients["dice"], patients),
        "slice_dice": _mean(dice(table)[~is_free], table),
        "marked_share": _mean(table["area"][is_free] > 0, table),
    }
    healthy = everyone.drop(patients.index)
    plain = {
        "median_dice": patients["dice"].median(),
        "hd95": patients["hd95"].median(),
        "volume_error": (patients["area"] / patients["true_area"] - 1).abs().median(),
        "volume_error_ml": (patients["millilitres"] - patients["true_millilitres"]).abs().mean(),
    }
    metrics: dict[str, Any] = {name: each.value for name, each in means.items()}
    metrics |= {name: float(value) if np.isfinite(value) else None for name, value in plain.items()}
    metrics |= {
        "intervals": {name: each.interval for name, each in means.items()},
        "hd95_unit": "mm" if (table["hd95_unit"] == "mm").any() else "pixels",
        "n_slices": len(table),
        "n_lesion_free_slices": int(is_free.sum()),
        "n_subjects": len(patients),
        "n_inferred": int((patients["subject"] == "").sum()),
        "n_missed": int((patients["overlap"] == 0).sum()),
        "n_lesion_free_subjects": len(healthy),
        "n_marked_subjects": int((healthy["area"] > 0).sum()),
        "per_label": {},
    }
    for label in labels_of(table):
        having = patients[patients[f"true_area_{label}"] > 0]
        value, interval = _mean(having[f"dice_{label}"], having)
        metrics["per_label"][label] = {"dice": value, "interval": interval, "n": len(having)}
    if "fold" in table:
        metrics["folds"] = {
            name: score_outlines(rows.drop(columns="fold")) for name, rows in table.groupby("fold")
        }
    return metrics


def _mean(values: pd.Series, table: pd.DataFrame) -> Estimate:
    by_block = values.astype(float).groupby(table["block"].loc[values.index])
    return estimate([Rate.of(by_block.sum().to_numpy(), by_block.size().to_numpy())])
