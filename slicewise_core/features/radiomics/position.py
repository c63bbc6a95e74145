"""Where a region lies in the head. These features are not PyRadiomics'."""

import torch
from torch import Tensor

from slicewise_core.features.radiomics.region import ratio
from slicewise_core.ops.head import head_box

NAMES = [f"position_{name}" for name in ("Down", "Across", "OffMidline", "OffCentre", "AreaShare")]


def position_features(slices: Tensor, masks: Tensor) -> Tensor:
    """The centroid's place in the head's box, from −1 to 1, and the region's share of that box.

    Args:
        slices: (B, H, W) values on any scale.
        masks: Booleans of that shape. An empty one gives zeros.
    """
    low, high = (end.float()[:, None, None] for end in slices.flatten(1).aminmax(dim=1))
    box = head_box((ratio(slices - low, high - low) * 255)[:, None])[:, 0].double()
    start, sides = box[:, ::2], box[:, 1::2] - box[:, ::2]
    area = masks.sum((1, 2)).double()
    profiles = masks.sum(2).double(), masks.sum(1).double()
    sums = [
        each @ (torch.arange(each.shape[1], device=each.device).double() + 0.5) for each in profiles
    ]
    centroid = ratio(torch.stack(sums, 1), area[:, None])
    down, across = ((2 * (centroid - start) / sides - 1) * area.sign()[:, None]).unbind(1)
    features = down, across, across.abs(), torch.hypot(down, across), area / sides.prod(1)
    return torch.stack(features, 1).float()
