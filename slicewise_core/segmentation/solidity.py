"""Finding one bright, compact lesion per slice by threshold, morphology, area and solidity."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slicewise_core.errors import SlicewiseError
from slicewise_core.ops.checks import check_batch
from slicewise_core.ops.components import label_components
from slicewise_core.ops.head import head_box, head_mask
from slicewise_core.ops.morphology import closing, dilate, erode, fill_holes, opening
from slicewise_core.ops.outline import solidity
from slicewise_core.ops.percentiles import masked_percentiles
from slicewise_core.ops.precision import full_precision
from slicewise_core.segmentation.chains import strongest_chain
from slicewise_core.specs import Configurable

# The head is stretched over a grid of this side, so that no setting depends on the resolution.
GRID = 128

_CPU_CHUNK, _GPU_CHUNK = 32, 512
_TISSUE, _BACKGROUND = 100, 35  # The head's mean brightness is scaled to the first.
_DARK = 0.6  # Bone and fluid lie below this share of the brain's brightness.
_CONTRAST_STEPS = (0.5, 1, 2)
_CANDIDATES = 2  # Per threshold.
_REFINEMENTS = 2


class SoliditySegmenter(Configurable):
    """Finds the one region of the brain that is bright, large and compact.

    Lengths are in 1/128 of the head's extent. A slice with no such region gets an empty mask.

    Args:
        threshold: How bright a candidate is, as a multiple of normal brain. Half and twice
            this excess are tried too.
        min_area: The least area of a candidate, as a share of the brain.
        min_solidity: The least solidity (area over convex-hull area) of a candidate.
        good_solidity: Below this solidity a candidate counts for less than its area.
        edge: Where the outline is drawn, from the brightness around the lesion (0) to its own (1).
        skull: The depth of scalp and skull.
        opening_radius: Parts thinner than this are cut off a candidate.
        closing_radius: Gaps thinner than this are filled in the result.
        min_overlap: In `segment`, the least Dice at which regions of nearby slices are one lesion.
            A volume keeps its strongest lesion only; with 0, it keeps every slice's region.
    """

    labels = (1,)

    def __init__(
        self,
        threshold: float = 1.35,
        min_area: float = 0.004,
        min_solidity: float = 0.5,
        good_solidity: float = 0.7899,
        edge: float = 0.4,
        skull: int = 7,
        opening_radius: int = 3,
        closing_radius: int = 4,
        min_overlap: float = 0.4,
    ) -> None:
        if not threshold > 1:
            raise SlicewiseError(f"threshold must be above 1, not {threshold}.")
        for names, limit in (
            (("min_area", "min_solidity", "good_solidity", "edge", "min_overlap"), 1),
            (("skull", "opening_radius", "closing_radius"), GRID // 4),
        ):
            for name in names:
                if not 0 <= (value := self.get_params()[name]) <= limit:
                    raise SlicewiseError(f"{name} must be from 0 to {limit}, not {value}.")
        self.threshold, self.min_area, self.edge = threshold, min_area, edge
        self.min_solidity, self.good_solidity = min_solidity, good_solidity
        self.skull, self.opening_radius, self.closing_radius = skull, opening_radius, closing_radius
        self.min_overlap = min_overlap

    def __call__(self, slices: Tensor) -> Tensor:
        """Map (B, 1, H, W) slices on any intensity scale to boolean masks of that shape."""
        return self._regions(slices)[0]

    def outline(self, slices: Tensor, is_volume: bool) -> Tensor:
        """Map (N, 1, H, W) slices, of one volume or unrelated, to (N, H, W) masks of 0 and 1."""
        if slices.shape[1] != 1:
            raise SlicewiseError("The threshold method takes one sequence; see --data.sequences.")
        masks, strengths = self._regions(slices)
        if is_volume and self.min_overlap:
            return strongest_chain(masks[:, 0], strengths, self.min_overlap).byte()
        return masks[:, 0].byte()

    def _regions(self, slices: Tensor) -> tuple[Tensor, Tensor]:
        check_batch(slices)
        chunks = slices.split(_CPU_CHUNK if slices.is_cpu else _GPU_CHUNK)
        masks, strengths = zip(*map(self._segment, chunks), strict=True)
        return torch.cat(masks), torch.cat(strengths)

    def _segment(self, slices: Tensor) -> tuple[Tensor, Tensor]:
        """Each slice's mask, and how much it looks like a part of a lesion."""
        heads, start, extent = _to_grid(slices)
        smooth = _blur(_blur(heads))
        brain = self._brain(heads, smooth)
        # A large lesion lifts the median, so normal tissue is read a little below it.
        tissue = brain & (smooth > _DARK * _percentile(smooth, brain, 50))
        relative = smooth / _percentile(smooth, tissue, 40).clamp(min=1)
        lesion = self._best_candidate(relative, brain)
        for _ in range(_REFINEMENTS):
            lesion = self._redraw(lesion, relative, brain)
        lesion = fill_holes(closing(lesion, self.closing_radius))
        masks = _resample(lesion[:, None], -start / extent, 1 / extent, *slices.shape[2:]) > 0.5
        # Where there is little brain, as at the neck and the crown, bright regions are mostly fat.
        excess = ((relative - 1) * lesion).sum((1, 2)).clamp(min=0)
        return masks, excess * brain.sum((1, 2)) * extent.prod(1) ** 2

    def _brain(self, heads: Tensor, smooth: Tensor) -> Tensor:
        head = head_mask(opening(smooth > _BACKGROUND, 1)[:, None], threshold=0)[:, 0]
        inner = erode(head, self.skull)
        tissue = opening(inner & (heads > _DARK * _percentile(smooth, inner, 50)), 3)
        return fill_holes(closing(_largest(tissue, tissue, 1)[:, 0], 4))

    def _best_candidate(self, relative: Tensor, brain: Tensor) -> Tensor:
        deep = erode(brain, 5)  # The cortex and what is left of the skull are bright too.
        excesses = [(self.threshold - 1) * step for step in _CONTRAST_STEPS]
        bright = torch.stack([deep & (relative > 1 + excess) for excess in excesses], 1)
        bright = fill_holes(opening(bright, self.opening_radius)).flatten(0, 1)
        regions = _largest(bright, bright, _CANDIDATES).view(len(brain), -1, GRID, GRID)

        area = regions.sum((2, 3))
        compact = solidity(regions.flatten(0, 1)).view_as(area)
        fits = (area >= self.min_area * brain.sum((1, 2))[:, None]) & (compact >= self.min_solidity)
        brightness = relative[:, None].where(regions, 0).sum((2, 3)) / area.clamp(min=1)
        score = area * (brightness - 1) ** 3 * compact.clamp(max=self.good_solidity) ** 2
        choice = score.where(fits, -torch.inf).argmax(1)
        best = regions[torch.arange(len(brain), device=brain.device), choice]
        return best & fits.any(1)[:, None, None]

    def _redraw(self, lesion: Tensor, relative: Tensor, brain: Tensor) -> Tensor:
        """Threshold again, between the lesion's brightness and that of the tissue around it."""
        around = brain & dilate(lesion, 6) & ~dilate(lesion, 2) & (relative > _DARK)
        level = _mean(relative, around).lerp(_mean(relative, lesion & (relative > 1)), self.edge)
        return _largest(opening(brain & (relative > level), 1), lesion, 1)[:, 0]


