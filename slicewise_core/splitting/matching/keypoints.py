"""SIFT keypoints, and the pairs of pictures that share many of them."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd

from slicewise_core.data.threads import map_ahead
from slicewise_core.splitting.matching.alignment import even_contrast

_PER_PICTURE = 64
_DIMENSIONS = 32
_SORTED_AXES = 14
_NEAREST = 8
_FEWEST_MATCHES = 4
_PICTURES_PER_JOB = 32
_SAMPLE = 20_000
# A SIFT descriptor is 4 × 4 cells of 8 directions. Mirroring the picture only reorders them.
_MIRRORED = np.arange(128).reshape(4, 4, 8)[::-1, :, -np.arange(8)].ravel()


class Candidate(NamedTuple):
    """Two pictures' rows, and the (M, 2) places in each that look alike, surest first."""

    first: int
    second: int
    mirrored: bool
    first_points: np.ndarray
    second_points: np.ndarray


def find_candidates(pictures: np.ndarray) -> Iterator[Candidate]:
    """Yield the pairs of (N, H, W) uint8 pictures that may be copies, likeliest first."""
    jobs = _in_blocks(pictures, _PICTURES_PER_JOB)
    found = [keypoints for job in map_ahead(_detect, jobs) for keypoints in job]
    owners = np.repeat(np.arange(len(found)), [len(points) for points, _ in found])
    if len(owners) <= _DIMENSIONS:
        return
    points = np.concatenate([points for points, _ in found])
    vectors, mirrored = _compress([descriptors for _, descriptors in found])
    del found

    matches = _match(vectors, owners)
    first, second = matches["first"].to_numpy(), matches["second"].to_numpy()
    pair = (owners[first] * len(pictures) + owners[second]) * 2
    pair += mirrored[first] ^ mirrored[second]
    order = np.lexsort((-matches["weight"], pair))
    _, starts, counts = np.unique(pair[order], return_index=True, return_counts=True)
    votes = np.add.reduceat(matches["weight"].to_numpy()[order], starts)
    enough = np.flatnonzero(counts >= _FEWEST_MATCHES)
    for number in enough[np.argsort(-votes[enough], kind="stable")]:
        rows = order[starts[number] : starts[number] + counts[number]]
        a, b = first[rows], second[rows]
        is_mirrored = bool(pair[rows[0]] % 2)
        yield Candidate(int(owners[a[0]]), int(owners[b[0]]), is_mirrored, points[a], points[b])


def _detect(pictures: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each picture's (K, 2) points and (K, 128) uint8 descriptors."""
    sift = cv2.SIFT.create(_PER_PICTURE, contrastThreshold=0.02, enable_precise_upscale=True)
    found = []
    for picture in pictures:
        grey = (128 + 50 * even_contrast(picture)).clip(0, 255).astype(np.uint8)
        keypoints, descriptors = sift.detectAndCompute(grey, None)
        points = np.array([keypoint.pt for keypoint in keypoints], np.float32).reshape(-1, 2)
        found.append(
            (points, np.array(descriptors if keypoints else [], np.uint8).reshape(-1, 128))
        )
    return found


def _compress(descriptors: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return short vectors that mirroring leaves alone, and which ones had to be mirrored."""
    stacked = np.concatenate(descriptors)
    sample = _root_sift(stacked[:: len(stacked) // _SAMPLE + 1])
    handedness = _main_axes(sample - sample[:, _MIRRORED], 1)[:, 0]
    sample = np.where((sample @ handedness < 0)[:, None], sample[:, _MIRRORED], sample)
    axes = _main_axes(sample - sample.mean(axis=0), _DIMENSIONS)
    vectors, mirrored = [], []
    for block in map(_root_sift, _in_blocks(stacked, _SAMPLE)):
        mirrored.append(block @ handedness < 0)
        vectors.append(np.where(mirrored[-1][:, None], block @ axes[_MIRRORED], block @ axes))
    return np.concatenate(vectors), np.concatenate(mirrored)


def _root_sift(descriptors: np.ndarray) -> np.ndarray:
    totals = descriptors.sum(axis=1, keepdims=True, dtype=np.float32)
    return np.sqrt(descriptors / totals.clip(min=1))


def _main_axes(rows: np.ndarray, count: int) -> np.ndarray:
    return np.linalg.eigh(rows.T @ rows).eigenvectors[:, -count:]


def _match(vectors: np.ndarray, owners: np.ndarray) -> pd.DataFrame:
    """Pair each keypoint with its nearest. A match weighs more the more it stands out."""
    cv2.setRNGSeed(0)
    index = cv2.flann.Index(vectors, {"algorithm": 1, "trees": 2})  # randomised k-d trees
    search = partial(index.knnSearch, knn=_NEAREST + 1, params={"checks": 32})
    # Like queries walk the same branches, which are then still in the processor's cache.
    order = np.lexsort((vectors > vectors.mean(axis=0)).T[-_SORTED_AXES:])
    found = map_ahead(search, _in_blocks(vectors[order], _SAMPLE))
    nearest, squares = (np.concatenate(each)[order.argsort()] for each in zip(*found, strict=True))
    weights = 1.05 - np.sqrt(squares / (squares[:, -1:] + 1e-12))
    own = np.arange(len(vectors), dtype=np.int32)[:, None]
    is_other = owners[nearest] != owners[own]
    matches = pd.DataFrame(
        {
            "first": np.minimum(own, nearest)[is_other],
            "second": np.maximum(own, nearest)[is_other],
            "weight": weights[is_other],
        }
    )
    return matches.groupby(["first", "second"], as_index=False).sum()


def _in_blocks(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return np.array_split(rows, len(rows) // size + 1)
