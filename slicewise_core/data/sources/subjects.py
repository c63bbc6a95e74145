"""Whose slice each row is: from a column, a pattern, the DICOM patient ID, or its volume."""

import logging
import re

import pandas as pd

from slicewise_core.data.sources.listing import some_of
from slicewise_core.errors import SlicewiseError

logger = logging.getLogger(__name__)

# What anonymisers write for everyone. With a serial number, as in ANON017, it is a real ID.
_PLACEHOLDER = re.compile(
    r"(anon(ym(ous|i[sz]ed)?)?|deidentified|unknown|none|null|na|no|removed|redacted|dummy|default)?"
    r"(patient|subject)?(id)?|0+|x+|123456?7?8?9?"
)


def compile_pattern(pattern: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(str(pattern)) if pattern else None
    except re.error as error:
        raise SlicewiseError(
            f"The subject pattern {pattern} is not a regular expression: {error}."
        ) from error


def assign_subjects(rows: pd.DataFrame, pattern: re.Pattern[str] | None) -> pd.Series:
    """Fill blanks in `subject` from the pattern, then from the columns `patient` and `volume`."""
    subjects = rows["subject"]
    if pattern:
        subjects = subjects.where(subjects != "", _from_paths(rows["path"], pattern))
    unknown = subjects == ""
    if unknown.any():
        subjects = subjects.where(~unknown, _real_patients(rows))
    return subjects.where(subjects != "", rows["volume"])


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
    fake = {name for name in ids if _PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", name).lower())}
    # One ID on every scan of every class, in a set too large for one person's, is nobody's.
    scans = named["volume"].where(named["volume"] != "", named["path"])
    if len(ids) == 1 and named["label"].nunique() > 1 and scans.nunique() > 1:
        fake = ids
    if fake:
        logger.warning("Ignoring the DICOM patient ID %s as a placeholder.", some_of(sorted(fake)))
    return patients.where(~patients.isin(fake), "")
