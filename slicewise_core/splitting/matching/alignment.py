"""Laying one picture on another, and measuring how well they then agree."""

from typing import NamedTuple

import cv2
import numpy as np

_FEWEST_INLIERS = 4
_LARGEST_ZOOM = 2.5
_WORTH_REFINING = 0.5
_FAINTEST_EDGE = 0.02  # per pixel, in standard deviations of the picture
_SMALLEST_OVERLAP = 0.1  # of the frame


class Fit(NamedTuple):
    """How well two pictures agree once aligned.

    Attributes:
        likeness: The median local correlation of their gradients, up to 1.
        inliers: How many keypoints agree on the alignment.
        movement: How far, in pixels, the alignment moves the middle of the picture.
    """

    likeness: float
    inliers: int
    movement: float


def even_contrast(picture: np.ndarray) -> np.ndarray:
    """Divide a picture's detail by its local contrast, so that the scalp does not dominate."""
    image = _standardise(picture)
    detail = image - _blur(image, 4)
    return detail / (np.sqrt(_blur(detail * detail, 4)) + 0.1)


def align(
    first: np.ndarray,
    second: np.ndarray,
    first_points: np.ndarray,
    second_points: np.ndarray,
    mirrored: bool,
) -> Fit | None:
    """Fit an affine map from matched points, refine it on the pixels, and judge it.

    Args:
        first: A square uint8 picture.
        second: Another of the same size.
        first_points: (M, 2) places in `first`, surest first.
        second_points: The places in `second` that they seem to match.
        mirrored: Whether the map includes a flip.

    Returns:
        The fit, or `None` if the points agree on no plausible map.
    """
    signs = np.array([-1 if mirrored else 1, 1, 1], np.float32)
    warp, inliers = _from_points(first_points * signs[:2], second_points)
    if warp is None or inliers < _FEWEST_INLIERS:
        return None
    warp = (warp * signs).astype(np.float32)
    template, moving = even_contrast(first), even_contrast(second)
    laid, overlap = _lay(moving, warp)
    if cv2.computeECC(template, laid, overlap.view(np.uint8)) < _WORTH_REFINING:
        return None
    try:
        stop = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 2e-3)
        everywhere = np.ones_like(second)
        warp = cv2.findTransformECC(template, moving, warp, cv2.MOTION_AFFINE, stop, everywhere, 3)[
            1
        ]
    except cv2.error:  # how OpenCV says that the search diverged
        return None
    if not _is_plausible(warp):
        return None
    return Fit(likeness(first, *_lay(second, warp)), inliers, _movement(warp, len(first)))


def likeness_under_flips(first: np.ndarray, second: np.ndarray) -> float:
    """The `likeness` of two pictures under the flip that suits them best."""
    detail, other = even_contrast(first), even_contrast(second)
    axes = max([(), (0,), (1,), (0, 1)], key=lambda axes: (detail * np.flip(other, axes)).sum())
    return likeness(first, np.flip(second, axes))


def _from_points(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray | None, int]:
    """RANSAC: turn, zoom and shift first, then shear too if more points agree on that."""
    for side in (0, 1):  # A place that matches many would make a collapsed map look good.
        places = np.round((first, second)[side]) @ (1, 1000)
        kept = np.sort(np.unique(places, return_index=True)[1])
        first, second = first[kept], second[kept]
    best, most = None, 0
    for estimate, tolerance in ((cv2.estimateAffinePartial2D, 4), (cv2.estimateAffine2D, 2.5)):
        if len(first) < _FEWEST_INLIERS:
            break
        warp, agreeing = estimate(first, second, ransacReprojThreshold=tolerance, maxIters=60)
        if warp is None or not _is_plausible(warp) or agreeing.sum() < most:
            break
        best, most = warp, int(agreeing.sum())
        if most < _FEWEST_INLIERS:
            break
    return best, most


def _is_plausible(warp: np.ndarray) -> bool:
    if not np.isfinite(warp).all():
        return False
    most, least = np.linalg.svd(warp[:, :2], compute_uv=False)
    return bool(most < _LARGEST_ZOOM and least > 1 / _LARGEST_ZOOM)


def _lay(image: np.ndarray, warp: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the image in the other's frame, and a mask of the part that it covers."""
    size, inverse = image.shape, cv2.WARP_INVERSE_MAP
    laid = cv2.warpAffine(
        image, warp, size, flags=cv2.INTER_CUBIC | inverse, borderMode=cv2.BORDER_REPLICATE
    )
    ones = np.ones(size, np.uint8)
    return laid, cv2.warpAffine(ones, warp, size, flags=cv2.INTER_NEAREST | inverse) > 0


def likeness(first: np.ndarray, second: np.ndarray, overlap: np.ndarray | bool = True) -> float:
    """Correlate gradients locally, giving those along an edge the weight of those across it.

    Any two skulls agree across their edges once aligned. Only copies also agree along them.

    Args:
        first: A uint8 picture.
        second: Another, in the same frame.
        overlap: Where to compare them.
    """
    (ax, ay), (bx, by) = _gradients(first), _gradients(second)
    energy_a, energy_b = _blur(ax * ax + ay * ay, 2.5), _blur(bx * bx + by * by, 2.5)
    textured = overlap & (np.minimum(energy_a, energy_b) > _FAINTEST_EDGE**2)
    if textured.mean() < _SMALLEST_OVERLAP:
        return 0.0

    def tensor(ux: np.ndarray, uy: np.ndarray, vx: np.ndarray, vy: np.ndarray) -> np.ndarray:
        parts = (ux * vx, (ux * vy + uy * vx) / 2, uy * vy)
        return np.stack([_blur(part, 2.5)[textured] for part in parts])

    a, b = energy_a[textured], energy_b[textured]
    xx, xy, yy = (tensor(ax, ay, ax, ay) / a + tensor(bx, by, bx, by) / b) / 2
    shared_xx, shared_xy, shared_yy = tensor(ax, ay, bx, by) / np.sqrt(a * b)
    # Half the trace of the shared structure tensor, divided by the mean one.
    traces = yy * shared_xx - 2 * xy * shared_xy + xx * shared_yy
    return float(np.median(traces / (2 * (xx * yy - xy * xy) + 1e-4)))


def _movement(warp: np.ndarray, side: int) -> float:
    places = np.array([[1, 1, 3, 3], [1, 3, 1, 3]]) * side / 4
    return float(np.abs(warp[:, :2] @ places + warp[:, 2:] - places).max())


def _gradients(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    image = _blur(_standardise(picture), 0.7)
    return cv2.Sobel(image, -1, 1, 0, scale=1 / 8), cv2.Sobel(image, -1, 0, 1, scale=1 / 8)


def _standardise(picture: np.ndarray) -> np.ndarray:
    image = picture.astype(np.float32)
    return image / (image.std() + 1e-3)


def _blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)
