"""The extractors of the stacking and Alzheimer recipes."""

import numpy as np
import pytest
import pywt
import torch
from scipy import stats
from skimage.feature import graycomatrix, graycoprops
from torch._subclasses.fake_tensor import FakeTensorMode

from slicewise_core.data.phantoms import draw_subject
from slicewise_core.features.brain import BrainFeatures
from slicewise_core.features.glcm_statistics import GlcmStatistics
from slicewise_core.ops.glcm import GLCM_PROPERTIES
from slicewise_core.ops.head import head_mask
from slicewise_core.ops.tissue import tissue_levels

ALL_MAPS = ["histogram", "wavelet", "structure_tensor", "symmetry", "tissue"]
each_extractor = pytest.mark.parametrize(
    "extractor", [GlcmStatistics(), BrainFeatures(maps=ALL_MAPS, grid=3)], ids=["glcm", "brain"]
)


def head(label="normal"):
    return draw_subject(label, 1, 64, np.random.default_rng(0))[0]


def named(extractor, pixels, device="cpu"):
    row = extractor(torch.tensor(pixels[None, None], device=device))[0]
    return dict(zip(extractor.feature_names, row.tolist(), strict=True))


def first_order(values):
    values = values.astype(float).ravel()
    found = values.mean(), values.var(), stats.skew(values), stats.kurtosis(values)
    return dict(zip(["mean", "variance", "skewness", "kurtosis"], found, strict=True))


def second_order(codes, levels, skip=0):
    angles = np.arange(4) * np.pi / 4
    matrix = graycomatrix(codes, [1], angles, levels, symmetric=True)[skip:, skip:]
    return {p: graycoprops(matrix, p.replace("asm", "ASM")).mean() for p in GLCM_PROPERTIES}


@pytest.mark.parametrize("levels", [256, 32])
def test_twelve_features_match_scipy_and_scikit_image(levels, device):
    pixels = head("tumour")[:, 5:]
    expected = first_order(pixels) | second_order(pixels // (256 // levels), levels)
    expected["standard_deviation"] = pixels.std()
    assert named(GlcmStatistics(levels), pixels, device) == pytest.approx(expected, rel=1e-4)


def test_brain_features_match_their_peers_inside_the_head(device):
    pixels = head()
    inside = head_mask(torch.tensor(pixels[None, None]))[0, 0].numpy()
    texture = second_order((pixels // 8 + 1) * inside, 33, skip=1)
    expected = {f"histogram_{name}": value for name, value in first_order(pixels[inside]).items()}
    expected |= {f"glcm_{name}": value for name, value in texture.items()}
    expected["histogram_bin6"] = (pixels[inside] // 16 == 6).mean()
    expected["shape_head_area"] = inside.mean()
    white = tissue_levels(torch.tensor(np.bincount(pixels[inside], minlength=256)))[2].item()
    _, (_, vertical, _), *_ = pywt.wavedec2(pixels / white, "haar", level=3)
    expected["wavelet_vertical3"] = np.abs(vertical).mean() / inside.mean()
    found = named(BrainFeatures(), pixels, device)
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert found["tissue_csf"] + found["tissue_grey"] + found["tissue_white"] == pytest.approx(1)


def test_large_ventricles_show_in_the_middle_of_the_fluid_map():
    extractor = BrainFeatures([], ["tissue"], grid=5)
    ill, well = named(extractor, head("alzheimer")), named(extractor, head())
    assert max(ill, key=lambda name: ill[name] - well[name]) == "tissue_csf_row2_col2"


@pytest.mark.parametrize("grid", [5, 6])
def test_merged_map_ignores_side_and_gain(grid):
    extractor = BrainFeatures([], ["histogram"], grid, merge_sides=True)
    pixels = head("tumour") // 2 * (head("tumour") > 50)
    expected = named(extractor, pixels)
    assert len(expected) == grid * 3
    assert named(extractor, 2 * pixels[:, ::-1]) == pytest.approx(expected, abs=1e-3)


def test_symmetry_is_about_the_heads_own_midline():
    half = head()[:, :32]
    pixels = np.pad(np.hstack([half, half[:, ::-1]]), ((0, 0), (8, 0)))
    extractor = BrainFeatures(["symmetry"])
    assert named(extractor, pixels)["symmetry_absolute_difference"] == 0
    assert named(extractor, head("tumour"))["symmetry_absolute_difference"] > 0.03


@each_extractor
def test_rows_are_finite_and_independent_of_batch_and_precision_mode(extractor, device):
    blank, speck = np.zeros((2, 64, 64), np.uint8)
    speck[3, 3] = 200
    slices = torch.tensor(np.stack([head(), blank, speck, blank + 255])[:, None], device=device)
    singly = torch.cat([extractor(one) for one in slices.split(1)])
    assert singly.isfinite().all()
    assert len(set(extractor.feature_names)) == singly.shape[1]
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast(device.type, torch.bfloat16):
            torch.testing.assert_close(extractor(slices), singly, rtol=1e-4, atol=1e-5)
    finally:
        torch.use_deterministic_algorithms(False)


@each_extractor
def test_runs_on_cuda_without_a_host_sync(extractor):
    with FakeTensorMode():
        rows = extractor(torch.zeros(2, 1, 32, 32, dtype=torch.uint8, device="cuda"))
    assert (rows.device.type, rows.shape) == ("cuda", (2, len(extractor.feature_names)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"families": ["colour"]}, "families takes histogram"),
        ({"maps": ["tissue", "tissue"]}, "each once"),
        ({"families": [], "maps": []}, "at least one"),
        ({"grid": 1000}, "from 1 to 56"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        BrainFeatures(**settings)
