"""Ranking finished runs by their predictions."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.metrics import evaluate, paired_test
from slicewise_core.evaluation.outcomes import probability_columns
from slicewise_core.files import unescape_formula, write_csv
from slicewise_core.report.cautions import cautions
from slicewise_core.report.leaderboard import leaderboard_scores, write_leaderboard

RUN_FILES = ("metrics.json", "predictions.csv")
_SLICE = ["path", "slice", "label"]
_RANKED_BY = ["accuracy", "balanced_accuracy"]
_TIMES = ("fit_seconds", "slices_per_second")
_FIRST_COLUMNS = [
    "recipe",
    *(f"{score}{end}" for score in _RANKED_BY for end in ("", "_low", "_high")),
    *("p_value", *_TIMES, "error"),
]


@dataclass
class Run:
    """A finished run, with its predictions sorted by slice."""

    folder: Path
    metrics: dict[str, Any]
    predictions: pd.DataFrame

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the folder of a `fit`, `crossval` or `test`, of any release."""
        try:
            metrics = json.loads((folder / "metrics.json").read_text(encoding="utf-8"))
            table = pd.read_csv(folder / "predictions.csv", dtype=str, keep_default_na=False)
            if "dice" in metrics:
                raise SlicewiseError(f"{folder} scores outlines, and `compare` ranks classifiers.")
            if table.empty:
                raise SlicewiseError(f"{folder} has no test part, so it cannot be compared.")
            numbers = dict.fromkeys(probability_columns(metrics["classes"]), float)
            table = table.map(unescape_formula).astype(numbers)
            table = table.assign(leak_free=_leak_free(table))
            return cls(folder, metrics, table.sort_values(_SLICE, kind="stable", ignore_index=True))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SlicewiseError(
                f"{folder} is not a finished run of fit, crossval or test: {error}"
            ) from error


def _leak_free(table: pd.DataFrame) -> pd.Series:
    if "leak_free" in table:
        return table["leak_free"].str.lower() == "true"
    if "seen_in_training" in table:  # All that 0.1.0 marked.
        seen = table["seen_in_training"].str.lower() == "true"
        return ~table["group"].isin(table["group"][seen])
    return pd.Series(True, table.index)


def write_board(runs: dict[str, Run], errors: dict[str, str], out: Path) -> pd.DataFrame:
    """Score runs alike, write leaderboard.csv and leaderboard.html, and return the board.

    Args:
        runs: The runs, by name.
        errors: Why other recipes have no run, by name.
        out: The folder to write to.

    Returns:
        A row per name, best first. Its `attrs["notes"]` has the warnings.
    """
    tables, leak_notes = _on_common_slices(runs)
    rows = [_row(name, runs[name], table) for name, table in tables.items()]
    rows += [{"recipe": name, "error": error} for name, error in errors.items()]
    board = pd.DataFrame(rows)
    board = board.reindex(columns=list(dict.fromkeys([*_FIRST_COLUMNS, *board, "auc_p_value"])))
    board = board.astype(dict.fromkeys(board.columns.drop(["recipe", "error"]), float))
    board = board.sort_values(_RANKED_BY, ascending=False, ignore_index=True)
    ranked = [tables[name] for name in board["recipe"][: len(tables)]]
    for place, table in enumerate(ranked[1:], 1):
        board.loc[place, "p_value"] = paired_test(ranked[0], table)["p_value"]
        board.loc[place, "auc_p_value"] = paired_test(ranked[0], table, metric="roc_auc")["p_value"]

    warnings = {name: _warnings(run) for name, run in runs.items()}
    board.attrs["notes"] = notes = [*leak_notes, *_once_each(warnings)]
    method = _once_each({name: run.metrics.get("method", []) for name, run in runs.items()})
    write_csv(out / "leaderboard.csv", board)
    folders = [str(runs[name].folder) if name in runs else "" for name in board["recipe"]]
    write_leaderboard(out / "leaderboard.html", board.assign(folder=folders), notes, method)
    return board


def _on_common_slices(runs: dict[str, Run]) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """Keep the slices that no run leaks into, under one grouping; and say what that changed."""
    if not runs:
        return {}, []
    # A run that has blocks leads, since they are the safer unit.
    first, *others = sorted(runs.values(), key=lambda run: "block" not in run.predictions)
    model = first.predictions
    for other in others:
        if not other.predictions[_SLICE].equals(model[_SLICE]):
            shared = len(model[_SLICE].drop_duplicates().merge(other.predictions[_SLICE]))
            raise SlicewiseError(
                f"{first.folder} and {other.folder} were scored on different slices: "
                f"{len(model):,} and {len(other.predictions):,}, of which {shared:,} have the same "
                "path and label. Score both on one source, with crossval or test."
            )
    marks = np.array([run.predictions["leak_free"] for run in runs.values()])
    kept, notes = np.logical_and.reduce(marks), []
    if not kept.any():
        kept = ~kept
        notes = [
            "No slice is clear of every model's training data, so these scores are as given, and "
            "need not hold on new patients."
        ]
    elif (marks != kept).any():
        notes = [
            f"All are scored on the {kept.sum():,} of {len(kept):,} slices in which no run found a "
            "leak, so a score can differ from that in its own report."
        ]
    grouping = {name: model[name] for name in ("subject", "group", "block") if name in model}
    return {name: run.predictions.assign(**grouping)[kept] for name, run in runs.items()}, notes


def _row(name: str, run: Run, table: pd.DataFrame) -> dict[str, Any]:
    classes, negative = (
        run.metrics["classes"],
        run.metrics.get("subjects", {}).get("negative_class"),
    )
    scores = leaderboard_scores(
        evaluate(table.reset_index(drop=True), classes, negative_class=negative)
    )
    row = {"recipe": name, "error": "", **scores, **{key: run.metrics.get(key) for key in _TIMES}}
    if len(table) < len(given := run.predictions):
        row["as_given_accuracy"] = (given["label"] == given["prediction"]).mean()
    return row


def _warnings(run: Run) -> list[str]:
    notes = run.metrics.get("notes", [])
    if "block" in run.predictions:
        return [*cautions(run.metrics), *notes]
    return [
        "Made by version 0.1.0, which missed leaks among slices without a subject ID.",
        *(f"That version said: {note}" for note in notes),
    ]


def _once_each(sentences: dict[str, list[str]]) -> list[str]:
    """Give each of the runs' sentences once, after their names unless all runs have it."""
    owners: dict[str, list[str]] = {}
    for name, own in sentences.items():
        for sentence in dict.fromkeys(own):
            owners.setdefault(sentence, []).append(name)
    return [
        sentence if len(names) == len(sentences) else f"{', '.join(names)}: {sentence}"
        for sentence, names in owners.items()
    ]
