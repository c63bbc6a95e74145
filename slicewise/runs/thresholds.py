"""Giving a run's model its operating point."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from lightning_modules import Recipe
from slicewise.runs.job import Job
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.operating_point import (
    Aim,
    choose_operating_point,
    find_negative_class,
)
from slicewise_core.evaluation.outcomes import probability_columns


def negative_class_of(job: Job) -> str | None:
    """Return the class that means "nothing found". Refuse an aim that has no such class."""
    negative = find_negative_class(job.data.class_names, job.data.negative_class)
    if negative is None and job.aim != Aim():
        raise SlicewiseError(
            f"An operating point needs the class that means nothing found. Name one of "
            f"{job.data.class_names} with --data.negative_class."
        )
    return negative


def set_operating_point(job: Job, recipe: Recipe, rows: np.ndarray) -> None:
    """Choose a fitted recipe's threshold on the rows that it holds held-out scores of."""
    negative = negative_class_of(job)
    if negative is None or not recipe.held_out:
        return
    held_out, classes = recipe.held_out, recipe.classes

    def table(found: dict[str, Any], groups: Any) -> pd.DataFrame:
        probabilities, names = found["probabilities"].numpy(), np.array(classes, dtype=object)
        return pd.DataFrame(probabilities, columns=probability_columns(classes)).assign(
            prediction=names[probabilities.argmax(axis=1)],
            label=names[found["labels"].numpy()],
            group=groups,
        )

    found = held_out.get("subjects")
    subjects = table(found, found["owners"].numpy()) if found else pd.DataFrame()
    slices = table(held_out, job.data.grouping.groups[rows])
    recipe.operating_point = choose_operating_point(
        slices, classes, negative, subjects=subjects, **asdict(job.aim)
    )


def threshold_notes(job: Job, points: list[dict | None]) -> list[str]:
    """Say why a run whose classes allow an operating point has none."""
    if all(points) or (negative := negative_class_of(job)) is None:
        return []
    where = "each fold's" if len(points) > 1 else "the"
    return [
        f"There is no operating point: it needs {negative!r} and another class in {where} "
        "validation part."
    ]


def keep_aim(job: Job, recipe: Recipe) -> None:
    """Give a job the aim of a finished model, and refuse settings that ask for another."""
    asked = {name: getattr(job.aim, name) for name in job.given["operating_point"]}
    if job.data.negative_class is not None:
        asked["negative_class"] = str(job.data.negative_class)
    point = recipe.operating_point
    agrees = asked.items() <= point.items() if point else job.aim == Aim()
    if not agrees:
        raise SlicewiseError(
            "The operating point is chosen in training, and this checkpoint does not have the one "
            "asked for. Give --operating_point and --data.negative_class to `fit`."
        )
    if point:
        job.aim = Aim(point["target"], point["level"])
