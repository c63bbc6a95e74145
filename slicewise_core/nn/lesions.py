"""A coarse map of where the lesion is, which masks teach and prediction needs no mask for."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import (
    adaptive_avg_pool2d,
    binary_cross_entropy_with_logits,
    interpolate,
    layer_norm,
    logsigmoid,
)

from slicewise_core.nn.warping import pixel_centres

_HIDDEN = 64
_FINER = 4  # The loss is taken on this many points per cell and side.
_SHARPNESS = 3  # So that the likeliest lesion, not the many faint cells, decides the centre.
_JITTER = 0.06


class LesionMap(nn.Module):
    """Scores each cell of a backbone's feature maps as lesion, and pools the cells by that.

    Where no slice has a mask, the labels alone teach it which cells to weigh.

    Args:
        width: The channels of those maps together.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        last = nn.Conv2d(_HIDDEN, 1, 3, padding=1)
        nn.init.constant_(last.bias, -3)  # type: ignore[arg-type]
        self.layers = nn.Sequential(nn.Conv2d(width, _HIDDEN, 1), nn.GELU(), last)

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Map (B, C, h, w) maps, finest first, to (B, 1, h, w) logits and (B, width) features."""
        scaled = [layer_norm(x.movedim(1, -1), x.shape[1:2]).movedim(-1, 1) for x in maps]
        shape = maps[0].shape[2:]
        cells = torch.cat([interpolate(each, shape, mode="bilinear") for each in scaled], 1)
        logits = self.layers(cells).float()
        return logits, (cells * _shares(logits, 1)).sum((2, 3))


def _shares(logits: Tensor, power: int) -> Tensor:
    return (power * logsigmoid(logits)).flatten(1).softmax(1).view_as(logits)


def lesion_centres(logits: Tensor, masks: Tensor | None = None) -> Tensor:
    """Return the (B, 2) x and y of each lesion, between -1 and 1.

    Args:
        logits: From `LesionMap`.
        masks: In training, as for `lesion_loss`. A marked lesion's centre then stands in for the
            predicted one, and all centres are jittered, as predictions will be.
    """
    centres = _centres(_shares(logits.detach(), _SHARPNESS))
    if masks is None:
        return centres
    area = masks.sum((2, 3), keepdim=True)
    marked = _centres(masks / area.clamp(min=1e-6))
    return marked.where(area.flatten(1) > 0, centres) + _JITTER * torch.randn_like(centres)


def _centres(shares: Tensor) -> Tensor:
    x, y = (pixel_centres(shares.shape[axis], shares.device) for axis in (3, 2))
    return torch.cat([(shares.sum(2) * x).sum(2), (shares.sum(3) * y).sum(2)], 1)


def lesion_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Return each slice's cross-entropy plus soft Dice loss, as (B,).

    Args:
        logits: From `LesionMap`.
        masks: (B, 1, H, W) shares of each pixel that are lesion. A slice that has no mask is all
            -1, and its loss is 0.
    """
    logits = interpolate(logits, scale_factor=_FINER, mode="bilinear")
    wanted = adaptive_avg_pool2d(masks.clamp(min=0), logits.shape[2]).flatten(1)
    logits = logits.flatten(1)
    found = logits.sigmoid()
    dice = (2 * (found * wanted).sum(1) + 1) / ((found + wanted).sum(1) + 1)
    entropy = binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(1)
    return (entropy + 1 - dice) * (masks[:, 0, 0, 0] >= 0)
