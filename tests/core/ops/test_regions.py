"""Components, morphology, outlines and percentiles, against SciPy and scikit-image."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.distance import pdist
from skimage import measure
from torch._subclasses.fake_tensor import FakeTensorMode

from slicewise_core.ops import morphology, outline
from slicewise_core.ops.components import label_components
from slicewise_core.ops.percentiles import masked_percentiles

SHAPES = [(1, 1), (1, 12), (12, 1), (17, 23), (40, 9)]


def random_masks(shape):
    """From empty to full: specks, blobs and noise."""
    noise = np.random.default_rng(sum(shape)).random((8, *shape))
    noise[4:6] = ndimage.uniform_filter(noise[4:6], (0, 5, 5))
    return noise < np.array([0, 0.03, 0.3, 0.6, 0.45, 0.52, 0.9, 1])[:, None, None]


@pytest.mark.parametrize("diagonal", [True, False])
@pytest.mark.parametrize("shape", [*SHAPES, (90, 90)])
def test_components_are_those_of_scikit_image(shape, diagonal, device):
    planes = random_masks(shape).astype(np.int16)
    planes[::2] *= np.random.default_rng(0).integers(1, 3, planes[::2].shape, np.int16)
    labels, found = label_components(torch.tensor(planes, device=device), diagonal=diagonal)
    before = 0
    for index, plane in enumerate(planes):
        expected = measure.label(plane, connectivity=1 + diagonal)
        np.testing.assert_array_equal(
            labels[index].cpu(), np.where(plane, expected + before, 0) - 1
        )
        own = found.plane == index
        assert found.area[own].tolist() == np.bincount(expected.ravel())[1:].tolist()
        assert (found.value[own] * found.area[own]).sum() == plane.sum()
        before += expected.max()


def test_a_long_winding_path_is_one_component(device):
    path = torch.zeros(1, 30, 401, dtype=torch.bool, device=device)
    path[:, :, ::2] = path[:, 0, 1::4] = path[:, -1, 3::4] = True
    assert label_components(path, diagonal=False)[1].area.tolist() == [path.sum().item()]


@pytest.mark.parametrize("radius", [0, 1, 2, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_morphology_is_that_of_scipy(shape, radius, device):
    y, x = abs(np.mgrid[-radius : radius + 1, -radius : radius + 1])
    octagon = (y + x <= radius + radius // 2)[None]
    masks = random_masks(shape)
    padded = np.pad(masks, [(0, 0), (4, 4), (4, 4)])
    for ours, theirs in [
        (morphology.dilate, ndimage.binary_dilation),
        (morphology.erode, ndimage.binary_erosion),
        (morphology.opening, ndimage.binary_opening),
        (morphology.closing, ndimage.binary_closing),
    ]:
        found = ours(torch.tensor(masks, device=device), radius).cpu()
        np.testing.assert_array_equal(found, theirs(padded, octagon)[:, 4:-4, 4:-4])


@pytest.mark.parametrize("shape", SHAPES)
def test_holes_are_filled_as_in_scipy(shape, device):
    masks = random_masks(shape)
    filled = morphology.fill_holes(torch.tensor(masks, device=device)).cpu()
    np.testing.assert_array_equal(filled, [ndimage.binary_fill_holes(mask) for mask in masks])


@pytest.mark.parametrize("shape", SHAPES)
def test_outlines_are_those_of_scikit_image(shape, device):
    masks = random_masks(shape)
    tensor = torch.tensor(masks, device=device)
    found = [
        *outline.area_and_perimeter(tensor),
        outline.diameter(tensor),
        outline.solidity(tensor),
    ]
    for mask, values in zip(masks, torch.stack(found, 1).cpu(), strict=True):
        expected = [0, 0, 0, 0]
        if rings := measure.find_contours(np.pad(mask, 1), 0.5):
            expected = [
                abs(sum(r[:-1, 0] @ r[1:, 1] - r[1:, 0] @ r[:-1, 1] for r in rings)) / 2,
                sum(np.hypot(*np.diff(ring, axis=0).T).sum() for ring in rings),
                pdist(np.concatenate(rings)).max(),
                measure.regionprops(mask.astype(int))[0].solidity,
            ]
        np.testing.assert_allclose(values, expected)


def test_masked_percentiles_are_those_of_numpy(device):
    masks = random_masks((50, 60)).reshape(8, -1)
    values = np.random.default_rng(0).normal(size=masks.shape)
    values[2], values[3], values[4, 0] = values[2].round(), 5, 1e12
    percents = [0, 10, 50, 75, 100]
    found = masked_percentiles(*(torch.tensor(a, device=device) for a in (values, masks)), percents)
    for row, mask, result in zip(values, masks, found.cpu(), strict=True):
        np.testing.assert_allclose(result, np.percentile(row[mask], percents) if mask.any() else 0)


def test_morphology_and_outlines_never_wait_for_the_device():
    with FakeTensorMode():
        masks = torch.zeros(2, 9, 7, dtype=torch.bool, device="cuda")
        results = [morphology.closing(masks, 2), outline.solidity(masks), outline.diameter(masks)]
        assert all(result.is_cuda for result in [*results, *outline.area_and_perimeter(masks)])
