"""Properties of symmetric co-occurrence matrices of many levels, without making the matrices."""

import math

import torch
from torch import Tensor

from slicewise_core.ops.checks import check_batch
from slicewise_core.ops.glcm import FOUR_ANGLES, Offset, pixel_pairs
from slicewise_core.ops.moments import histogram
from slicewise_core.ops.per_device import in_pieces
from slicewise_core.ops.precision import full_precision

_PIECE = 2**17  # Pixels that a CPU thread takes at once.


@full_precision
def pair_properties(quantised: Tensor, *, levels: int) -> Tensor:
    """`glcm_properties(glcm(quantised, levels=levels))` for uint8 images: (B, C, 4, 7) float32.

    Counting unordered pairs halves the cells and needs no transpose, and one product then gives
    every property that is linear in the counts. At 256 levels that is several times faster.
    """
    check_batch(quantised)
    # float64, because a variance is the difference of two large sums here.
    high, low = torch.tril_indices(levels, levels, device=quantised.device).double()
    gap = high - low
    linear = torch.stack(
        [gap.square(), gap, 1 / (1 + gap.square()), (high + low) / 2, high * low, gap.sign()]
    )
    # A pair of unequal levels fills two cells of the matrix, each with half of its count.
    cell_share = (1 - gap.sign() / 2).float()

    def sums_at(images: Tensor, offset: Offset) -> Tensor:
        first, second = pixel_pairs(images, offset)
        upper = first.maximum(second).int()
        cells = upper.addcmul_(upper, upper).bitwise_right_shift_(1).add_(first.minimum(second))
        counts = histogram(cells, len(gap))
        total = max(first.shape[-2] * first.shape[-1], 1)
        means = counts.double() @ linear.mT / total
        shares = counts / total
        asm = (shares * cell_share).mul_(shares).sum(-1, keepdim=True)
        logs = shares.clamp(min=1e-30).log_().mul_(shares).sum(-1, keepdim=True)
        return torch.cat([means, asm.double(), logs.double()], -1)

    angles = in_pieces(lambda rows: [sums_at(rows, at) for at in FOUR_ANGLES], quantised, _PIECE)
    sums = torch.stack([*angles], 2)
    contrast, dissimilarity, homogeneity, mean, product, unequal, asm, logs = sums.unbind(-1)
    covariance = product - mean.square()
    variance = covariance + contrast / 2
    correlation = (covariance / variance).where(variance > 1e-9, 1)
    entropy = math.log(2) * unequal - logs
    properties = contrast, dissimilarity, homogeneity, asm, asm.sqrt(), correlation, entropy
    return torch.stack(properties, -1).float()
