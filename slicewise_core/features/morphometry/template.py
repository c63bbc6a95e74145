"""The mean of some brains, aligned to one another and to their mirror images."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Self

import numpy as np

from slicewise_core.data.threads import map_ahead
from slicewise_core.features.morphometry.alignment import Fit, Moving, Target
from slicewise_core.features.morphometry.tissues import WHITE, Brain
from slicewise_core.features.morphometry.voxels import VOXEL_MM, depth, nearest_in

_ROUNDS = 3
_MARGIN_MM = 10
_COVERED_SHARE, _SURE_SHARE = 0.25, 0.9
_MOST_BELOW_USUAL = 0.1  # A brain whose correlation is further below the median is left out.
# The parts of a pose in which the template could drift. Its symmetry holds the others.
_DRIFTING = np.array([1, 1, 0, 0, 0, 1, 1, 1, 1])


class Template:
    """A mean brain on the grid of 2 mm cubes, with its centre in the middle of the array.

    Args:
        layers: (4, D, H, W) uint8, in 255ths: the share of scans that show each voxel, the share
            of those with brain there, the share of CSF in that brain, and its intensity.

    Attributes:
        covered: Where enough scans have data.
        sure: Where nearly all of those have brain.
        csf: The usual share of CSF.
    """

    def __init__(self, layers: np.ndarray) -> None:
        self.layers = layers
        seen, brain, self.csf, self._image = layers / np.float32(255)
        self.covered = seen >= _COVERED_SHARE
        self.sure = self.covered & (brain >= _SURE_SHARE)

    @classmethod
    def of(cls, brains: Sequence[Brain]) -> Self:
        """Average some brains by their centres, then align each to that mean and average again."""
        moving = list(map_ahead(Moving, brains))
        reach = [abs(np.argwhere(each.brain.mask) - each.centre).max(0) for each in moving]
        half = np.ceil(np.percentile(reach, 75, axis=0) + _MARGIN_MM / VOXEL_MM).astype(int)
        shape = tuple((2 * half + 1).tolist())
        template = cls(_mean(moving, np.zeros((len(moving), 9)), shape))
        fits = [Fit(np.zeros(9))] * len(moving)
        for _ in range(_ROUNDS):
            fits = list(map_ahead(partial(_refit, template.target), zip(moving, fits, strict=True)))
            poses, _, correlations = (np.array(each) for each in zip(*fits, strict=True))
            poses -= np.median(poses, axis=0) * _DRIFTING
            kept = np.flatnonzero(correlations >= np.median(correlations) - _MOST_BELOW_USUAL)
            template = cls(_mean([moving[each] for each in kept], poses[kept], shape))
        return template

    @cached_property
    def target(self) -> Target:
        return Target(self._image * (255 / WHITE), self.covered)

    @cached_property
    def depth(self) -> np.ndarray:
        """Millimetres under the brain's surface. The faces of a slab are no surface."""
        return depth((self.layers[1] >= 128)[nearest_in(self.covered)])


def _refit(target: Target, latest: tuple[Moving, Fit]) -> Fit:
    return latest[0].improve(target, latest[1].pose)


def _mean(moving: Sequence[Moving], poses: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    def resample(number: int) -> np.ndarray:
        brain = moving[number].brain
        maps = brain.seen, brain.mask, brain.tissues()[0], brain.image
        return moving[number].resample(maps, poses[number], np.ones(shape, bool))

    sums = sum(map_ahead(resample, range(len(moving))), np.float32(0))
    seen, brain, csf, image = sums + np.flip(sums, -1)
    pairs = (seen, 2 * len(moving)), (brain, seen), (csf, brain), (image / 255, seen)
    shares = np.stack([part / np.maximum(whole, 1e-3) for part, whole in pairs])
    return (255 * shares.clip(0, 1)).round().astype(np.uint8)
