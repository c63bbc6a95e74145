"""The decimated two-dimensional wavelet transform."""

from typing import Final

import ptwt
import pywt
import torch
from torch import Tensor

from slicewise_core.ops.checks import as_float, check_batch
from slicewise_core.ops.precision import full_precision

Details = tuple[Tensor, Tensor, Tensor]


@full_precision
def dwt2(images: Tensor, *, wavelet: str = "haar", levels: int = 2) -> tuple[Tensor, list[Details]]:
    """Transform (B, C, H, W) images as `pywt.wavedec2(..., mode="symmetric")` does.

    Returns:
        The approximation, and per level the horizontal, vertical and diagonal details,
        coarsest level first.

    >>> import torch
    >>> approximation, details = dwt2(torch.ones(1, 1, 8, 8))
    >>> approximation[0, 0].round().tolist()
    [[4.0, 4.0], [4.0, 4.0]]
    """
    check_batch(images)
    images = as_float(images)
    # Haar pads nothing where the sides divide evenly, and ptwt's symmetric mode is the slow one.
    unpadded = wavelet == "haar" and not any(side % 2**levels for side in images.shape[-2:])
    mode: Final = "zero" if unpadded else "symmetric"
    # ptwt would fold the two leading axes in a way that fixes the batch size in an ONNX export.
    planes, leading = images.flatten(0, 1), images.shape[:2]
    # Given a name, ptwt would wait for the device to copy each of the four filters.
    filters = torch.tensor(pywt.Wavelet(wavelet).filter_bank, dtype=images.dtype)
    bank = ptwt.WaveletTensorTuple(*filters.to(images.device, non_blocking=True))
    approximation, *details = ptwt.wavedec2(planes, bank, mode=mode, level=levels)  # type: ignore[arg-type]
    bands = [[band.unflatten(0, leading) for band in level] for level in details]
    return approximation.unflatten(0, leading), [(a, b, c) for a, b, c in bands]
