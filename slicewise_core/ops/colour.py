"""Grey to colour."""

import torch
from torch import Tensor

from slicewise_core.ops.checks import check_batch


def colour_table(name: str) -> Tensor:
    """The (3, 256) uint8 red, green and blue values of a matplotlib colour map."""
    from matplotlib import colormaps

    if name not in colormaps:
        raise ValueError(f"{name!r} is not one of matplotlib's colour maps, such as 'jet'.")
    rgba = colormaps[name].resampled(256)(range(256), bytes=True)
    return torch.from_numpy(rgba[:, :3].T.copy())


def apply_colour_map(images: Tensor, table: Tensor) -> Tensor:
    """Look uint8 (B, C, H, W) images up in a (3, 256) table: (B, 3C, H, W), in the table's dtype.

    >>> black = torch.zeros(1, 1, 1, 1, dtype=torch.uint8)
    >>> apply_colour_map(black, colour_table("jet")).flatten().tolist()
    [0, 0, 127]
    """
    check_batch(images)
    if images.dtype != torch.uint8:
        raise ValueError(f"Colour maps take uint8 images, got {images.dtype}.")
    batch, channels, height, width = images.shape
    levels = images.reshape(batch * channels, 1, -1).long().expand(-1, len(table), -1)
    coloured = table.expand(batch * channels, -1, -1).gather(2, levels)
    return coloured.view(batch, -1, height, width)
