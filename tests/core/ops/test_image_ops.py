"""Median, colour, wavelet, GLCM, moments and head ops, against SciPy, PyWavelets and skimage."""

import matplotlib
import numpy as np
import pytest
import pywt
import torch
from scipy import ndimage, stats
from skimage import feature, measure
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from slicewise_core.ops.colour import apply_colour_map, colour_table
from slicewise_core.ops.glcm import GLCM_PROPERTIES, glcm, glcm_properties
from slicewise_core.ops.head import crop_to_head, head_box, head_mask, remove_skull
from slicewise_core.ops.median import median_filter
from slicewise_core.ops.moments import moments, shape_moments
from slicewise_core.ops.wavelet import dwt2


@pytest.fixture(params=[(16, 16), (17, 23), (24, 9), (12, 20)], ids=str)
def pixels(request):
    return np.random.default_rng(0).integers(0, 256, (2, 2, *request.param), dtype=np.uint8)


@pytest.fixture
def images(pixels, device):
    return torch.from_numpy(pixels).to(device)


@pytest.mark.parametrize("size", [1, 3, 5, 7])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_median_matches_scipy(pixels, images, size, dtype):
    filtered = median_filter(images.to(dtype), size)
    assert filtered.dtype == dtype
    expected = ndimage.median_filter(pixels, (1, 1, size, size), mode="nearest")
    np.testing.assert_array_equal(filtered.cpu(), expected)


@pytest.mark.parametrize("name", ["jet", "viridis"])
def test_colours_match_matplotlib(pixels, images, name):
    coloured = apply_colour_map(images, colour_table(name).to(images.device))
    expected = matplotlib.colormaps[name](pixels, bytes=True)[..., :3].transpose(0, 1, 4, 2, 3)
    np.testing.assert_array_equal(coloured.cpu(), expected.reshape(coloured.shape))


@pytest.mark.filterwarnings("ignore:Level value")
@pytest.mark.parametrize("wavelet", ["haar", "db2", "coif1"])
def test_dwt_matches_pywavelets(pixels, images, wavelet):
    ours = tree_leaves(dwt2(images, wavelet=wavelet))
    theirs = tree_leaves(pywt.wavedec2(pixels.astype(float), wavelet, "symmetric", level=2))
    for band, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(band.cpu(), expected, atol=1e-3)


@pytest.mark.parametrize("levels", [8, 256])
@pytest.mark.parametrize("symmetric", [True, False])
def test_glcm_matches_skimage(pixels, images, levels, symmetric):
    step = 256 // levels
    counts = glcm(images // step, levels=levels, symmetric=symmetric)
    angles = np.arange(4) * np.pi / 4
    expected = feature.graycomatrix(pixels[1, 0] // step, [1], angles, levels, symmetric)
    np.testing.assert_array_equal(counts[1, 0].cpu(), expected[:, :, 0].transpose(2, 0, 1))
    for name, ours in zip(GLCM_PROPERTIES, glcm_properties(counts)[1, 0].T.cpu(), strict=True):
        theirs = feature.graycoprops(expected, name.replace("asm", "ASM"))[0]
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float16])
def test_moments_match_scipy(pixels, images, dtype):
    flat = pixels.reshape(2, 2, -1).astype(float)
    expected = [flat.mean(-1), flat.var(-1), stats.skew(flat, -1), stats.kurtosis(flat, -1)]
    np.testing.assert_allclose(
        moments(images.to(dtype)).cpu(), np.stack(expected, -1), rtol=1e-4, atol=1e-5
    )


def test_shape_moments_match_skimage(pixels, images):
    region = (pixels[0, 1] > 200).astype(float)
    spacing = 2 / (np.array(region.shape) - 1)
    central = measure.moments_central(region, spacing=spacing) / region.sum()
    orders = [(2, 0), (1, 1), (0, 2), (3, 0), (2, 1), (1, 2), (0, 3)]
    centroid = measure.centroid(region, spacing=spacing) - 1
    expected = [region.mean(), *centroid, *(central[order] for order in orders)]
    np.testing.assert_allclose(shape_moments(images > 200)[0, 1].cpu(), expected, atol=1e-5)


def test_head_ops_on_a_ring(device):
    y, x = np.mgrid[:80, :100]
    radius = np.hypot(y - 35, x - 55)
    pixels = np.select([radius <= 24, radius <= 28, radius <= 30.5], [100, 0, 250], 0)
    pixels[2, 2] = 255
    images = torch.tensor(pixels, dtype=torch.uint8, device=device)[None, None]
    assert head_box(images).flatten().tolist() == [5, 66, 25, 86]
    np.testing.assert_array_equal(crop_to_head(images, 61)[0, 0].cpu(), pixels[5:66, 25:86])
    np.testing.assert_array_equal(head_mask(images)[0, 0, 3:].cpu(), radius[3:] <= 30.5)
    np.testing.assert_array_equal(remove_skull(images)[0, 0].cpu(), 100 * (radius <= 24))


OPS = {
    "median": median_filter,
    "wide median": lambda images: median_filter(images, 5),
    "colour": lambda images: apply_colour_map(
        images, torch.arange(768.0, device=images.device).view(3, 256)
    ),
    "haar": dwt2,
    "db2": lambda images: dwt2(images, wavelet="db2"),
    "glcm": lambda images: glcm_properties(glcm(images // 8, levels=32)),
    "moments": moments,
    "shape": lambda images: shape_moments(images > 99),
    "crop": lambda images: crop_to_head(images, 8),
    "skull": remove_skull,
}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


@each_op
@pytest.mark.parametrize("shape", [(16, 16), (17, 23)])
def test_op_stays_on_cuda_without_a_host_sync(op, shape):
    with FakeTensorMode():
        results = op(torch.zeros(3, 1, *shape, dtype=torch.uint8, device="cuda"))
    assert {(result.device.type, len(result)) for result in tree_leaves(results)} == {("cuda", 3)}


@each_op
def test_op_ignores_autocast_and_deterministic_mode(op, images):
    expected = op(images[:, :1])
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast(images.device.type, torch.bfloat16):
            torch.testing.assert_close(op(images[:, :1]), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@each_op
@pytest.mark.parametrize("level", [0, 77, 255])
def test_op_is_finite_on_a_flat_image(op, level, device):
    results = op(torch.full((1, 1, 12, 12), level, dtype=torch.uint8, device=device))
    assert all(result.isfinite().all() for result in tree_leaves(results))


@each_op
def test_op_refuses_an_unbatched_image(op):
    with pytest.raises(ValueError, match="B, C, H, W"):
        op(torch.zeros(8, 8, dtype=torch.uint8))
