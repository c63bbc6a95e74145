"""Grey to colour."""

import numpy as np
import torch
from torch import Tensor

from slicewise_core.ops.checks import check_batch

# The default map's red, green and blue, as positions and the values there. Importing matplotlib
# for them would cost every command a tenth of a second.
_JET = (
    ((0.35, 0.66, 0.89, 1), (0, 1, 1, 0.5)),
    ((0.125, 0.375, 0.64, 0.91), (0, 1, 1, 0)),
    ((0, 0.11, 0.34, 0.65), (0.5, 1, 1, 0)),
)


def colour_table(name: str) -> Tensor:
    """The (3, 256) uint8 red, green and blue values of a matplotlib colour map."""
    if name == "jet":
        curves = np.array([np.interp(np.linspace(0, 1, 256), *knots) for knots in _JET])
        return torch.from_numpy((curves * 255).astype(np.uint8))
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
