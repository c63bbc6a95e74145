"""The branches that a GPU takes, run on the CPU."""

import numpy as np
import pytest
import torch
from skimage import measure
from torch.utils._python_dispatch import TorchDispatchMode

from slicewise_core.data.phantoms import draw_subject
from slicewise_core.features.fesae import FESAEFeatures
from slicewise_core.features.glcm_statistics import GlcmStatistics
from slicewise_core.features.radiomics import Radiomics, Radiomics3D
from slicewise_core.ops import components
from slicewise_core.ops.moments import count_values

WAITS = {
    "_local_scalar_dense",
    "nonzero",
    "equal",
    "_unique2",
    "_linalg_eigh",
    "_linalg_check_errors",
}


class Calls(TorchDispatchMode):
    """Notes each op's name, and whether deterministic mode was on."""

    def __enter__(self):
        self.seen = []
        return super().__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op.overloadpacket.__name__, torch.get_deterministic_debug_mode()))
        return op(*args, **kwargs or {})


@pytest.fixture
def as_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)


def regions(shape, seed):
    """Noise, stripes, a flat patch, one element and nothing, each in a region of its own."""
    rng = np.random.default_rng(seed)
    values = rng.integers(0, 256, (6, 1, *shape), dtype=np.uint8)
    values[1], values[2] = 255 * (np.indices(shape).sum(0) % 2), 255
    masks = rng.random(values.shape) < 0.8
    masks[1], masks[3:5] = True, False
    masks[3].flat[7] = True
    return torch.from_numpy(values), torch.from_numpy(masks)


@pytest.mark.parametrize(
    ("extractor", "shape"),
    [
        (Radiomics(), (19, 24)),
        (Radiomics(bin_width=3, filters=["square"]), (12, 9)),
        (Radiomics3D(), (5, 8, 7)),
    ],
)
def test_radiomics_gives_the_values_of_the_cpu(extractor, shape, as_gpu):
    inputs = regions(shape, seed=0)
    expected = extractor(*inputs)
    as_gpu()
    torch.testing.assert_close(extractor(*inputs), expected, rtol=1e-5, atol=1e-6)


def test_a_radiomics_batch_waits_three_times_after_its_boxes(as_gpu):
    extractor, inputs = Radiomics(), regions((40, 40), seed=1)
    as_gpu()
    with Calls() as calls:
        extractor(*inputs)
    assert 0 < sum(name in WAITS for name, _ in calls.seen) <= 3


@pytest.mark.parametrize("rounds", [1, 6])
@pytest.mark.parametrize("shape", [(60, 70), (9, 14, 12)], ids=str)
@pytest.mark.parametrize("diagonal", [False, True])
def test_components_of_mazes_match_scikit_image(shape, diagonal, rounds, as_gpu, monkeypatch):
    monkeypatch.setattr(components, "_ROUNDS_UNASKED", rounds)
    as_gpu()
    for seed, share in enumerate((0.1, 0.3, 0.42, 0.6)):  # Around those at which sets percolate.
        maze = np.random.default_rng(seed).random(shape) < share
        labels, _ = components.label_components(torch.from_numpy(maze)[None], diagonal=diagonal)
        expected = measure.label(maze, connectivity=len(shape) if diagonal else 1)
        np.testing.assert_array_equal(labels[0] + 1, expected)


@pytest.mark.parametrize("make", [FESAEFeatures, GlcmStatistics])
def test_pieces_give_what_the_whole_batch_gives(make, as_gpu):
    slices = torch.from_numpy(draw_subject("tumour", 27, 224, np.random.default_rng(0)))[:, None]
    extractor = make()
    in_pieces = extractor(slices)
    as_gpu()
    torch.testing.assert_close(extractor(slices), in_pieces)


def test_integers_are_counted_outside_deterministic_mode(as_gpu):
    as_gpu()
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        with Calls() as calls:
            counts = count_values(torch.tensor([2, 0, 2]), 3)
        assert torch.get_deterministic_debug_mode() == 1
    finally:
        torch.set_deterministic_debug_mode(before)
    assert ("scatter_add_", 0) in calls.seen
    assert counts.tolist() == [1, 0, 2]
