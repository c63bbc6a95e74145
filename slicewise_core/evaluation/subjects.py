"""One prediction per subject, from the mean of its slices' probabilities."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from slicewise_core.evaluation.outcomes import probability_columns, require_columns

# Subjects of one class only are often the plain cases, so they cannot speak for many others.
MAX_LEFT_OUT = 0.2
_CARRIED = ("label", "group", "block", "leak_free", "fold")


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


def is_representative(predictions: pd.DataFrame) -> bool:
    """Tell whether every class keeps most of its subjects once those of several are left out."""
    labelled = subject_keys(predictions).assign(label=_text(predictions, "label")).drop_duplicates()
    left_out = labelled.duplicated(["subject", "inferred"], keep=False)
    return bool(left_out.groupby(labelled["label"]).mean().max() <= MAX_LEFT_OUT)


def pool_subjects(predictions: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    """Average the probabilities of each subject's slices, and predict the likeliest class.

    Slices with neither subject nor group are left out, and so are subjects whose label varies.

    Returns:
        The columns subject, inferred, slices, prediction and p_<class>, and those of label, group,
        block, leak_free and fold that `predictions` has. A subject in several folds gets none.
    """
    columns = probability_columns(classes)
    require_columns(predictions, columns)
    carried = [name for name in _CARRIED if name in predictions]
    table = subject_keys(predictions).join(predictions[columns + carried].reset_index(drop=True))
    subjects = table[table["subject"] != ""].groupby(["subject", "inferred"], sort=False)

    pooled = subjects[columns].mean().join(subjects[carried].first())
    likeliest = pooled[columns].to_numpy().argmax(axis=1)
    pooled.insert(0, "prediction", np.array(classes, dtype=object)[likeliest])
    pooled.insert(0, "slices", subjects.size())
    if "fold" in carried:
        pooled["fold"] = pooled["fold"].astype(str).where(subjects["fold"].nunique() == 1, "")
    if "leak_free" in carried:
        pooled["leak_free"] = subjects["leak_free"].all()
    if "label" in carried:
        pooled = pooled[subjects["label"].nunique() == 1]
    return pooled.reset_index()
