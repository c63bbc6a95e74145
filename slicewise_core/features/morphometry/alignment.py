"""Affine alignment of a brain to a template, by least squares.

A pose is three shifts in millimetres, a rotation vector and three log scales. It leads from
millimetres about the brain's centre to millimetres about the middle of the template's array.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from slicewise_core.features.morphometry.tissues import WHITE, Brain
from slicewise_core.features.morphometry.voxels import VOXEL_MM, blur, nearest_in, sample

# Each pass's blur in millimetres, and how many points it compares.
_PASSES = ((6.0, 1500), (3.0, 5000))
_FEWEST_POINTS = 100
_NUDGE = 1e-6  # For a pose's finite differences.
_GOOD_FIT, _CLEAR_GAIN = 0.91, 0.03  # In `Fit.score`.

# Penalties on a pose. A slab says little of its height, so that scale follows the other two:
# left free, it would squeeze large ventricles to the template's size.
_PENALTIES = np.diag([*[6e-5] * 3, *[1e-3] * 3, 0.4, 0.1, 0.1])
_PENALTIES[6, 7:] = -0.2

# Where to start again when the first fit is poor: higher or lower, tilted, or on other axes.
_OTHER_STARTS = [
    *(np.eye(9)[0] * mm for mm in (-24, 24)),
    *(np.eye(9)[axis] * radians for axis in (3, 4, 5) for radians in (-0.5, 0.5)),
    *(np.pad(turn, 3) for turn in Rotation.create_group("O").as_rotvec() if turn.any()),
]


class Target:
    """A template's image, ready to be aligned to.

    Args:
        image: Its intensities, with white matter at 1.
        covered: Where those are known.
    """

    def __init__(self, image: np.ndarray, covered: np.ndarray) -> None:
        self.covered, self.middle = covered, (np.array(image.shape) - 1) / 2
        nearest = nearest_in(covered)
        blurred = [_blur_known(image, covered, mm)[nearest] for mm, _ in _PASSES]
        self.layers = [np.stack([each, *np.gradient(each, VOXEL_MM)]) for each in blurred]

    def indices(self, places: np.ndarray) -> np.ndarray:
        """Where (N, 3) millimetres lie in the template's array."""
        return places / VOXEL_MM + self.middle

    def at(self, layer: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The nearest values of an array on the template's grid, at (N, 3) millimetres."""
        nearest = self.indices(places).round().astype(int)
        return layer.take(np.ravel_multi_index(nearest.T, layer.shape, "clip"))

    def covers(self, points: np.ndarray, pose: np.ndarray) -> np.ndarray:
        """Which of a brain's (N, 4) points a pose puts where the template is known."""
        return self.at(self.covered, points @ _matrix(pose).T)


class Fit(NamedTuple):
    """A pose, the share of the brain that it puts on the template, and their correlation there."""

    pose: np.ndarray
    overlap: float = 0
    correlation: float = 0

    @property
    def score(self) -> float:
        """The correlation, less a little for a small overlap, which is easier to fit."""
        return self.correlation - 0.15 * (1 - self.overlap)


class Moving:
    """A brain, ready to be aligned."""

    def __init__(self, brain: Brain) -> None:
        self.brain, self.centre = brain, np.array(ndimage.center_of_mass(brain.mask))
        near = np.argwhere(brain.seen & ndimage.maximum_filter(brain.mask, 7))
        near = near[np.random.default_rng(0).permutation(len(near))]
        self.samples = []
        for mm, count in _PASSES:
            image = _blur_known(brain.image / np.float32(WHITE), brain.seen, mm)
            self.samples.append((self._points(near[:count]), image[tuple(near[:count].T)]))

    def _points(self, indices: np.ndarray) -> np.ndarray:
        return np.c_[(indices - self.centre) * VOXEL_MM, np.ones(len(indices))]

    def places(self, indices: np.ndarray, pose: np.ndarray) -> np.ndarray:
        """Where (N, 3) of the brain's voxels lie in the template, in millimetres."""
        return self._points(indices) @ _matrix(pose).T

    def resample(
        self, maps: Sequence[np.ndarray], pose: np.ndarray, where: np.ndarray
    ) -> np.ndarray:
        """Bring maps on the brain's grid onto a template's, inside its mask `where`."""
        places = np.argwhere(where) - (np.array(where.shape) - 1) / 2 - pose[:3] / VOXEL_MM
        indices = places @ np.linalg.inv(_matrix(pose)[:, :3]).T + self.centre
        moved = np.zeros((len(maps), *where.shape), np.float32)
        moved[:, where] = sample(np.array(maps, np.float32), indices, "zeros")
        return moved

    def align(self, target: Target) -> Fit:
        """Find the pose, starting from how the brain lies, and from elsewhere if that fits ill."""
        first = self.improve(target, np.zeros(9))
        if first.score >= _GOOD_FIT and not self._fits_better_reversed(target, first.pose):
            return first
        rough = [self.improve(target, start, passes=1) for start in _OTHER_STARTS]
        other = self.improve(target, max(rough, key=lambda fit: fit.score).pose)
        return other if other.score > first.score + _CLEAR_GAIN else first

    def _fits_better_reversed(self, target: Target, pose: np.ndarray) -> bool:
        """A brain that lies back to front or upside down can still fit well by its outline."""
        halves = Rotation.from_rotvec(np.pi * np.eye(3)[:2]) * Rotation.from_rotvec(pose[3:6])
        starts = [pose, *(np.pad(turn, 3) for turn in halves.as_rotvec())]
        scores = [self.improve(target, start, passes=1, steps=3).score for start in starts]
        return max(scores[1:]) > scores[0]

    def improve(
        self, target: Target, pose: np.ndarray, passes: int = len(_PASSES), steps: int = 25
    ) -> Fit:
        """Go from a pose to the best one near it, from coarse to fine."""
        fit = Fit(pose)
        for (points, values), layers in zip(self.samples[:passes], target.layers, strict=False):
            # Chosen before each pass, or sliding off the template would count as a better fit.
            used = target.covers(points, fit.pose)
            if used.sum() < _FEWEST_POINTS:
                return Fit(pose)
            found, correlation = _solve(points[used], values[used], target, layers, fit.pose, steps)
            fit = Fit(found, target.covers(points, found).mean(), correlation)
        return fit


def _solve(
    points: np.ndarray,
    values: np.ndarray,
    target: Target,
    layers: np.ndarray,
    start: np.ndarray,
    steps: int,
) -> tuple[np.ndarray, float]:
    weight = len(points) ** -0.5

    def under(some: np.ndarray, pose: np.ndarray) -> np.ndarray:
        return sample(some, target.indices(points @ _matrix(pose).T), "border")

    def residuals(pose: np.ndarray) -> np.ndarray:
        errors = under(layers[:1], pose)[0] - values
        return np.r_[weight * (errors - errors.mean()), _PENALTIES @ pose]

    def jacobian(pose: np.ndarray) -> np.ndarray:
        by_entry = np.hstack([slope[:, None] * points for slope in under(layers[1:], pose)])
        nudged = _matrix(pose + _NUDGE * np.eye(10, 9)).reshape(10, -1)
        errors = by_entry @ (nudged[:9] - nudged[9]).T / _NUDGE
        return np.vstack([weight * (errors - errors.mean(0)), _PENALTIES])

    # Solved for the change, since the first step's size follows from where the search starts.
    change = least_squares(
        lambda change: residuals(start + change),
        np.zeros(9),
        lambda change: jacobian(start + change),
        x_scale=np.repeat([10, 0.2, 0.1], 3),
        ftol=1e-4,
        max_nfev=steps,
    ).x
    found = under(layers[:1], start + change)[0]
    return start + change, float(np.corrcoef(found, values)[0, 1]) if np.ptp(found) else 0


def _matrix(pose: np.ndarray) -> np.ndarray:
    """The (..., 3, 4) matrices of (..., 9) poses."""
    shift, turn, scale = np.split(pose, 3, -1)
    linear = np.exp(scale)[..., None] * Rotation.from_rotvec(turn).as_matrix()
    return np.concatenate([linear, shift[..., None]], -1)


def _blur_known(image: np.ndarray, known: np.ndarray, mm: float) -> np.ndarray:
    return blur(image * known, mm) / np.maximum(blur(known, mm), 1e-6)
