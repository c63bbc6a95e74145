"""The median filter."""

import torch
from torch import Tensor

from slicewise_core.ops.checks import check_batch


def median_filter(images: Tensor, size: int = 3) -> Tensor:
    """Filter (B, C, H, W) images with a `size` × `size` median, keeping their dtype.

    Borders repeat the edge pixel, as SciPy's `mode="nearest"` and OpenCV do.

    >>> spike = torch.zeros(1, 1, 3, 3, dtype=torch.uint8)
    >>> spike[0, 0, 1, 1] = 255
    >>> int(median_filter(spike).max())
    0
    """
    check_batch(images)
    if size < 1 or size % 2 == 0:
        raise ValueError(f"The median's size must be odd and positive, got {size}.")
    if size == 1:
        return images
    padded = _repeat_edge(_repeat_edge(images, size // 2, -1), size // 2, -2)
    if size == 3:
        return _median_of_nine(padded)
    height, width = images.shape[-2:]
    shifts = [(row, column) for row in range(size) for column in range(size)]
    return _median_of([padded.narrow(-2, y, height).narrow(-1, x, width) for y, x in shifts])


def _repeat_edge(images: Tensor, count: int, dim: int) -> Tensor:
    first, last = images.narrow(dim, 0, 1), images.narrow(dim, images.shape[dim] - 1, 1)
    return torch.cat([first] * count + [images] + [last] * count, dim)


def _threes(images: Tensor, dim: int) -> list[Tensor]:
    return [images.narrow(dim, start, images.shape[dim] - 2) for start in range(3)]


def _middle(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return a.minimum(b).maximum(a.maximum(b).minimum(c))


def _median_of_nine(padded: Tensor) -> Tensor:
    # Each column of three is sorted once and serves three windows.
    a, b, c = _threes(padded, -2)
    low, high = a.minimum(b), a.maximum(b)
    lows, middles, highs = (
        _threes(rank, -1)
        for rank in (low.minimum(c), low.maximum(high.minimum(c)), high.maximum(c))
    )
    return _middle(
        lows[0].maximum(lows[1]).maximum(lows[2]),
        _middle(*middles),
        highs[0].minimum(highs[1]).minimum(highs[2]),
    )


def _median_of(values: list[Tensor]) -> Tensor:
    # Keep the smaller half sorted while the rest stream past; its largest is the median.
    # `torch.median` would need all the shifts at once and is refused in deterministic mode.
    smallest: list[Tensor] = []
    for value in values:
        for place, held in enumerate(smallest):
            smallest[place], value = held.minimum(value), held.maximum(value)
        if len(smallest) <= len(values) // 2:
            smallest.append(value)
    return smallest[-1]
