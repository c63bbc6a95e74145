"""Components, morphology, outlines and percentiles, against SciPy and scikit-image."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist
from skimage import measure
from torch._subclasses.fake_tensor import FakeTensorMode

from slicewise_core.ops import morphology, outline, surface
from slicewise_core.ops.components import label_components
from slicewise_core.ops.percentiles import masked_percentiles
from slicewise_core.ops.splines import interpolate_spline

SHAPES = [(1, 1), (1, 12), (12, 1), (17, 23), (40, 9)]


def random_masks(shape):
    """From empty to full: specks, blobs and noise."""
    noise = np.random.default_rng(sum(shape)).random((8, *shape))
    noise[4:6] = ndimage.uniform_filter(noise[4:6], (0, *[5] * len(shape)))
    return noise < np.array([0, 0.03, 0.3, 0.6, 0.45, 0.52, 0.9, 1]).reshape(8, *[1] * len(shape))


@pytest.mark.parametrize("diagonal", [True, False])
@pytest.mark.parametrize("shape", [*SHAPES, (90, 90), (1, 4, 1), (9, 12, 10)])
def test_components_are_those_of_scikit_image(shape, diagonal, device):
    planes = random_masks(shape).astype(np.int16)
    planes[::2] *= np.random.default_rng(0).integers(1, 3, planes[::2].shape, np.int16)
    labels, found = label_components(torch.tensor(planes, device=device), diagonal=diagonal)
    before = 0
    for index, plane in enumerate(planes):
        expected = measure.label(plane, connectivity=plane.ndim if diagonal else 1)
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
    spacing = torch.tensor([[0.5, 1.25]] * 8, dtype=torch.float64, device=device)
    found = [
        *outline.area_and_perimeter(tensor, spacing),
        outline.diameter(tensor, spacing),
        outline.solidity(tensor),
    ]
    for mask, values in zip(masks, torch.stack(found, 1).cpu(), strict=True):
        expected = [0, 0, 0, 0]
        if rings := [r * (0.5, 1.25) for r in measure.find_contours(np.pad(mask, 1), 0.5)]:
            expected = [
                abs(sum(r[:-1, 0] @ r[1:, 1] - r[1:, 0] @ r[:-1, 1] for r in rings)) / 2,
                sum(np.hypot(*np.diff(ring, axis=0).T).sum() for ring in rings),
                pdist(np.concatenate(rings)).max(),
                measure.regionprops(mask.astype(int))[0].solidity,
            ]
        np.testing.assert_allclose(values, expected)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 6, 5), (7, 9, 6)])
def test_diameters_are_those_of_scikit_images_vertices(shape, device):
    masks, spacing = random_masks(shape), (2.5, 0.5, 1.25)
    steps = torch.tensor([spacing] * 8, dtype=torch.float64, device=device)
    found = surface.diameters(torch.tensor(masks, device=device), steps).cpu()
    for mask, values in zip(masks, found, strict=True):
        expected = [0, 0, 0, 0]
        if mask.any():
            points = measure.marching_cubes(np.pad(mask, 1), 0.5, method="lorensen")[0] * spacing
            lengths = pdist(points)
            expected = [lengths[pdist(axis[:, None]) == 0].max() for axis in points.T]
            expected.append(lengths.max())
        np.testing.assert_allclose(values, expected)


def test_a_convex_surface_is_its_own_hull(device):
    masks = np.zeros((2, 6, 7, 8), bool)
    masks[0, 2, 3, 4] = masks[1, 1:4, 2:7, :5] = True
    steps = torch.tensor([[2.5, 0.5, 1.25]] * 2, dtype=torch.float64, device=device)
    found = torch.stack(surface.volume_and_area(torch.tensor(masks, device=device), steps), 1)
    for mask, values in zip(masks, found.cpu(), strict=True):
        hull = ConvexHull(measure.marching_cubes(np.pad(mask, 1), 0.5, spacing=(2.5, 0.5, 1.25))[0])
        np.testing.assert_allclose(values, [hull.volume, hull.area])


@pytest.mark.parametrize("length", [1, 2, 9])
def test_splines_are_those_of_scipy(length, device):
    rng = np.random.default_rng(0)
    values, at = rng.normal(size=(length, 3)), rng.uniform(-0.5, length - 0.5, 20)
    found = interpolate_spline(*(torch.tensor(each, device=device) for each in (values, at)), 0)
    expected = [ndimage.map_coordinates(column, [at], mode="mirror") for column in values.T]
    np.testing.assert_allclose(found.cpu().T, expected)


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
        spacing = torch.ones(2, 2, dtype=torch.float64, device="cuda")
        results = [morphology.closing(masks, 2), outline.solidity(masks)]
        results += [outline.diameter(masks, spacing), *outline.area_and_perimeter(masks, spacing)]
        assert all(result.is_cuda for result in results)
