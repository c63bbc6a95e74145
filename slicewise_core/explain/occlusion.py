"""Heat maps for any model: how its prediction moves when parts of the slice are hidden."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv_transpose2d

from slicewise_core.data.options import View
from slicewise_core.data.slices import SliceSet
from slicewise_core.devices import pixels_per_batch
from slicewise_core.explain.log_odds import log_odds
from slicewise_core.features.base import Extractor
from slicewise_core.features.extraction import extract_batch
from slicewise_core.ops.head import head_box, head_mask
from slicewise_core.ops.pooling import grid_means

# The slice is cut into CELLS × CELLS cells, and a patch of PATCH × PATCH cells slides over them.
CELLS = 14
PATCH = 3
_STEPS = CELLS - PATCH + 1


@torch.no_grad()
def occlusion(
    extractors: Sequence[Extractor],
    logits: Callable[[Tensor], Tensor],
    slices: SliceSet,
    targets: Tensor,
    device: torch.device,
) -> Tensor:
    """(N, 1, CELLS, CELLS) log-odds that the patches over each cell add to the targets.

    In turns, a patch is hidden, or all but the patch is. Hiding alone would miss a lesion so
    large that the rest of it keeps the model sure. Each extractor sees the patch at the same
    place in its own view, and nothing that is hidden is cached.
    """
    steps = torch.arange(_STEPS, device=device)
    shown = ((steps[:, None] + steps) % 2).bool()
    parts = [dict(_trials(each, slices, shown.flatten())) for each in extractors]
    gains, changed = [], []
    for row, target in enumerate(targets):
        features = torch.cat([part[row][0] for part in parts], 1)
        whole, nothing, odds = log_odds(logits(features), target.expand(len(features))).split(
            [1, 1, _STEPS**2]
        )
        odds = odds.view_as(shown)
        gains.append(torch.stack([(odds - nothing) * shown, (whole - odds) * ~shown]))
        changed.append(torch.cat([part[row][1] for part in parts]).amax(0))

    def spread(values: Tensor) -> Tensor:
        return conv_transpose2d(values, values.new_ones(2, 1, PATCH, PATCH), groups=2)

    counts = spread(torch.stack([shown, ~shown]).float()).clamp(min=1)
    # A cell that is the same hidden or not had no part in its patches' effect.
    return (spread(torch.stack(gains)) / counts).mean(1, keepdim=True) * torch.stack(changed)


def featureless(values: Tensor, pixels: Tensor) -> Tensor:
    """(B, C, H, W) `values` with the head at its median, and the background at its own.

    The head is found in the uint8 `pixels`. A patch of this keeps the head's outline, where a
    black or grey one would move the box that extractors crop to, and with it every feature.
    """
    top, bottom, left, right = head_box(pixels)[..., None, None].unbind(2)
    y, x = (torch.arange(side, device=pixels.device) for side in pixels.shape[2:])
    head = head_mask(pixels) & (y[:, None] >= top) & (y[:, None] < bottom)
    head &= (x >= left) & (x < right)
    return _median(values, head).where(head, _median(values, ~head))


def _median(values: Tensor, region: Tensor) -> Tensor:
    ranked = values.float().where(region, torch.inf).flatten(2).sort().values
    middle = ranked.gather(2, region.flatten(2).sum(2, keepdim=True) // 2)
    return middle.nan_to_num(posinf=0).to(values.dtype).unsqueeze(-1)


def _trials(
    extractor: Extractor, slices: SliceSet, shown: Tensor
) -> Iterator[tuple[int, tuple[Tensor, Tensor]]]:
    """Per row: features whole, all hidden and per patch; and the share of each cell that varies."""
    view, device = extractor.view, shown.device
    slices = extractor.with_masks(slices, device)
    budget = pixels_per_batch(device, extractor.bytes_per_pixel)
    spacing = torch.from_numpy(slices.spacing(view)).to(device)
    for rows, pixels, masks in slices.batches(view, pixels_per_batch=1):
        values = grey = torch.from_numpy(pixels).to(device)
        if view.raw:
            grey = torch.from_numpy(next(slices.subset(rows).batches(View(view.size))).pixels)
        cover = featureless(values, grey.to(device))
        mask = None if masks is None else torch.from_numpy(masks).to(device)
        differs = (values != cover).any(1, keepdim=True).float()
        down, across = (_bands(side, device) for side in values.shape[2:])

        # A patch that changes no pixel, as on a black background, need not be computed.
        patches = (down.float() @ differs[0, 0] @ across.float().T).flatten().nonzero().flatten()
        steps = spacing[rows]
        ends = torch.cat([extract_batch(extractor, each, mask, steps) for each in (values, cover)])
        features = ends[shown.long()]
        step = max(budget // values.numel(), 1)
        for start in range(0, len(patches), step):
            some = patches[start : start + step]
            inside = down[some // _STEPS, None, :, None] & across[some % _STEPS, None, None, :]
            images = values.where(inside == shown[some].view(-1, 1, 1, 1), cover)
            same_mask = None if mask is None else mask.repeat(len(some), 1, 1, 1)
            features[some] = extract_batch(
                extractor, images, same_mask, steps.expand(len(some), -1)
            )
        yield int(rows[0]), (torch.cat([ends, features]), grid_means(differs, CELLS))


def _bands(side: int, device: torch.device) -> Tensor:
    """(steps, side): the pixels that the patch covers at each step along one axis."""
    cell = (2 * np.arange(side) + 1) * CELLS // (2 * side) - np.arange(_STEPS)[:, None]
    return torch.from_numpy((cell >= 0) & (cell < PATCH)).to(device)
