"""Whether a bin width suits the values that it is used on."""

from torch import Tensor

from slicewise_core.errors import SlicewiseError

# Some regions are flat by nature. This many, making up this share, are not.
_FEWEST_REGIONS, _FLAT_SHARE = 8, 0.9
_ADVISED_LEVELS = 32


def check_bins(low: Tensor, high: Tensor, bin_width: float) -> None:
    """Refuse a bin width that leaves nearly every region with one or two grey levels.

    Args:
        low: Each region's least value.
        high: Each region's greatest value. Constant and empty regions are not counted.
        bin_width: The width of a grey level.
    """
    low, high = low[high > low], high[high > low]
    if not len(low) or (high - low < bin_width).float().mean() < _FLAT_SHARE:
        return
    if len(low) >= _FEWEST_REGIONS or high.maximum(-low).max() < bin_width:
        span = float((high - low).median())
        raise SlicewiseError(
            f"The values in a region span about {span:.3g}, less than one grey level at bin_width "
            f"{bin_width:g}, so no texture is left to measure. Give a bin width that suits them, "
            f"such as --model.extractor.bin_width {span / _ADVISED_LEVELS:.1g}, or turn raw off."
        )
