"""Whose slice each row is: from a column, a folder, a pattern or the DICOM patient ID."""

import logging
import re

import pandas as pd

from slicewise_core.data.sources.listing import some_of
from slicewise_core.errors import SlicewiseError

logger = logging.getLogger(__name__)

# What anonymisers write for everyone. With a serial number, as in ANON017, it is a real ID.
_PLACEHOLDER = re.compile(
    r"(anon(ym(ous|i[sz]ed)?)?|deidentified|unknown|none|null|na|no|removed|redacted|dummy|default"
    r"|test|demo|research|volunteer|patient|subject|id)*|0+|x+|9{4,}|123456?7?8?9?"
)
_MISSING = re.compile(r"anon(ym(ous|i[sz]ed)?)?|unknown|removed|redacted|deidentified|")

INFERRED = "inferred-"
"""How the names of groups start that were inferred, and so are nobody's ID."""


def is_placeholder(patient: str) -> bool:
    """Whether a DICOM patient ID is one that anonymisers give to everyone."""
    return bool(_PLACEHOLDER.fullmatch(_letters(patient)))


def is_missing(subject: str, classes: int) -> bool:
    """Whether a table's subject, found in this many classes, stands for "unknown".

    `NA` may be initials, unless its rows are in several classes.
    """
    letters = _letters(subject)
    is_null = letters in ("na", "nan", "none", "null") and (classes > 1 or "/" in subject)
    return is_null or bool(_MISSING.fullmatch(letters))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def compile_pattern(pattern: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(str(pattern)) if pattern else None
    except re.error as error:
        raise SlicewiseError(
            f"The subject pattern {pattern} is not a regular expression: {error}."
        ) from error


def assign_subjects(rows: pd.DataFrame, pattern: re.Pattern[str] | None) -> pd.Series:
    """Each row's subject: as listed, else from the pattern, else the DICOM patient ID, else "".

    Args:
        rows: The columns `path`, `label`, `subject`, `hint`, `patient` and `scan`.
        pattern: Finds the subject in a path. It also overrules a subject that has a hint,
            since that was read from a folder's name or is in doubt.
    """
    subjects = rows["subject"]
    if pattern:
        found = _from_paths(rows["path"], pattern)
        is_certain = (subjects != "") & (rows["hint"] == "")
        subjects = subjects.where(is_certain | (found == ""), found)
    unknown = subjects == ""
    if unknown.any():
        subjects = subjects.where(~unknown, _real_patients(rows))
    return subjects


def _from_paths(paths: pd.Series, pattern: re.Pattern[str]) -> pd.Series:
    group = "subject" if "subject" in pattern.groupindex else min(pattern.groups, 1)
    subjects = paths.map(lambda path: ((match := pattern.search(path)) and match[group]) or "")
    missed = paths[subjects == ""]
    if len(missed) == len(paths):
        raise SlicewiseError(
            f"The subject pattern {pattern.pattern} matches no path, such as {paths.iloc[0]}."
        )
    if len(missed):
        logger.warning("The subject pattern does not match %s.", some_of(missed.unique()))
    return subjects


def _real_patients(rows: pd.DataFrame) -> pd.Series:
    patients = rows["patient"]
    named = rows[patients != ""]
    ids = set(named["patient"])
    fake = {name for name in ids if is_placeholder(name)}
    # One ID on every scan of every class is nobody's. With a scan to each "class", the
    # folders are one patient's series.
    scans = named["scan"].where(named["scan"] != "", named["path"])
    if len(ids) == 1 and 1 < named["label"].nunique() < scans.nunique():
        fake = ids
    if fake:
        logger.warning("Ignoring the DICOM patient ID %s as a placeholder.", some_of(sorted(fake)))
    return patients.where(~patients.isin(fake), "")
