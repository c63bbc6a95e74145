"""Tables with a row per subject, from tables with a row per slice."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from slicewise_core.evaluation.outcomes import probability_columns, require_columns

# Subjects of one class only are often the plain cases, so they cannot speak for many others.
MAX_LEFT_OUT = 0.2
DECIDING_SLICES = 3
LEAST_VOTES = 1 / 3  # of the slices that are not blank
_CARRIED = ("group", "block", "leak_free", "fold")


def verdict_columns(classes: Sequence[str]) -> list[str]:
    """The columns in which each slice carries its subject's probabilities."""
    return [f"verdict_{name}" for name in classes]


def _text(predictions: pd.DataFrame, column: str) -> np.ndarray:
    if column not in predictions:
        return np.full(len(predictions), "", dtype=object)
    return predictions[column].astype(object).fillna("").astype(str).to_numpy(dtype=object)


def subject_keys(predictions: pd.DataFrame) -> pd.DataFrame:
    """Each slice's `subject`. Where none is known its group stands in, and `inferred` is set."""
    known = _text(predictions, "subject")
    inferred = known == ""
    return pd.DataFrame(
        {"subject": np.where(inferred, _text(predictions, "group"), known), "inferred": inferred}
    )


def subject_numbers(predictions: pd.DataFrame) -> np.ndarray:
    """Number the subjects of `subject_keys` from 0, in the order of their first slices."""
    return (
        subject_keys(predictions).groupby(["subject", "inferred"], sort=False).ngroup().to_numpy()
    )


def voters(owners: np.ndarray, unfamiliar: np.ndarray, blank: np.ndarray) -> np.ndarray:
    """Mark the slices that vote: the familiar ones of subjects who have enough of them."""
    votes = ~(unfamiliar | blank)
    return votes & (np.bincount(owners, votes) >= LEAST_VOTES * np.bincount(owners, ~blank))[owners]


def with_verdicts(
    predictions: pd.DataFrame,
    classes: Sequence[str],
    owners: np.ndarray,
    verdicts: np.ndarray,
    weights: np.ndarray,
) -> pd.DataFrame:
    """Add the columns `weight`, `deciding` and `verdict_<class>` to a table of slices.

    Args:
        predictions: It has the columns p_<class>.
        classes: The model's classes.
        owners: (N,) numbers of the slices' subjects.
        verdicts: (S, K) probabilities. Those of a subject whose slices weigh nothing are dropped.
        weights: (N,) shares of the slices in their subject's verdict.
    """
    has_verdict = np.bincount(owners, weights) > 0
    carried = np.where(has_verdict[:, None], verdicts, np.nan)[owners]
    own = predictions[probability_columns(classes)].to_numpy()
    support = own[np.arange(len(owners)), verdicts.argmax(axis=1)[owners]]
    order = np.lexsort((-support, -weights))
    rank = pd.Series(owners[order], order).groupby(owners[order]).cumcount().sort_index() + 1
    return predictions.assign(
        weight=weights,
        deciding=np.where((rank <= DECIDING_SLICES) & (weights > 0), rank, 0),
        **dict(zip(verdict_columns(classes), carried.T, strict=True)),
    )


def _subject_labels(predictions: pd.DataFrame, negative_class: str | None) -> pd.Series:
    """The label of each slice's subject: its one lesion if it has any; NaN if it has several."""
    labels, owners = pd.Series(_text(predictions, "label")), subject_numbers(predictions)
    findings = labels.where(labels != negative_class).groupby(owners)
    counts = findings.transform("nunique")
    return findings.transform("first").where(counts > 0, labels).where(counts < 2)


def is_representative(predictions: pd.DataFrame, negative_class: str | None = None) -> bool:
    """Tell whether every class keeps most of its subjects once those of several are left out."""
    table = subject_keys(predictions).assign(
        label=_text(predictions, "label"), out=_subject_labels(predictions, negative_class).isna()
    )
    return bool(table.drop_duplicates().groupby("label")["out"].mean().max() <= MAX_LEFT_OUT)


def pool_subjects(
    predictions: pd.DataFrame, classes: Sequence[str], negative_class: str | None = None
) -> pd.DataFrame:
    """Give each subject the verdict that its slices carry, or else their mean probabilities.

    Slices with neither subject nor group are left out, and so are subjects whose label varies.

    Args:
        predictions: The columns p_<class>, and subject or group.
        classes: The model's classes.
        negative_class: A subject with slices of this class and of one other has the other.

    Returns:
        The columns subject, inferred, slices, prediction and p_<class>, which are blank for a
        subject with no verdict. Where `predictions` tells them: unfamiliar_slices,
        deciding_slices, label, group, block, leak_free, and fold unless there are several.
    """
    columns = probability_columns(classes)
    require_columns(predictions, columns)
    given = verdict_columns(classes) if verdict_columns(classes)[0] in predictions else columns
    carried = [name for name in _CARRIED if name in predictions]
    table = predictions.reset_index(drop=True).assign(**subject_keys(predictions))
    table[columns] = table[given].apply(pd.to_numeric, errors="coerce")
    if "label" in table:
        table["label"], carried = _subject_labels(predictions, negative_class), ["label", *carried]
    keys = ["subject", "inferred"]
    subjects = table[table["subject"] != ""].groupby(keys, sort=False)

    pooled = subjects[columns].mean().join(subjects[carried].first())
    likeliest = np.array(classes, dtype=object)[pooled[columns].to_numpy().argmax(axis=1)]
    pooled.insert(0, "prediction", np.where(pooled[columns[0]].isna(), "", likeliest))
    pooled.insert(0, "slices", subjects.size())
    if "unfamiliar" in table:
        flagged = table["unfamiliar"].eq(True).groupby([table[key] for key in keys])
        pooled["unfamiliar_slices"] = flagged.sum()
    if "deciding" in table:
        pooled["deciding_slices"] = _deciding_slices(table).reindex(pooled.index, fill_value="")
    if "fold" in carried:
        pooled["fold"] = pooled["fold"].astype(str).where(subjects["fold"].nunique() == 1, "")
    if "leak_free" in carried:
        pooled["leak_free"] = subjects["leak_free"].all()
    if "label" in carried:
        pooled = pooled[pooled["label"].notna()]
    return pooled.reset_index()


def judged(subjects: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `pool_subjects` that have a verdict."""
    return subjects[subjects["prediction"] != ""].reset_index(drop=True)


def _deciding_slices(table: pd.DataFrame) -> pd.Series:
    """Name each subject's, as in `a.png; b.nii[12]`, the most telling first."""
    in_volume = table["path"].isin(table["path"][table["slice"].astype(int) > 0])
    names = table["path"] + ("[" + table["slice"].astype(str) + "]").where(in_volume, "")
    chosen = table.assign(name=names)[table["deciding"].astype(int) > 0].sort_values("deciding")
    return chosen.groupby(["subject", "inferred"])["name"].agg("; ".join)
