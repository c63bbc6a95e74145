"""Four denoisers for (B, C, H, W) images, and the measures by which they are compared."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from slicewise_core.ops.checks import as_float, check_batch
from slicewise_core.ops.median import median_filter
from slicewise_core.ops.precision import full_precision
from slicewise_core.ops.wavelet import dwt2

DenoiserName = Literal["median", "ideal", "butterworth", "wavelet"]

_MEDIAN_OF_HALF_NORMAL = 0.6744897501960817


def ideal_lowpass(images: Tensor, cutoff: float) -> Tensor:
    """Remove every frequency above `cutoff`, a share of the Nyquist frequency."""
    return _scale_spectrum(images, lambda radius: radius <= cutoff)


def butterworth_lowpass(images: Tensor, cutoff: float) -> Tensor:
    """Scale each frequency f by 1 / (1 + (f / cutoff)⁴): the filter of order 2."""
    return _scale_spectrum(images, lambda radius: 1 / (1 + (radius / cutoff) ** 4))


@full_precision
def wavelet_shrink(images: Tensor, levels: int) -> Tensor:
    """Soft-threshold the details of a db2 transform, each band by BayesShrink.

    A band's threshold is the noise variance over the deviation of its signal. The noise is
    estimated from the median of the finest diagonal details.
    """
    import ptwt

    approximation, details = dwt2(images, wavelet="db2", levels=levels)
    finest = details[-1][2].abs().flatten(2).sort().values
    # A background that was set to zero says nothing about the noise.
    ends = (finest == 0).sum(2, keepdim=True) + finest.shape[2] - 1
    middle = torch.cat([ends // 2, (ends + 1) // 2], 2).clamp(max=finest.shape[2] - 1)
    noise = (finest.gather(2, middle).mean(2) / _MEDIAN_OF_HALF_NORMAL).square()[..., None, None]

    def shrink(band: Tensor) -> Tensor:
        signal = band.square().mean((2, 3), keepdim=True) - noise
        threshold = noise / signal.clamp(min=torch.finfo(band.dtype).tiny).sqrt()
        return band - band.clamp(-threshold, threshold)

    shrunk: Any = (approximation, *(tuple(map(shrink, level)) for level in details))
    return ptwt.waverec2(shrunk, "db2")[..., : images.shape[2], : images.shape[3]]


class Denoiser(NamedTuple):
    """A filter with one setting.

    Attributes:
        apply: Takes the images and the setting's value.
        setting: The name of that argument.
        default: The value that is used unless another is given.
        choices: The values that a comparison tries.
        accepts: Whether a value is allowed.
        rule: The allowed values, in words.
    """

    apply: Callable[..., Tensor]
    setting: str
    default: float
    choices: tuple[float, ...]
    accepts: Callable[[float], bool]
    rule: str


def _lowpass(apply: Callable[..., Tensor]) -> Denoiser:
    choices, rule = (0.2, 0.3, 0.4, 0.5, 0.7, 0.9), "a cut-off above 0 and up to 1"
    return Denoiser(apply, "cutoff", 0.5, choices, lambda cutoff: 0 < cutoff <= 1, rule)


DENOISERS: dict[str, Denoiser] = {
    "median": Denoiser(
        median_filter, "size", 3, (3, 5, 7, 9), range(1, 12, 2).__contains__, "an odd size up to 11"
    ),
    "ideal": _lowpass(ideal_lowpass),
    "butterworth": _lowpass(butterworth_lowpass),
    "wavelet": Denoiser(
        wavelet_shrink, "levels", 3, (1, 2, 3, 4, 5), range(1, 9).__contains__, "1 to 8 levels"
    ),
}


def restoration_errors(restored: Tensor, clean: Tensor, *, peak: float = 255.0) -> Tensor:
    """Each image's MSE, SNR and PSNR, the last two in decibels: (B, 3).

    Powers are floored at 1e-10, which keeps blank and perfectly restored images finite.
    """
    clean = as_float(clean)
    error = (restored - clean).square().mean((1, 2, 3))
    power, floored = clean.square().mean((1, 2, 3)).clamp(min=1e-10), error.clamp(min=1e-10)
    return torch.stack([error, 10 * (power / floored).log10(), 10 * (peak**2 / floored).log10()], 1)


def _scale_spectrum(images: Tensor, gain: Callable[[Tensor], Tensor]) -> Tensor:
    check_batch(images)
    images = as_float(images)
    height, width = images.shape[2:]
    down = torch.fft.fftfreq(height, 0.5, device=images.device, dtype=torch.float64)
    across = torch.fft.rfftfreq(width, 0.5, device=images.device, dtype=torch.float64)
    # The rounding puts a frequency that equals the cut-off on the same side on every device.
    radius = down[:, None].hypot(across).round(decimals=12)
    return torch.fft.irfft2(
        torch.fft.rfft2(images) * gain(radius).to(images.dtype), (height, width)
    )
