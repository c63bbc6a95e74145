"""A page for each patient's verdict, and the index of those pages."""

import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from slicewise_core.data.cache import digest
from slicewise_core.report.page import data_uri, render

INDEX = "index.html"

_PICTURE_SIDE = 384
_LONGEST_NAME = 60
_RESERVED = re.compile(r"index|con|prn|aux|nul|(com|lpt)\d", re.IGNORECASE)  # Ours and Windows'.


class Panel(NamedTuple):
    """One slice: its row of the table, its pictures by caption, and a remark on them."""

    row: dict[str, Any]
    pictures: dict[str, str]
    remark: str = ""


@dataclass
class Patient:
    """All that a patient's page shows.

    Attributes:
        subject: The ID, or the path of a scan that has none.
        inferred: Whether it is a path.
        verdict: The class, or "" for none.
        explained: The class that the heat maps are for.
        probabilities: Each class's, if there is a verdict.
        flagged: Whether the patient is past the model's threshold, if it has one.
        slices: The patient's rows, with `path`, `slice`, whether it is `numbered`, `blank`,
            `unfamiliar`, `deciding`, `weight` and the `probability` of the explained class.
        deciding: The slices that decided, or sections of a volume that was measured whole.
        unfamiliar: Some of the slices that had no vote.
        left_out: Sentences on files and sequences that the verdict is without.
        remarks: Other sentences on how the files were read.
        unowned_failures: How many of the source's files failed and have no known subject.
        measurements: For a volume, the leading rows of `rank_features`.
    """

    subject: str
    inferred: bool = False
    verdict: str = ""
    explained: str = ""
    probabilities: dict[str, float] = field(default_factory=dict)
    flagged: bool | None = None
    slices: pd.DataFrame = field(default_factory=pd.DataFrame)
    deciding: list[Panel] = field(default_factory=list)
    unfamiliar: list[Panel] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    unowned_failures: int = 0
    measurements: list[dict[str, Any]] = field(default_factory=list)

    @property
    def voters(self) -> int:
        return int((~self.slices["unfamiliar"]).sum()) if len(self.slices) else 0

    def index_row(self, page: str) -> dict[str, Any]:
        names = "subject", "inferred", "verdict", "flagged", "voters"
        return {name: getattr(self, name) for name in names} | {
            "page": page,
            "probability": self.probabilities.get(self.verdict),
            "slices": len(self.slices),
            "incomplete": bool(self.left_out),
        }


class About(NamedTuple):
    """What the pages of one prediction share.

    Attributes:
        facts: The model, the source and the like, by name.
        method: How the heat maps were made; "" if there are none.
        pooling: A sentence on how slices make a verdict.
        whole: Whether the model measures whole volumes.
        point: The model's operating point, if it has one.
    """

    facts: dict[str, str]
    method: str
    pooling: str
    whole: bool
    point: dict[str, Any] | None


def page_names(subjects: Sequence[tuple[str, bool]]) -> list[str]:
    """Name a file for each (subject, inferred), which no other shares on any file system."""
    counts = Counter(subject.casefold() for subject, _ in subjects)
    names = []
    for subject, inferred in subjects:
        plain = "_".join(re.findall(r"[A-Za-z0-9][A-Za-z0-9_-]*", subject))[-_LONGEST_NAME:]
        if _RESERVED.fullmatch(plain) or not plain:
            plain = f"patient_{plain}"
        is_unique = plain == subject and counts[subject.casefold()] == 1
        mark = "" if is_unique else f".{digest(subject, str(inferred))[:12]}"
        names.append(f"{plain}{mark}.html")
    return names


def picture(image: Image.Image, spacing: Sequence[float]) -> str:
    """A slice as a data URI, in its true proportions if its (row, column) spacing is known."""
    steps = np.asarray(spacing[::-1], float)
    sides = np.multiply(image.size, steps if (steps > 0).all() else 1)
    width, height = (sides * _PICTURE_SIDE / sides.max()).round().clip(1).astype(int)
    content = io.BytesIO()
    image.resize((width, height), Image.Resampling.BICUBIC).save(content, "JPEG", quality=85)
    return data_uri("image/jpeg", content)


def number_ranges(numbers: Sequence[int]) -> str:
    """Write sorted numbers as ranges.

    >>> number_ranges([0, 1, 2, 7, 9, 10])
    '0–2, 7, 9–10'
    """
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)


def patient_page(patient: Patient, about: About) -> str:
    """Render one patient's page. It names no other patient."""
    slices, unused = patient.slices, {}
    if len(slices):
        unused = {
            "blank": _places(slices[slices["blank"]]),
            "unfamiliar": _places(slices[slices["unfamiliar"] & ~slices["blank"]]),
        }
    return render(
        "patient.html",
        title=patient.subject,
        patient=patient,
        about=about,
        bars=slices.to_dict("records"),
        unused={kind: places for kind, places in unused.items() if places},
        index=INDEX,
    )


def _places(rows: pd.DataFrame) -> list[str]:
    places = []
    for path, same in rows.groupby("path", sort=False):
        word = "slice" if len(same) == 1 else "slices"
        numbered = f", {word} {number_ranges(sorted(same['slice']))}"
        places.append(f"{path}{numbered if same['numbered'].any() else ''}")
    return places


def index_page(
    rows: Sequence[dict[str, Any]],
    about: About,
    summary: Sequence[str],
    failures: Sequence[tuple[str, str]],
) -> str:
    """Render the list of patients.

    Args:
        rows: Each patient's `index_row`.
        about: What the pages share.
        summary: What was understood of the source, and what was left out of it.
        failures: The path of each file that could not be used, and why.
    """
    return render(
        "patients.html",
        title=f"{len(rows):,} patient{'s' * (len(rows) != 1)}",
        rows=rows,
        about=about,
        counts=Counter(row["verdict"] for row in rows).most_common(),
        has_flags=any(row["flagged"] is not None for row in rows),
        understood=summary,
        failures=failures,
    )
