"""The twelve features of the GLCM stacking article."""

import torch
from torch import Tensor

from slicewise_core.data.options import STANDARD_SIZE, View
from slicewise_core.features.base import Extractor
from slicewise_core.ops.glcm import GLCM_PROPERTIES
from slicewise_core.ops.moments import MOMENTS, moments
from slicewise_core.ops.pairs import pair_properties


class GlcmStatistics(Extractor):
    """Five statistics of the pixels, and seven of their co-occurrence, averaged over four angles.

    Args:
        levels: The grey levels of the co-occurrence matrix, from 2 to 256.
        size: The side that slices are resized to. `null` keeps their own size, at the risk that
            the features tell scanners apart by resolution.
    """

    bytes_per_pixel = 64

    def __init__(self, levels: int = 256, size: int | None = STANDARD_SIZE) -> None:
        super().__init__()
        if not 2 <= levels <= 256:
            raise ValueError(f"levels must be from 2 to 256, not {levels}.")
        self.levels = levels
        self.view = View(size=size)
        self.feature_names = [*MOMENTS, "standard_deviation", *GLCM_PROPERTIES]

    def forward(self, slices: Tensor, masks: Tensor | None = None) -> Tensor:
        first_order = moments(slices).squeeze(1)
        if self.levels < 256:
            slices = (slices.int() * self.levels >> 8).byte()
        second_order = pair_properties(slices, levels=self.levels).mean((1, 2))
        return torch.cat([first_order, first_order.narrow(1, 1, 1).sqrt(), second_order], 1)
