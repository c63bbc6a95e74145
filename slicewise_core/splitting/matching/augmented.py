"""Finding copies that were turned, shifted, zoomed, sheared or cropped."""

from collections import Counter, defaultdict

import numpy as np

from slicewise_core.splitting.disjoint_sets import DisjointSets
from slicewise_core.splitting.matching.alignment import Fit, align, likeness
from slicewise_core.splitting.matching.copies import Twins
from slicewise_core.splitting.matching.keypoints import find_candidates

_TRIES = 3
_SAME_HEAD, _COPY, _BEYOND_DOUBT, _SAME_PICTURE = 0.8, 0.88, 0.95, 0.985  # of likeness
_FEWEST_INLIERS = 6
_CLEAR_MOVE, _SLIGHT_MOVE = 1.5, 0.5  # pixels


def find_augmented(pictures: np.ndarray, scans: np.ndarray) -> Twins:
    """Return enough pairs to connect the moved copies of each picture, and pairs of one head.

    Candidates are checked likeliest first. A few misses end a picture's turn, so the number of
    checks grows no faster than the number of pictures.

    Args:
        pictures: (N, H, H) uint8.
        scans: Each picture's volume, or "". Two slices of one volume are not compared.
    """
    settled, found = DisjointSets(np.arange(len(pictures))), []
    misses: Counter[int] = Counter()
    copies: defaultdict[int, list[int]] = defaultdict(list)
    for first, second, mirrored, first_points, second_points in find_candidates(pictures):
        if min(misses[first], misses[second]) >= _TRIES or settled.together(first, second):
            continue
        if scans[first] and scans[first] == scans[second]:
            continue
        fit = align(pictures[first], pictures[second], first_points, second_points, mirrored)
        if not (fit and _shows_one_head(fit)):
            misses.update((first, second))
            continue
        is_sure = fit.likeness >= _SAME_PICTURE
        # Thin slices of one scan are as alike as rough copies, but lie exactly on each other.
        # So a rough copy must have moved, also against the copies that are already known.
        is_copy = fit.movement > (_SLIGHT_MOVE if is_sure else _CLEAR_MOVE)
        if is_copy and not is_sure:
            is_copy = fit.likeness >= _COPY and not any(
                likeness(pictures[row], pictures[copy]) >= _COPY
                for row, other in ((first, second), (second, first))
                for copy in copies[other][:_TRIES]
            )
        found.append((first, second, is_copy))
        if is_copy or is_sure:
            settled.join(np.array([[first, second]]))
            copies[first].append(second)
            copies[second].append(first)
        else:
            misses.update((first, second))
    table = np.array(found, np.int64).reshape(-1, 3)
    return Twins(table[:, :2], table[:, 2].astype(bool))


def _shows_one_head(fit: Fit) -> bool:
    return fit.likeness >= (_SAME_HEAD if fit.inliers >= _FEWEST_INLIERS else _BEYOND_DOUBT)
