"""The slices that an audit points at: copies, leaks across a split, and odd images."""

from typing import Any

import numpy as np
import pandas as pd

from slicewise_core.data.slices import SliceSet
from slicewise_core.splitting.fingerprints import SIDE, is_blank
from slicewise_core.splitting.groups import Grouping
from slicewise_core.splitting.overlap import shares_value


def copy_clusters(slices: SliceSet, grouping: Grouping) -> pd.DataFrame:
    """Per image with copies: its `rows`, and the counts `size`, `labels` and `versions`."""
    table = slices.table.assign(image=grouping.copies, row=np.arange(len(slices)))
    return (
        table[table.duplicated("image", keep=False)]
        .groupby("image")
        .agg(
            rows=("row", list),
            size=("row", "size"),
            labels=("label", "nunique"),
            versions=("pixel_hash", "nunique"),
        )
        .sort_values("size", ascending=False, kind="stable")
    )


def held_out_parts(slices: SliceSet) -> dict[str, list[tuple[np.ndarray, np.ndarray]]]:
    """The (test rows, other rows) that the source gives, by `split` and by `fold`."""
    split, fold = (slices.table[name].to_numpy(dtype=object) for name in ("split", "fold"))
    given = {"split": (split, {"test"} & set(split)), "fold": (fold, set(fold) - {""})}
    return {
        column: [
            (np.flatnonzero(values == name), np.flatnonzero((values != name) & (values != "")))
            for name in sorted(names)
        ]
        for column, (values, names) in given.items()
        if names
    }


def leaking_pairs(
    slices: SliceSet, grouping: Grouping, test: np.ndarray, seen: np.ndarray
) -> list[tuple[str, int, int]]:
    """Pair each test row that leaks with its closest kind of relative: (kind, test, seen)."""
    table = slices.table
    identical = table["pixel_hash"].to_numpy(dtype=object) + grouping.copies.astype(str)
    known = table["subject"].ne("").to_numpy()
    pairs = []
    for kind, values, eligible in (
        ("identical", identical, True),
        ("near_copy", grouping.copies, True),
        ("subject", grouping.groups, known),
        ("inferred", grouping.groups, True),
    ):
        usable = np.broadcast_to(eligible, len(table))
        others = seen[usable[seen]]
        row_of_value = dict(zip(values[others].tolist(), others.tolist(), strict=True))
        found = usable[test] & shares_value(values, test, others)
        pairs += [(kind, row, row_of_value[values[row]]) for row in test[found].tolist()]
        test = test[~found]
    return pairs


def odd_images(slices: SliceSet, grouping: Grouping) -> dict[str, list[int]]:
    """The rows that stand out from their set, by reason. A row is listed once."""
    prints = grouping.fingerprints
    width, height = (slices.table[name].to_numpy(dtype=np.float64) for name in ("width", "height"))
    aspect, side = np.log(width / height), np.sqrt(width * height)
    corners = np.median(prints[:, [0, SIDE - 1, -SIDE, -1]], axis=1)
    reasons = {
        "blank": is_blank(prints),
        "bright border": corners > np.median(corners) + 100,
        "unusual proportions": np.abs(aspect - np.median(aspect)) > np.log(1.6),
        "very small": side < np.median(side) / 4,
        "unlike the rest": _is_outlier(prints),
    }
    first_reason = np.select(list(reasons.values()), list(reasons), "")
    rows = {reason: np.flatnonzero(first_reason == reason).tolist() for reason in reasons}
    return {reason: found for reason, found in rows.items() if found}


def _is_outlier(prints: np.ndarray) -> np.ndarray:
    """Mark thumbnails that lie far from the set's median one."""
    coarse = prints.reshape(-1, 8, SIDE // 8, 8, SIDE // 8).mean(axis=(2, 4)).reshape(-1, 64)
    distance = np.abs(coarse - np.median(coarse, axis=0)).mean(axis=1)
    middle, upper = np.quantile(distance, [0.5, 0.9])
    return distance > max(upper + 3 * (upper - middle), 2 * middle, 20)


def describe_row(table: pd.DataFrame, row: int) -> dict[str, Any]:
    path, index, label = (table[name].iat[row] for name in ("path", "slice", "label"))
    return {"row": int(row), "path": path, "slice": int(index), "label": label}
