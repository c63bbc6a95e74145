"""Columns of numbers and categories, with gaps, as a model's inputs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from slicewise_core.errors import SlicewiseError

logger = logging.getLogger(__name__)

MOST_LEVELS = 50
_GAPS = ("", "na", "n/a", "#n/a", "nan", "null", "unknown", "-", "?", ".")
_MOST_CODES = 10  # Whole numbers with no more values than this may be codes, such as of sites.
_MOST_DEVIATIONS = 4


def tidy_cells(column: pd.Series) -> pd.Series:
    """Return cells as text without case or padding, and "" for any spelling of a gap."""
    cells = column.fillna("").astype(str).str.strip().str.casefold()
    return cells.mask(cells.isin(_GAPS), "")


def to_numbers(cells: pd.Series) -> pd.Series:
    """Read tidy cells with a decimal point or comma; NaN where there is no finite number."""
    numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").astype(float)
    return numbers.where(np.isfinite(numbers))


@dataclass(frozen=True)
class Covariate:
    """How one column becomes inputs. A gap gets the training mean, and an input that marks it.

    Attributes:
        name: The column.
        mean: That of its numbers; `None` for categories.
        deviation: Their standard deviation.
        levels: The categories, or the numbers that may be codes, which get an input each. The
            level "" is a gap.
        shares: The share of training patients at each level.
    """

    name: str
    mean: float | None
    deviation: float
    levels: list[str]
    shares: list[float]

    @classmethod
    def learn(cls, table: pd.DataFrame, name: str, patients: np.ndarray) -> Self:
        """Learn the coding of a column from training rows, counting each patient's value once."""
        cells = _column(table, name)
        cells = cells[~pd.DataFrame({"patient": patients, "cell": cells}).duplicated()]
        if (filled := cells[cells != ""]).empty:
            raise SlicewiseError(f"The covariate {name!r} is blank in the whole training part.")
        mean, deviation = None, 1.0
        if to_numbers(filled).notna().mean() > 0.5:
            numbers = _checked_numbers(cells, name)
            mean, deviation = float(numbers.mean()), float(numbers.std(ddof=0)) or 1.0
            are_codes = 2 < numbers.nunique() <= _MOST_CODES and (numbers.dropna() % 1 == 0).all()
            cells = _as_codes(numbers).where(numbers.isna() | are_codes)
        elif filled.nunique() > MOST_LEVELS:
            raise SlicewiseError(
                f"The covariate {name!r} has {filled.nunique():,} categories, and the limit is "
                f"{MOST_LEVELS}. Merge some, or leave it out."
            )
        shares = cells.value_counts().sort_index() / len(cells)
        return cls(name, mean, deviation, shares.index.tolist(), shares.tolist())

    def cells(self, table: pd.DataFrame) -> pd.Series:
        """Return its column of a table as tidy text."""
        return _column(table, self.name)

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        """Return (N, C) inputs, near 0 on average and 0 where a value tells nothing."""
        cells, inputs = _column(table, self.name), []
        if self.mean is not None:
            numbers = _checked_numbers(cells, self.name)
            scaled = ((numbers - self.mean) / self.deviation).clip(
                -_MOST_DEVIATIONS, _MOST_DEVIATIONS
            )
            # The square lets a class lie in the middle of the range.
            inputs, cells = [scaled, (scaled**2 - 1) / 4], _as_codes(numbers)
        elif unknown := sorted(set(cells) - {"", *self.levels}):
            logger.warning(
                "The covariate %r has values that training lacked, which are ignored: %s.",
                self.name,
                ", ".join(map(repr, unknown[:5])),
            )
        is_known = cells.isin(self.levels) | (cells != "") & (self.mean is not None)
        for level, share in zip(self.levels, self.shares, strict=True):
            inputs.append(((cells == level) - share).where(is_known))
        return np.nan_to_num(np.array(inputs, np.float32).T)


def encode_all(covariates: Sequence[Covariate], table: pd.DataFrame) -> np.ndarray:
    """Return the (N, C) inputs of several covariates side by side, from a table of text."""
    return np.hstack(
        [np.empty((len(table), 0), np.float32), *(c.encode(table) for c in covariates)]
    )


def _column(table: pd.DataFrame, name: str) -> pd.Series:
    found = [each for each in table if each == name]
    found = found or [each for each in table if each.strip().casefold() == name.casefold()]
    if not found:
        others = f"Its other columns are {list(table)}." if len(table.columns) else ""
        raise SlicewiseError(
            f"The source has no covariate {name!r}. It must be a column of the manifest, or of a "
            f"table beside the scans; its cells may be blank. {others}".strip()
        )
    return tidy_cells(table[found[0]]).reset_index(drop=True)


def _checked_numbers(cells: pd.Series, name: str) -> pd.Series:
    numbers, with_comma = to_numbers(cells), cells[cells.str.contains(",")]
    if len(bad := cells[numbers.isna() & (cells != "")]):
        raise SlicewiseError(
            f"The covariate {name!r} holds numbers, but also {bad.iloc[0]!r}. Write a number "
            "there, or leave the cell blank."
        )
    if len(with_comma) and with_comma.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}").all():
        raise SlicewiseError(
            f"In the covariate {name!r}, the comma of {with_comma.iloc[0]!r} may mark thousands or "
            "decimals. Write its numbers without commas."
        )
    return numbers


def _as_codes(numbers: pd.Series) -> pd.Series:
    return numbers.map("{:g}".format).where(numbers.notna(), "")
