"""The decimated two-dimensional wavelet transform."""

import torch
from torch import Tensor

from slicewise_core.ops.checks import as_float, check_batch, full_precision

Details = tuple[Tensor, Tensor, Tensor]


@full_precision
def dwt2(images: Tensor, *, wavelet: str = "haar", levels: int = 2) -> tuple[Tensor, list[Details]]:
    """Transform (B, C, H, W) images as `pywt.wavedec2(..., mode="symmetric")` does.

    Returns:
        The approximation, and per level the horizontal, vertical and diagonal details,
        coarsest level first.

    >>> approximation, details = dwt2(torch.ones(1, 1, 8, 8))
    >>> approximation[0, 0].tolist()
    [[4.0, 4.0], [4.0, 4.0]]
    """
    check_batch(images)
    images = as_float(images)
    if wavelet == "haar" and not any(side % 2**levels for side in images.shape[-2:]):
        return _unpadded_haar(images, levels)

    import ptwt

    # ptwt would fold the two leading axes in a way that fixes the batch size in an ONNX export.
    planes, leading = images.flatten(0, 1), images.shape[:2]
    approximation, *details = ptwt.wavedec2(planes, wavelet, mode="symmetric", level=levels)
    bands = [[band.unflatten(0, leading) for band in level] for level in details]
    return approximation.unflatten(0, leading), [(a, b, c) for a, b, c in bands]


def _unpadded_haar(images: Tensor, levels: int) -> tuple[Tensor, list[Details]]:
    # With nothing to pad, sums and differences are several times faster than a convolution.
    details = []
    for _ in range(levels):
        upper, lower = images.unflatten(-2, (-1, 2)).unbind(-2)
        upper = upper * 0.5
        sums = upper.add(lower, alpha=0.5).unflatten(-1, (-1, 2)).unbind(-1)
        differences = upper.sub_(lower, alpha=0.5).unflatten(-1, (-1, 2)).unbind(-1)
        images = torch.add(*sums)
        details.append((torch.add(*differences), torch.sub(*sums), torch.sub(*differences)))
    return images, details[::-1]
