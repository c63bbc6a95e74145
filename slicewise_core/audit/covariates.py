"""A manifest's other columns and the scanner's tags, as features for a quick model."""

import re

import numpy as np
import pandas as pd

from slicewise_core.data.covariates import MOST_LEVELS, tidy_cells, to_numbers

# Numbers with no more distinct values than this may be codes, such as those of sites.
_MAX_CODES = 20
_PATH = r"[/\\].*\.[A-Za-z]\w*$|\.(?i:nii|gz|dcm|nrrd|mha|png|jpe?g|tiff?|npy)$"
_ID_WORDS = "no|nr|number|index|idx|row|unnamed|mrn|accession|case|subject|patient|group|block"
_ID_NAME = re.compile(rf"id$|(\b|_)({_ID_WORDS})(\b|_)|^\W*$", re.IGNORECASE)


def encode_covariates(covariates: pd.DataFrame, groups: np.ndarray) -> dict[str, np.ndarray]:
    """(N, F) features for each column of text that varies and is neither an ID nor a path.

    Labels play no part, so the features can be made before any split.
    """
    encoded = {}
    for name, column in covariates.reset_index(drop=True).items():
        cells = tidy_cells(column)
        if cells.nunique() > 1 and not _names_rows(str(name), cells, groups):
            encoded[str(name)] = _encode(cells, groups)
    return {name: features for name, features in encoded.items() if features.size}


def _names_rows(name: str, cells: pd.Series, groups: np.ndarray) -> bool:
    """Tell IDs and paths, which are often numbered class by class, from a column like `site_id`."""
    filled = (cells != "").to_numpy()
    if cells[filled].str.contains(_PATH).mean() > 0.5:
        return True
    is_own = cells[filled].nunique() > len(np.unique(groups[filled])) / 2
    return is_own and bool(_ID_NAME.search(name))


def _encode(cells: pd.Series, groups: np.ndarray) -> np.ndarray:
    numbers = to_numbers(cells)
    is_numeric = numbers.notna().sum() > 0.8 * (cells != "").sum()
    features = []
    if is_numeric:
        # Ranks tame outliers, and their square finds a class that lies in the middle.
        ranks = (4 * numbers.rank(pct=True) - 2).fillna(0)
        features += [ranks, ranks**2 / 2]
        if numbers.nunique() > _MAX_CODES:
            cells = cells.where(numbers.isna(), "a number")
    # A value that one group alone has says nothing about another.
    counts = pd.Series(groups).groupby(cells).nunique().nlargest(MOST_LEVELS)
    features += [2 * (cells == level) for level in counts.index[counts > 1]]
    return np.array(features, dtype=np.float64).T
