from fractions import Fraction

import cv2
import numpy as np
import pytest
import torch

from slicewise_core.data.readers.intensity import resize, to_grey, to_raw, to_uint8


def by_fractions(values):
    ordered = sorted(values.ravel().tolist())
    low, high = ordered[len(ordered) // 1000], ordered[-1 - len(ordered) // 1000]
    exact = {v: Fraction(255 * (v - low), high - low) + Fraction(1, 2) for v in set(ordered)}
    return np.vectorize(lambda v: min(max(exact[v] // 1, 0), 255))(values)


@pytest.mark.parametrize("top", [1, 2, 10, 34, 102, 170, 204, 254, 255])
def test_depth_and_linear_rescaling_change_nothing_even_on_rounding_ties(top):
    rng = np.random.default_rng(top)
    values = rng.integers(0, top + 1, (60, 70), np.uint8)
    expected = by_fractions(values)
    single = values.astype(np.float32)
    for same in (
        values,
        np.asfortranarray(values),
        values.astype(">u2") * 257,
        values.astype(np.int16) * 16 - 1024,
        single / 255,
        (single - single.mean()) / single.std(),
        values * rng.uniform(1e-9, 1e9) - 0.25,
    ):
        np.testing.assert_array_equal(to_uint8(same), expected)


def test_histogram_and_sorting_agree_on_sparse_tails():
    for seed in range(20):
        values = np.random.default_rng(seed).normal(120, 25, (2, 41, 53)).astype(np.uint8)
        np.testing.assert_array_equal(to_uint8(values), by_fractions(values))
        np.testing.assert_array_equal(to_uint8(values.astype(float)), by_fractions(values))


def test_hot_pixels_and_nan_leave_the_rest_alone():
    clean = np.random.default_rng(0).integers(0, 100, (100, 100)).astype(np.float32)
    dirty = clean.copy()
    dirty[0, :6] = 1e30, 6e4, -1e9, np.nan, np.inf, -np.inf
    np.testing.assert_array_equal(to_uint8(dirty)[1:], to_uint8(clean)[1:])
    assert to_uint8(dirty)[0, :6].tolist() == [255, 255, 0, 0, 255, 0]
    assert np.isfinite(to_raw(dirty)).all()


@pytest.mark.parametrize("value", [np.uint8(0), np.uint8(9), 7.5, np.nan])
def test_a_constant_slice_is_black(value):
    assert not to_uint8(np.full((8, 8), value)).any()


def test_a_speck_on_a_blank_slice_survives():
    values = np.zeros((100, 100), np.uint8)
    values[3, 4] = 9
    assert to_uint8(values).sum() == to_uint8(values)[3, 4] == 255


def test_luma_is_opencvs():
    colours = np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8)
    expected = cv2.cvtColor(colours.astype(np.float32), cv2.COLOR_RGB2GRAY)
    np.testing.assert_allclose(to_grey(colours, "luma"), expected, atol=0.51)
    np.testing.assert_allclose(to_grey(colours.astype(float), "luma"), expected, atol=1e-3)


@pytest.mark.parametrize("shape", [(50, 31), (7, 90), (10, 10)])
def test_resize_is_torchs_antialiased_bilinear(shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    batch = torch.tensor(pixels)[None, None].float()
    expected = torch.nn.functional.interpolate(batch, 24, mode="bilinear", antialias=True)[0, 0]
    np.testing.assert_allclose(resize(pixels, 24), expected, atol=1)
    np.testing.assert_allclose(resize(pixels.astype(np.float32), 24), expected, atol=1e-2)
