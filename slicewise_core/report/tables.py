"""A run report's tables as plain DataFrames, to be saved for a paper."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from slicewise_core.evaluation.metrics import OVERALL
from slicewise_core.report.cautions import baselines

Metrics = Mapping[str, Any]

_BY_CLASS = (
    *("precision", "recall", "specificity", "f1", "f_beta"),
    *("accuracy", "roc_auc", "log_loss"),
)
_AT_THRESHOLD = ("sensitivity", "specificity", "ppv", "npv")


def score_columns(scores: Metrics, intervals: Metrics, keys: Sequence[str]) -> dict[str, Any]:
    """Each score under its key, and its limits under `<key>_low` and `<key>_high`."""
    columns: dict[str, Any] = {}
    for key in keys:
        low, high = intervals.get(key) or (None, None)
        columns |= {key: scores.get(key), f"{key}_low": low, f"{key}_high": high}
    return columns


def run_tables(metrics: dict[str, Any]) -> dict[str, pd.DataFrame]:
    """Every table that the metrics give, by the name of its file."""
    units = _scored({"slices": metrics, "subjects": metrics.get("subjects")})
    parts = units | _scored({"as_given": metrics.get("as_given")})
    rows = {
        "scores": [_overall("scored_on", name, part) for name, part in parts.items()],
        "folds": [_overall("fold", name, fold) for name, fold in metrics.get("folds", {}).items()],
        "members": [_overall("member", *member) for member in metrics.get("members", {}).items()],
        "inputs": [_overall("inputs", *each) for each in by_inputs(metrics).items()],
        "operating_point": [
            _operating_point(name, part["operating_point"])
            for name, part in units.items()
            if "operating_point" in part
        ],
        "without_images": [
            {"from": name, "n": score["slices"]}
            | score_columns(score, {"balanced_accuracy": score["interval"]}, ["balanced_accuracy"])
            for name, score in baselines(metrics).items()
        ],
    }
    tables = {name: pd.DataFrame(each) for name, each in rows.items() if each}
    for unit, part in units.items():
        tables |= {f"{unit}_{name}": table for name, table in _class_tables(part).items()}
    return tables


def by_inputs(metrics: Metrics) -> dict[str, Metrics]:
    """The scores of images alone, covariates alone and both; by subject where there are such."""
    parts = {**metrics["inputs"], "both": metrics} if "inputs" in metrics else {}
    return _scored({name: each.get("subjects") for name, each in parts.items()}) or parts


def _scored(parts: Mapping[str, Metrics | None]) -> dict[str, Metrics]:
    return {name: part for name, part in parts.items() if part and part["accuracy"] is not None}


def _overall(heading: str, name: str, scores: Metrics) -> dict[str, Any]:
    counts = {
        "n": scores.get("n_slices", scores.get("n_subjects")),
        "groups": scores.get("n_groups"),
    }
    known = {key: count for key, count in counts.items() if count}
    return {heading: name, **known, **score_columns(scores, scores.get("intervals", {}), OVERALL)}


def _operating_point(unit: str, point: Metrics) -> dict[str, Any]:
    settings = ("negative_class", "target", "level", "n_positive", "n_negative")
    return {
        "scored_on": unit,
        **{key: point[key] for key in settings},
        **score_columns(point, point["intervals"], _AT_THRESHOLD),
    }


def _class_tables(scores: Metrics) -> dict[str, pd.DataFrame]:
    classes, limits = scores["classes"], scores["intervals"]
    by_class = [
        {"class": name, "n": each["support"]}
        | score_columns(each, limits["per_class"][name], _BY_CLASS)
        for name, each in scores["per_class"].items()
    ]
    pairs = [
        {"class": a, "against": b}
        | score_columns({"roc_auc": area}, {"roc_auc": limits["pairwise_auc"][a][b]}, ["roc_auc"])
        for a in classes
        for b, area in scores["pairwise_auc"][a].items()
        if classes.index(a) < classes.index(b)
    ]
    confusion = pd.DataFrame(scores["confusion"], columns=[f"predicted_{name}" for name in classes])
    confusion.insert(0, "label", classes)
    tables = {"by_class": pd.DataFrame(by_class), "confusion": confusion}
    return tables | {"pairwise_auc": pd.DataFrame(pairs)} if len(classes) > 2 else tables
