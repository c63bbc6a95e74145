"""Texture matrices against loops over pixels."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from skimage import measure

from slicewise_core.ops import texture_matrices as matrices

LEVELS = 4


@pytest.fixture(
    params=[(1, 1), (2, 3), (1, 256), (257, 1), (11, 14), (1, 1, 3), (4, 6, 5)], ids=str
)
def grey(request):
    rng = np.random.default_rng(0)
    planes = [
        rng.integers(low, high, request.param) for low, high in [(0, 5), (1, 3), (3, 4), (0, 1)]
    ]
    return np.array(planes, np.int16)


def compute(function, grey, device):
    return function(torch.tensor(grey, device=device), LEVELS)


def region(plane):
    return {at: int(level) for at, level in np.ndenumerate(plane) if level}


def entries(matrix):
    """The non-zero counts by row and column, both counted from 1."""
    return {(i + 1, j + 1): n for (i, j), n in np.ndenumerate(matrix.cpu().numpy()) if n}


def moved(at, step, times=1):
    return tuple(place + times * move for place, move in zip(at, step, strict=True))


def neighbours(pixels, *at):
    around = [moved(at, step) for step in product((-1, 0, 1), repeat=len(at)) if any(step)]
    return [pixels[other] for other in around if other in pixels]


def test_cooccurrences(grey, device):
    found = compute(matrices.cooccurrence_matrices, grey, device)
    assert found.shape[1] == {3: 4, 4: 13}[grey.ndim]
    for pixels, directions in zip(map(region, grey), found, strict=True):
        for step, matrix in zip(matrices.directions(grey.ndim - 1), directions, strict=True):
            assert entries(matrix) == Counter(
                (level, pixels[other])
                for at, level in pixels.items()
                for other in [moved(at, step), moved(at, step, -1)]
                if other in pixels
            )


def test_run_lengths(grey, device):
    found = compute(matrices.run_length_matrices, grey, device)
    for pixels, directions in zip(map(region, grey), found, strict=True):
        for step, matrix in zip(matrices.directions(grey.ndim - 1), directions, strict=True):
            runs = Counter()
            for at, level in pixels.items():
                if pixels.get(moved(at, step, -1)) != level:
                    length = 1
                    while pixels.get(moved(at, step, length)) == level:
                        length += 1
                    runs[level, length] += 1
            assert entries(matrix) == runs


def test_size_zones(grey, device):
    found = compute(matrices.size_zone_matrix, grey, device)
    for plane, counts, sizes in zip(grey, *found, strict=True):
        zones = measure.label(plane, connectivity=plane.ndim)
        members = [plane[zones == zone] for zone in range(1, zones.max() + 1)]
        by_size = {(level, sizes[j - 1].item()): n for (level, j), n in entries(counts).items()}
        assert by_size == Counter((zone[0], len(zone)) for zone in members)


def test_dependences(grey, device):
    found = compute(matrices.dependence_matrix, grey, device)
    for pixels, matrix in zip(map(region, grey), found, strict=True):
        assert entries(matrix) == Counter(
            (level, 1 + neighbours(pixels, *at).count(level)) for at, level in pixels.items()
        )


def test_tone_differences(grey, device):
    found = compute(matrices.tone_differences, grey, device)
    for pixels, sums in zip(map(region, grey), found.cpu(), strict=True):
        expected = np.zeros(LEVELS)
        for at, level in pixels.items():
            expected[level - 1] += abs(level - np.mean(neighbours(pixels, *at) or [level]))
        np.testing.assert_allclose(sums, expected)


def test_the_highest_levels_do_not_overflow(device):
    grey = torch.full((1, 3, 40), 1024, dtype=torch.int16, device=device)
    assert entries(matrices.run_length_matrices(grey, 1024)[0, 0]) == {(1024, 40): 3}
    assert matrices.cooccurrence_matrices(grey, 1024)[0, 2, -1, -1] == 160
    assert matrices.dependence_matrix(grey, 1024)[0, -1, -1] == 38
