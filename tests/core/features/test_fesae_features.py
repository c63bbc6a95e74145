import matplotlib
import numpy as np
import pytest
import pywt
import torch
from scipy import ndimage, stats
from skimage.feature import graycomatrix, graycoprops
from torch._subclasses.fake_tensor import FakeTensorMode

from slicewise_core.data.phantoms import draw_subject
from slicewise_core.features.fesae import FESAEFeatures


@pytest.fixture(scope="module")
def heads():
    return torch.from_numpy(draw_subject("tumour", 3, 100, np.random.default_rng(0)))[:, None]


def test_there_are_at_least_500_distinct_names_of_four_kinds(heads):
    extractor = FESAEFeatures()
    names = extractor.feature_names
    assert extractor(heads).shape[1] == len(set(names)) == len(names) >= 500
    assert {name.split("_")[0] for name in names} == {"colour", "texture", "shape", "wavelet"}


def test_named_values_match_the_oracles(device):
    # The head fills this image, so cropping changes nothing.
    pixels = np.random.default_rng(0).integers(30, 256, (128, 128), dtype=np.uint8)
    extractor = FESAEFeatures().to(device)
    values = extractor(torch.tensor(pixels, device=device)[None, None])[0].tolist()
    ours = dict(zip(extractor.feature_names, values, strict=True))

    grey = ndimage.median_filter(pixels, 3, mode="nearest")
    jet = matplotlib.colormaps["jet"]
    red, green, blue = jet(grey, bytes=True)[..., :3].transpose(2, 0, 1) / 255
    approximation, (_, vertical, _), _ = pywt.wavedec2(green, "haar", level=2)
    coarse_blue = jet(grey // 8 * 8 + 4, bytes=True)[..., 2] // 32
    expected = {
        "colour_red_skewness": stats.skew(red.ravel()),
        "colour_blue_variance": blue.var(),
        "colour_percentile_90": np.percentile(grey, 90, method="inverted_cdf"),
        "texture_grey_0_contrast": graycoprops(graycomatrix(grey // 8, [1], [0], 32, True)).item(),
        "texture_blue_90_entropy": graycoprops(
            graycomatrix(coarse_blue, [1], [np.pi / 2], 8, True), "entropy"
        ).item(),
        "wavelet_approximation_green_r1c2": approximation[4:8, 8:12].mean(),
        "wavelet_level2_vertical_green_r1c0": np.sqrt(np.abs(vertical[16:, :16]).mean()),
    }
    assert {name: ours[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("settings", [{}, {"skull_removal": True, "wavelet": "db2", "grid": 5}])
def test_a_row_depends_on_neither_its_batch_nor_autocast(heads, settings):
    extractor = FESAEFeatures(**settings)
    batch = torch.cat([heads, torch.zeros_like(heads[:1]), torch.full_like(heads[:1], 255)])
    with torch.autocast("cpu", torch.bfloat16):
        together = extractor(batch)
    alone = torch.cat([extractor(each) for each in batch.split(1)])
    torch.testing.assert_close(together, alone, rtol=1e-4, atol=1e-4)


def test_it_stays_on_cuda_without_a_host_sync():
    extractor = FESAEFeatures(skull_removal=True)
    with FakeTensorMode():
        for name, buffer in extractor.named_buffers():
            setattr(extractor, name, torch.empty(buffer.shape, dtype=buffer.dtype, device="cuda"))
        features = extractor(torch.zeros(2, 1, 224, 224, dtype=torch.uint8, device="cuda"))
    assert (features.device.type, features.shape) == ("cuda", (2, len(extractor.feature_names)))