def _to_grid(slices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each head on the grid, and the (y, x) start and extent of its box as shares of the slice."""
    side = 2 * GRID
    x = F.interpolate(slices.float(), (side, side), mode="bilinear", antialias=True)[:, 0]
    x = x - x.amin((1, 2), keepdim=True)
    bright = _mean(x, x > x.mean((1, 2), keepdim=True))
    # On a blank slice, all that is left by now is the rounding of the resize.
    varies = slices.amax((2, 3))[..., None] > slices.amin((2, 3))[..., None]
    x = (x * (_TISSUE / bright).where(varies & (bright > 0), 0))[:, None]
    box = head_box(x.clamp(max=255), _BACKGROUND)[:, 0] / side
    start, extent = box[:, ::2], box[:, 1::2] - box[:, ::2]
    return _resample(x, start, extent, GRID, GRID)[:, 0], start, extent


@full_precision
def _resample(images: Tensor, start: Tensor, extent: Tensor, height: int, width: int) -> Tensor:
    y, x = (
        start[:, [axis]] + extent[:, [axis]] * (torch.arange(n, device=images.device) + 0.5) / n
        for axis, n in enumerate((height, width))
    )
    grid = torch.stack(torch.broadcast_tensors(2 * x[:, None] - 1, 2 * y[..., None] - 1), -1)
    return F.grid_sample(images.float(), grid, align_corners=False)


def _blur(x: Tensor) -> Tensor:
    padded = F.pad(x, (1, 1, 1, 1))
    rows = padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]
    return (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16


def _mean(x: Tensor, masks: Tensor) -> Tensor:
    return (x * masks).sum((1, 2), keepdim=True) / masks.sum((1, 2), keepdim=True).clamp(min=1)


def _percentile(x: Tensor, masks: Tensor, percent: float) -> Tensor:
    return masked_percentiles(x.flatten(1), masks.flatten(1), [percent])[..., None]


def _largest(masks: Tensor, within: Tensor, count: int) -> Tensor:
    """The `count` components of each mask with the most pixels in `within`: (N, count, H, W)."""
    labels, found = label_components(masks)
    size = labels.new_zeros(len(found.area) + 1)
    size = size.scatter_add_(0, (labels + 1).flatten(), within.flatten().long())[1:]
    # Ties go to the later component, whatever else is in the batch.
    rank = size * len(size) + torch.arange(len(size), device=masks.device)
    rank = rank.where(size > 0, -1)
    chosen = []
    for _ in range(count):
        top = rank.new_full((len(masks),), -1).scatter_reduce_(0, found.plane, rank, "amax")
        chosen.append(labels == (top % max(len(size), 1)).where(top >= 0, -2)[:, None, None])
        rank = rank.where(rank != top[found.plane], -1)
    return torch.stack(chosen, 1)
