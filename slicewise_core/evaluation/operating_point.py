"""A threshold between "something found" and "nothing found", chosen on validation data."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.intervals import estimate
from slicewise_core.evaluation.outcomes import Outcomes, probability_columns
from slicewise_core.evaluation.subjects import is_representative, judged, pool_subjects

Target = Literal["specificity", "sensitivity"]
Unit = Literal["slices", "subjects"]
OperatingPoint = dict[str, Any]

# Matched against a class name's letters and digits, in lower case.
_NOTHING_FOUND = re.compile(
    r"(normal|healthy|control|negative)(s|controls?|brains?)?|cognitivelynormal|nc|cn|hc|no|none"
    r"|no[nt]?(brain)?(tumou?r|cancer|stroke|lesion|disease|dement(ed|ia)|impairment|finding)s?"
)


@dataclass(frozen=True)
class Aim:
    """What the threshold between "something found" and the negative class is chosen for.

    Attributes:
        target: The score to hold at `level`.
        level: A fraction between 0 and 1.
    """

    target: Target = "specificity"
    level: float = 0.95

    def __post_init__(self) -> None:
        if self.target not in get_args(Target) or not 0 < self.level < 1:
            raise SlicewiseError(
                "An operating point needs a specificity or a sensitivity between 0 and 1, such as "
                f"0.95, not {self.target} {self.level}."
            )


def find_negative_class(classes: Sequence[str], given: str | None = None) -> str | None:
    """Return the class that means "nothing found": the one given, or the only one named so.

    >>> find_negative_class(["glioma", "No Tumor"]), find_negative_class(["0", "1"])
    ('No Tumor', '0')
    """
    if given is not None:
        if str(given) not in classes:
            raise SlicewiseError(f"The negative class {given!r} is not in {list(classes)}.")
        return str(given)
    if set(classes) == {"0", "1"}:
        return "0"
    usual = [
        name for name in classes if _NOTHING_FOUND.fullmatch(re.sub(r"[\W_]", "", name.lower()))
    ]
    return usual[0] if len(usual) == 1 else None


def choose_operating_point(
    validation: pd.DataFrame,
    classes: Sequence[str],
    negative_class: str,
    *,
    target: Target = "specificity",
    level: float = 0.95,
    subjects: pd.DataFrame | None = None,
) -> OperatingPoint | None:
    """Choose the threshold at which new slices should reach `level` of specificity or sensitivity.

    A slice is flagged when the probabilities of all but the negative class sum to more than the
    threshold. Subjects get a threshold of their own, since their verdicts lie on another scale.

    Args:
        validation: Held-out predictions, with the columns that `evaluate` takes.
        classes: The model's classes.
        negative_class: The class that means "nothing found".
        target: The score to hold at `level`.
        level: A fraction between 0 and 1.
        subjects: The same columns for held-out subjects; by default pooled from `validation`.

    Returns:
        Plain values, fit for a checkpoint: the last three arguments, and under `slices` and, where
        they can be pooled, `subjects`, the `threshold` and the `n_groups` that it rests on.
        `None` if `validation` lacks negatives or positives.
    """
    if negative_class not in classes:
        raise SlicewiseError(f"The negative class {negative_class!r} is not in {list(classes)}.")
    point: OperatingPoint = {"negative_class": negative_class, **asdict(Aim(target, level))}
    if validation.empty:
        return None
    if subjects is None and is_representative(validation, negative_class):
        subjects = judged(pool_subjects(validation, classes, negative_class))
    tables = {"slices": validation}
    if subjects is not None and not subjects.empty:
        tables["subjects"] = subjects
    for unit, table in tables.items():
        outcomes = Outcomes.from_table(table, classes)
        scores = _suspicion(table, classes, negative_class)
        positive = outcomes.labels != list(classes).index(negative_class)
        if positive.any() and not positive.all():
            # Sensitivity is specificity with the scale and the sides turned round.
            sign, held = (1, ~positive) if target == "specificity" else (-1, positive)
            point[unit] = {
                "threshold": sign * _threshold(sign * scores, held, level),
                "n_groups": len(np.unique(outcomes.groups[held])),
            }
    return point if "slices" in point else None


def flag(
    predictions: pd.DataFrame, classes: Sequence[str], point: OperatingPoint, unit: Unit = "slices"
) -> np.ndarray:
    """Mark the rows past the threshold. `predictions` needs only the columns p_<class>."""
    return _suspicion(predictions, classes, point["negative_class"]) > point[unit]["threshold"]


def score_operating_point(
    predictions: pd.DataFrame,
    classes: Sequence[str],
    points: dict[str, Any],
    unit: Unit = "slices",
) -> dict[str, Any] | None:
    """Score predictions at a threshold that was chosen without them.

    Args:
        predictions: Slices, or pooled subjects, with the columns that `evaluate` takes.
        classes: The model's classes.
        points: What `choose_operating_point` gave; with a fold column, one for each fold by name.
        unit: What the rows are.

    Returns:
        The layout in docs/evaluation.md, or `None` if some row has no threshold.
    """
    outcomes = Outcomes.from_table(predictions, classes)
    flagged, used = np.zeros(len(outcomes), dtype=bool), []
    for rows in outcomes.rows_by_fold:
        part = predictions.iloc[rows]
        point = points.get(str(part["fold"].iloc[0])) if "fold" in part else points
        if point is None or unit not in point:
            return None
        flagged[rows] = flag(part, classes, point, unit)
        used.append(point)

    positive = outcomes.labels != list(classes).index(used[0]["negative_class"])
    scores = {
        "sensitivity": estimate([outcomes.rate(flagged, positive)]),
        "specificity": estimate([outcomes.rate(~flagged, ~positive)]),
        "ppv": estimate([outcomes.rate(positive, flagged)]),
        "npv": estimate([outcomes.rate(~positive, ~flagged)]),
    }
    return {
        **{name: used[0][name] for name in ("negative_class", "target", "level")},
        "thresholds": [point[unit]["threshold"] for point in used],
        "n_validation_groups": min(point[unit]["n_groups"] for point in used),
        "n_positive": int(positive.sum()),
        "n_negative": int((~positive).sum()),
        **{name: score.value for name, score in scores.items()},
        "intervals": {name: score.interval for name, score in scores.items()},
    }


def _suspicion(table: pd.DataFrame, classes: Sequence[str], negative_class: str) -> np.ndarray:
    positives = probability_columns([name for name in classes if name != negative_class])
    return table[positives].to_numpy(dtype=np.float64).sum(axis=1)


def _threshold(scores: np.ndarray, held: np.ndarray, level: float) -> float:
    """A value that a share `level` of new rows like the `held` ones should lie below."""
    ranked = np.sort(scores[held])
    # On average a new row lies below the k-th of n with probability k / (n + 1).
    highest = ranked[min(math.ceil(level * (len(ranked) + 1) - 1e-9), len(ranked)) - 1]
    above = scores[scores > highest]
    return float((highest + above.min()) / 2 if len(above) else np.nextafter(highest, np.inf))
