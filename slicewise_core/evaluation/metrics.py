"""From a table of scored predictions to the content of metrics.json."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from slicewise_core.evaluation.intervals import Estimate, estimate
from slicewise_core.evaluation.operating_point import (
    Unit,
    find_negative_class,
    score_operating_point,
)
from slicewise_core.evaluation.outcomes import Outcomes
from slicewise_core.evaluation.paired import paired_test
from slicewise_core.evaluation.ranking import pair_auc
from slicewise_core.evaluation.scores import all_scores, confusion_matrix
from slicewise_core.evaluation.subjects import (
    is_representative,
    judged,
    pool_subjects,
    subject_keys,
)

__all__ = ["evaluate", "paired_test", "pool_subjects"]

OVERALL = ("accuracy", "balanced_accuracy", "error_rate", "macro_f1", "roc_auc", "log_loss", "ece")


def evaluate(
    predictions: pd.DataFrame,
    classes: Sequence[str],
    seed: int = 0,
    *,
    operating_point: dict[str, Any] | None = None,
    negative_class: str | None = None,
) -> dict[str, Any]:
    """Score predictions by slice, by fold and by subject, each with 95% intervals.

    Args:
        predictions: The columns label, prediction, group and p_<class>; subject, block, fold and
            unfamiliar if known.
        classes: The model's classes, which need not all occur.
        seed: Fixes the intervals of log loss and calibration error.
        operating_point: What `choose_operating_point` gave on validation data; with a fold column,
            one for each fold by name.
        negative_class: The class that means "nothing found", unless it has a usual name. A subject
            with slices of it and of one other class has the other.

    Returns:
        Plain values ready for JSON, with None where undefined. docs/evaluation.md has the layout.
    """

    def score(table: pd.DataFrame, unit: Unit) -> dict[str, Any]:
        scores = _unit_scores(Outcomes.from_table(table, classes), classes, seed, unit)
        at_point = operating_point and score_operating_point(table, classes, operating_point, unit)
        return scores | {"operating_point": at_point} if at_point else scores

    metrics = score(predictions, "slices")
    if "unfamiliar" in predictions:
        metrics["n_unfamiliar"] = int(predictions["unfamiliar"].eq(True).sum())
    if "fold" in predictions:
        folds = dict(list(predictions.groupby(predictions["fold"].astype(str))))
        metrics["folds"] = {
            name: _fold_scores(Outcomes.from_table(folds[name], classes), seed)
            for name in sorted(folds, key=lambda name: (len(name), name))  # 2 before 10
        }
    keys = subject_keys(predictions)
    if not keys["inferred"].all() or metrics["n_groups"] < len(predictions):
        negative = find_negative_class(classes, negative_class)
        labelled = pool_subjects(predictions, classes, negative)
        pooled, is_fair = judged(labelled), is_representative(predictions, negative)
        n_left_out = len(keys.drop_duplicates()) - len(labelled)
        noun = "group" if keys["inferred"].any() else "subject"
        notes = [
            _left_out_note(n_left_out, len(labelled), noun, is_fair and len(labelled) > 0),
            _no_verdict_note(len(labelled) - len(pooled), len(labelled), noun),
        ]
        metrics["subjects"] = {
            **(score(pooled, "subjects") if is_fair and len(pooled) else dict.fromkeys(OVERALL)),
            "n_subjects": len(pooled),
            "n_inferred": int(pooled["inferred"].sum()),
            "n_left_out": n_left_out,
            "n_no_verdict": len(labelled) - len(pooled),
            "negative_class": negative,
            "note": " ".join(filter(None, notes)) or None,
        }
    return metrics


def _no_verdict_note(count: int, total: int, noun: str) -> str | None:
    if not count:
        return None
    return (
        f"{count:,} of {total:,} {noun}s got no verdict, for being too unlike the training data, "
        f"and {'is' if count == 1 else 'are'} not in the score by {noun}."
    )


def _left_out_note(n_left_out: int, n_kept: int, noun: str, is_scored: bool) -> str | None:
    if not n_left_out:
        return None
    mixed = f"{n_left_out:,} of {n_left_out + n_kept:,} {noun}s"
    if is_scored:
        return f"The score by {noun} leaves out {mixed}, for having slices of several classes."
    verb = "has" if n_left_out == 1 else "have"
    return f"There is no score by {noun}: {mixed} {verb} slices of several classes."


def _unit_scores(
    outcomes: Outcomes, classes: Sequence[str], seed: int, unit: Unit
) -> dict[str, Any]:
    overall, by_class = all_scores(outcomes, seed)
    pairwise: dict[str, dict[str, Estimate]] = {name: {} for name in classes}
    for a, b in combinations(range(len(classes)), 2):
        area = estimate([pair_auc(outcomes, a, b)])
        pairwise[classes[a]][classes[b]] = pairwise[classes[b]][classes[a]] = area
    details = {"per_class": dict(zip(classes, by_class, strict=True)), "pairwise_auc": pairwise}

    values, confusion = _pick(details, "value"), confusion_matrix(outcomes)
    for name, support in zip(classes, confusion.sum(axis=1).tolist(), strict=True):
        values["per_class"][name]["support"] = support
    return {
        **_pick(overall, "value"),
        f"n_{unit}": len(outcomes),
        "n_groups": outcomes.n_groups,
        "n_blocks": int(outcomes.blocks.max()) + 1,
        "classes": list(classes),
        "majority": _majority_scores(outcomes, classes),
        **values,
        "confusion": confusion.tolist(),
        "intervals": _pick(overall | details, "interval"),
    }


def _fold_scores(outcomes: Outcomes, seed: int) -> dict[str, Any]:
    overall, _ = all_scores(outcomes, seed)
    return {
        **_pick(overall, "value"),
        "n_slices": len(outcomes),
        "n_groups": outcomes.n_groups,
        "intervals": _pick(overall, "interval"),
    }


def _majority_scores(outcomes: Outcomes, classes: Sequence[str]) -> dict[str, Any]:
    """Score a model that knows only how common each class is among these outcomes."""
    shares = np.bincount(outcomes.labels, minlength=len(classes)) / len(outcomes)
    guess = replace(
        outcomes,
        predicted=np.full(len(outcomes), shares.argmax()),
        probabilities=np.tile(shares, (len(outcomes), 1)),
        blocks=np.zeros_like(outcomes.blocks),  # One block spares the intervals.
    )
    return {"class": classes[int(shares.argmax())], **_pick(all_scores(guess, 0)[0], "value")}


def _pick(estimates: Mapping[str, Any], field: str) -> dict[str, Any]:
    """The same nested keys, with one field of each `Estimate`."""
    return {
        name: getattr(item, field) if isinstance(item, Estimate) else _pick(item, field)
        for name, item in estimates.items()
    }
