"""A few lines that say what a table of slices holds."""

from collections.abc import Sequence

import pandas as pd

from slicewise_core.data.scans import ResampledScan, Study
from slicewise_core.data.sources.listing import some_of

_MOST_NAMES = 12


def describe(
    table: pd.DataFrame, studies: Sequence[Study], sequences: Sequence[str], whole: bool
) -> list[str]:
    """Count a table's subjects, studies, scans, slices, sequences, classes and masks.

    `whole` says that its rows are volumes.
    """
    known = table["subject"] != ""
    lone = table["scan"] == ""
    # The volumes of a subject's visit are one study. A picture is a study by itself.
    rows = pd.Series(range(len(table)), table.index).astype(str)
    visit = (table["subject"] + "\0" + table["study"]).where(known, table["scan"])
    visit = visit.where(~lone, "\0" + rows)
    scans = {
        scan.scan if isinstance(scan, ResampledScan) else scan
        for study in set(studies)
        for scan in study.channels
    } - {None}

    are_pictures = bool(lone.all()) and len(sequences) < 2
    unit = ("image", "images") if are_pictures else ("study", "studies")
    counts = [_count(visit.nunique(), *unit)]
    if not are_pictures:
        row = ("whole volume", "whole volumes") if whole else ("slice", "slices")
        counts += [_count(len(scans), "scan", "scans"), _count(len(table), *row)]
    if not known.any():
        lines = [f"{', '.join(counts)}; no subject IDs."]
    else:
        subjects = _count(table["subject"][known].nunique(), "subject", "subjects")
        unknown = visit[~known].nunique()
        without = f"; no subject ID for {_count(unknown, *unit)}" if unknown else ""
        lines = [f"{subjects}, {', '.join(counts)}{without}."]

    if sequences:
        present = "," + table["sequences"] + ","
        having = (visit[present.str.contains(f",{name},", regex=False)] for name in sequences)
        parts = (f"{name} ({v.nunique():,})" for name, v in zip(sequences, having, strict=True))
        lines.append(f"Sequences, with their {unit[1]}: {some_of(parts, _MOST_NAMES)}.")
    if labels := sorted(set(table["label"]) - {""}):
        per_class = visit.groupby(table["label"]).nunique()
        parts = (f"{label} ({per_class[label]:,})" for label in labels)
        lines.append(f"Classes, with their {unit[1]}: {some_of(parts, _MOST_NAMES)}.")
    if masked := visit[table["mask"] != ""].nunique():
        lines.append(f"Masks for {_count(masked, *unit)}.")
    return lines


def _count(number: int, one: str, several: str) -> str:
    return f"{number:,} {one if number == 1 else several}"
