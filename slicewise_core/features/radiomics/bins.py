"""Whether a bin width suits the values that it is used on."""

import numpy as np
import pandas as pd

from slicewise_core.data.sources.listing import some_of
from slicewise_core.errors import SlicewiseError

# Some regions are flat by nature. This many, making up this share, are not.
_FEWEST_REGIONS, _FLAT_SHARE = 8, 0.9
_ADVISED_LEVELS = 32


def check_bins(regions: pd.DataFrame, bin_width: float) -> None:
    """Refuse a bin width that leaves a set, or a rescaled scan in it, with no texture.

    Args:
        regions: A table of slices, with each region's least and greatest value as `low` and `high`.
            Constant and empty regions are not counted.
        bin_width: The width of a grey level.
    """
    regions = regions[regions["high"] > regions["low"]]
    ends = regions[["low", "high"]]
    is_flat = ends["high"] - ends["low"] < bin_width
    is_small = ends.abs().max(axis=1) < bin_width
    is_general = len(regions) >= _FEWEST_REGIONS and is_flat.mean() >= _FLAT_SHARE
    # Small whole numbers may be a dark region. Small fractions throughout a scan are its scale.
    scan = regions["scan"].where(regions["scan"] != "", regions["path"])
    is_rescaled = is_small.groupby(scan).transform("all") & (ends != np.round(ends)).any(axis=1)
    refused = regions if is_general or is_small.all() else regions[is_rescaled]
    if len(refused):
        span = float((refused["high"] - refused["low"]).median())
        raise SlicewiseError(
            f"The regions of {some_of(refused['path'].unique(), 3)} span about {span:.3g}, so "
            f"bin_width {bin_width:g} leaves them no texture. Give a bin width that suits them, "
            f"such as --model.extractor.bin_width {span / _ADVISED_LEVELS:.1g}, or turn raw off."
        )
