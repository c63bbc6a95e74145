"""The stationary (undecimated) wavelet transform."""

from functools import cache

import torch
from torch import Tensor

Taps = tuple[tuple[int, float], ...]

_LONGEST_FILTER = 128


@cache
def filter_taps(wavelet: str) -> tuple[Taps, Taps]:
    """The low-pass and the high-pass filter as (shift, weight), read off an impulse response."""
    import ptwt

    impulse = torch.zeros(1, 2 * _LONGEST_FILTER, dtype=torch.float64, device="cpu")
    impulse[0, _LONGEST_FILTER] = 1
    low, high = (
        tuple((_LONGEST_FILTER - at, tap) for at, tap in enumerate(band[0].tolist()) if tap)
        for band in ptwt.swt(impulse, wavelet, level=1)
    )
    return low, high


def filter_reach(wavelet: str) -> int:
    """How many pixels away from its centre one level of the transform looks."""
    return max(abs(shift) for taps in filter_taps(wavelet) for shift, _ in taps)


def filter_gain(wavelet: str) -> float:
    """By how much one filter can widen the range of the values along an axis, at most."""
    return max(sum(abs(weight) for _, weight in taps) for taps in filter_taps(wavelet))


def swt(x: Tensor, *, wavelet: str, dims: int = 2) -> list[Tensor]:
    """One level of the periodic transform along the last `dims` axes of floating-point `x`.

    Each product is rounded and then added in PyWavelets' order, which a convolution would not
    do. On a flat patch a detail band is zero but for rounding, and the sign of that rounding
    decides the pixel's grey-level bin.

    Returns:
        LL, LH, HL and HH, or LLL, LLH and so on to HHH, each shaped as `x`. The first letter is
        the filter along the last axis.
    """
    bands = [x]
    for axis in range(-1, -dims - 1, -1):
        bands = [half for band in bands for half in _split(band, wavelet, axis)]
    return bands


def _split(x: Tensor, wavelet: str, dim: int) -> tuple[Tensor, Tensor]:
    length, reach = x.shape[dim], filter_reach(wavelet)
    wrapped = x.index_select(dim, torch.arange(-reach, length + reach, device=x.device) % length)
    product = torch.empty_like(x)

    def correlate(taps: Taps) -> Tensor:
        total = torch.zeros_like(x)
        for shift, weight in taps:
            total += torch.mul(wrapped.narrow(dim, reach + shift, length), weight, out=product)
        return total

    low, high = filter_taps(wavelet)
    return correlate(low), correlate(high)
