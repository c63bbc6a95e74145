"""The tables of a prediction, whether a checkpoint or an ONNX file made it. No torch here."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from slicewise_core.data.slices import SliceSet
from slicewise_core.evaluation.operating_point import OperatingPoint, flag
from slicewise_core.evaluation.outcomes import probability_columns
from slicewise_core.evaluation.subjects import pool_subjects, verdict_columns


def class_table(
    slices: SliceSet, classes: Sequence[str], probabilities: np.ndarray
) -> pd.DataFrame:
    """Return each slice's `path`, `slice`, `prediction` and `p_<class>`."""
    table = slices.table[["path", "slice"]].assign(
        prediction=np.array(classes, dtype=object)[probabilities.argmax(axis=1)]
    )
    return table.join(pd.DataFrame(probabilities, columns=probability_columns(classes)))


def slice_table(
    slices: SliceSet,
    classes: Sequence[str],
    point: OperatingPoint | None,
    probabilities: np.ndarray,
    unfamiliar: np.ndarray,
) -> pd.DataFrame:
    """Return `class_table` with `unfamiliar` and, given an operating point, `flagged`."""
    table = class_table(slices, classes, probabilities)
    table["unfamiliar"] = unfamiliar | slices.table["blank"].to_numpy()
    if point:
        table["flagged"] = flag(table, classes, point)
    return table


def likeliest_findings(
    subjects: pd.DataFrame, classes: Sequence[str], negative: int | None
) -> np.ndarray:
    """Return the class to explain for each subject. "Nothing found" has no place in a scan."""
    names = np.array([name for number, name in enumerate(classes) if number != negative], object)
    return names[subjects[probability_columns(list(names))].to_numpy().argmax(axis=1)]


def patient_keys(slices: SliceSet) -> pd.DataFrame:
    """Return each row's `subject`, and as `group` the path that stands in where that is blank."""
    rows = slices.table
    return rows[["subject"]].assign(group=rows["scan"].where(rows["scan"] != "", rows["path"]))


def patient_tables(
    slices: SliceSet,
    classes: Sequence[str],
    point: OperatingPoint | None,
    table: pd.DataFrame,
    add_verdicts: Callable[[pd.DataFrame], pd.DataFrame],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a row per slice, with its part in the verdict, and a row per subject.

    Args:
        slices: The slices.
        classes: The model's classes.
        point: Its operating point.
        table: From `slice_table`.
        add_verdicts: Pools that table's subjects, and calls `with_verdicts`.
    """
    table = add_verdicts(table.join(patient_keys(slices)))
    subjects = pool_subjects(table, classes).drop(columns="group")
    if point and "subjects" in point:
        flagged = pd.Series(flag(subjects, classes, point, "subjects"), dtype="boolean")
        subjects["flagged"] = flagged.where(subjects["prediction"] != "")
    table["subject"] = table["subject"].where(table["subject"] != "", table["group"])
    return table.drop(columns=["group", *verdict_columns(classes)]), subjects
