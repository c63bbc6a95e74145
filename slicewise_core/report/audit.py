"""The audit's page."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from slicewise_core.audit.probes import covariate_scores, is_inflated, is_shortcut
from slicewise_core.data.slices import SliceSet
from slicewise_core.report.page import render, thumbnail_uri
from slicewise_core.splitting.groups import Grouping

_EXAMPLES = 6
_STRIP = 8


@dataclass
class Picture:
    uri: str
    name: str
    label: str
    part: str


@dataclass
class Gallery:
    """A few examples, each of images that belong side by side, out of `total`."""

    examples: list[list[Picture]]
    total: int


def audit_page(
    audit: dict[str, Any], slices: SliceSet, grouping: Grouping, *, keeps_split: bool
) -> str:
    """Render a full audit. `keeps_split` says whether its manifest has a split column."""
    offenders, scores, table = audit["offenders"], audit["scores"], slices.table

    def gallery(examples: Sequence[Sequence[int]], count: int = _EXAMPLES) -> Gallery:
        shown = [_pictures(slices, rows) for rows in _spread(examples, count)]
        return Gallery(shown, len(examples))

    def most_different(cluster: list[dict[str, Any]], column: str) -> list[int]:
        rows = [member["row"] for member in cluster]
        others = (row for row in rows if table[column].iat[row] != table[column].iat[rows[0]])
        return [rows[0], next(others, rows[1])]

    leaks = {
        column: {
            kind: gallery([[pair["test"]["row"], pair["train"]["row"]] for pair in pairs])
            for kind, pairs in kinds.items()
            if pairs
        }
        for column, kinds in offenders["overlap"].items()
    }
    return render(
        "audit.html",
        title="Data audit",
        audit=audit,
        flagged={
            "headers": is_shortcut(scores["headers"]),
            "outline": is_shortcut(scores["outline"]),
            "random_split": is_inflated(scores["random_split"], scores["grouped_split"]),
        },
        covariates=[(name, s, is_shortcut(s)) for name, s in covariate_scores(scores).items()],
        leaks=leaks,
        conflicts=gallery([most_different(c, "label") for c in offenders["conflicts"]], 12),
        copies=gallery([most_different(c, "pixel_hash") for c in offenders["copies"]]),
        patients=gallery(_inferred_patients(slices, grouping), 5),
        odd={
            reason: gallery([[member["row"]] for member in members])
            for reason, members in offenders["odd"].items()
        },
        keeps_split=keeps_split,
    )


def _inferred_patients(slices: SliceSet, grouping: Grouping) -> list[list[int]]:
    """Some distinct images of each group that was linked from pixels, largest group first."""
    rows = pd.DataFrame({"group": grouping.groups, "image": grouping.copies})
    rows = rows[slices.table["subject"].eq("").groupby(rows["group"]).transform("any")]
    groups = rows.drop_duplicates("image").groupby("group").groups.values()
    linked = sorted((group.tolist() for group in groups if len(group) > 1), key=len, reverse=True)
    return [_spread(group, _STRIP) for group in linked]


def _spread(items: Sequence[Any], count: int) -> list[Any]:
    """Up to `count` items from all along the list, since its first few are often of one kind."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _pictures(slices: SliceSet, rows: Sequence[int]) -> list[Picture]:
    records = slices.table.iloc[list(rows)].to_dict("records")
    return [
        Picture(
            thumbnail_uri(pixels),
            f"{row['path']}, slice {row['slice']}" if row["is_volume"] else row["path"],
            row["label"],
            row["split"] or (row["fold"] and f"fold {row['fold']}"),
        )
        for row, pixels in zip(records, slices.pixels(np.array(rows)), strict=True)
    ]
