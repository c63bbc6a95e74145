import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import slicewise
from slicewise_core.data.phantoms import draw_subject
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.radiomics import Radiomics, measurement
from slicewise_core.ops.denoise import DENOISERS
from slicewise_core.segmentation.solidity import SoliditySegmenter
from slicewise_core.specs import build, describe

REFERENCE = json.loads(Path(__file__).with_name("pyradiomics_values.json").read_text())
FILTERS = ["square", "squareroot", "logarithm", "exponential", "gradient"]


@pytest.fixture(scope="module")
def tumours():
    return torch.from_numpy(draw_subject("tumour", 2, 64, np.random.default_rng(0)))[:, None]


def named(radiomics, slices, masks):
    return dict(zip(radiomics.feature_names, radiomics(slices, masks)[0].tolist(), strict=True))


def measure_files(slices, folder, **settings):
    Image.new("L", slices[0].shape, 255).save(folder / "mask.png")
    for number, values in enumerate(slices):
        Image.fromarray(values.astype(np.float32)).save(folder / f"{number}.tif")
    rows = [f"{number}.tif,mask.png" for number in range(len(slices))]
    (folder / "scans.csv").write_text("\n".join(["path,mask", *rows]))
    settings = {f"model.extractor.{name}": value for name, value in settings.items()}
    settings["model.extractor.raw"] = True
    return slicewise.features("radiomics-svm-paper", folder / "scans.csv", settings=settings)


@pytest.mark.parametrize("case", REFERENCE["cases"].values(), ids=REFERENCE["cases"])
def test_names_and_values_are_those_of_pyradiomics(case, device):
    radiomics = Radiomics(raw=True, **case["settings"])
    pixels, mask = (torch.tensor([[case[key]]], device=device) for key in ("pixels", "mask"))
    shape, rest = REFERENCE["names"][:9], REFERENCE["names"][9:]
    assert radiomics.feature_names == [f"original_{name}" for name in shape] + [
        f"{image}_{name}" for image in case["images"] for name in rest
    ]
    features = radiomics(pixels.float(), mask.bool())[0].cpu()
    np.testing.assert_allclose(features, case["values"], rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(
    ("settings", "count"),
    [({}, 474), ({"levels": 0}, 102), ({"levels": 3}, 1032), ({"filters": FILTERS}, 939)],
)
def test_the_number_of_features(settings, count, tumours):
    radiomics = Radiomics(**settings)
    assert len(set(radiomics.feature_names)) == count
    assert radiomics(tumours, tumours > 200).shape == (2, count)


@pytest.mark.parametrize("budget", [1, 2**13])
def test_a_row_depends_on_neither_its_batch_nor_its_bucket(budget, monkeypatch, device):
    generator = torch.Generator().manual_seed(0)
    slices = (torch.rand(5, 1, 21, 18, generator=generator) * 255).byte()
    slices[1] //= 5
    masks = torch.zeros_like(slices, dtype=torch.bool)
    masks[0, :, :5, :4] = masks[1, :, 15:, 9:] = masks[2] = masks[3, :, 2:19, 16:] = True
    slices, masks = slices.to(device), masks.to(device)
    together = Radiomics()(slices, masks)
    monkeypatch.setattr(measurement, "_bucket_size", lambda _: budget)
    torch.testing.assert_close(Radiomics()(slices, masks), together, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (2, 2), (13, 8)])
def test_degenerate_slices_and_masks_give_finite_values(shape, device):
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 255
    one, two = torch.zeros(2, *shape, dtype=torch.bool)
    one[0, 0] = two[0, 0] = two[-1, -1] = True
    regions = torch.stack([one & False, one, two, one | True]).repeat(3, 1, 1)
    slices = torch.stack([noise, noise * 0, noise * 0 - 7]).repeat_interleave(4, 0)
    radiomics = Radiomics(raw=True, filters=FILTERS)
    slices, regions = slices[:, None].to(device), regions[:, None].to(device)
    assert radiomics(slices, regions).isfinite().all()
    assert radiomics(slices[:1], regions[:1]).isfinite().all()
    assert radiomics(slices[::4]).isfinite().all()


def test_a_flat_region_has_no_spread():
    slices = torch.full((1, 1, 7, 9), 0.1)
    features = named(Radiomics(raw=True), slices, slices > 0)
    for name in ("Variance", "Skewness", "Kurtosis", "Entropy"):
        assert features[f"wavelet-LL_firstorder_{name}"] == 0
    assert features["original_glcm_Correlation"] == features["original_glcm_MCC"] == 1
    assert features["original_glszm_LargeAreaEmphasis"] == 63**2


def test_the_users_mask_comes_before_the_segmenter(tumours):
    radiomics = Radiomics()
    assert radiomics.view.masks
    assert torch.equal(radiomics(tumours), radiomics(tumours, SoliditySegmenter()(tumours)))
    assert named(radiomics, tumours, tumours >= 0)["original_shape2D_PixelSurface"] == 64**2


def test_rings_lie_around_the_region_and_position_is_within_the_head():
    slices = torch.zeros(1, 1, 60, 50)
    for value, rows, columns in [
        (50, (10, 50), (5, 45)),
        (90, (16, 24), (31, 39)),
        (200, (18, 22), (33, 37)),
    ]:
        slices[..., slice(*rows), slice(*columns)] = value
    radiomics = Radiomics(levels=0, rings=[2, 4], position=True)
    features = named(radiomics, slices, slices == 200)
    assert features["ring2_firstorder_Minimum"] == features["ring2_firstorder_Maximum"] == 90
    assert features["ring4_firstorder_Median"] == 50
    place = [features[f"position_{name}"] for name in ("Down", "Across", "AreaShare")]
    assert place == pytest.approx([-0.5, 0.5, 0.01])
    assert radiomics(slices * 0, slices < 0).isfinite().all()


def test_too_many_grey_levels_are_refused_and_a_wider_bin_helps():
    slices = torch.rand(1, 1, 16, 16, generator=torch.Generator().manual_seed(0)) * 65535
    with pytest.raises(SlicewiseError, match=r"limit is 1,024\. Raise bin_width"):
        Radiomics(raw=True)(slices, slices > 0)
    assert Radiomics(raw=True, bin_width=1000)(slices, slices > 0).isfinite().all()


@pytest.mark.parametrize(
    ("scale", "offset", "count"), [(4, -1, 1), (1, 0, 3), (3e-3, 0, 1), (5, 1000, 8)]
)
def test_raw_values_within_one_bin_ask_for_a_bin_width(scale, offset, count, tmp_path):
    slices = np.random.default_rng(0).random((count, 16, 16)) * scale + offset
    with pytest.raises(SlicewiseError, match=r"extractor\.bin_width") as refusal:
        measure_files(slices, tmp_path)
    advised = float(str(refusal.value).split()[-5].rstrip(","))
    entropy = measure_files(slices, tmp_path, bin_width=advised)["original_firstorder_Entropy"]
    assert entropy.between(4, 6).all()


def test_a_flat_or_dark_region_is_not_refused_but_a_rescaled_scan_is(tmp_path):
    slices = np.random.default_rng(0).random((9, 16, 16)) * 200
    slices[0], slices[1] = slices[0] / 100 + 80, slices[1] // 20
    assert len(measure_files(slices, tmp_path)) == 9
    assert len(measure_files(slices[:1], tmp_path)) == 1
    slices[5] /= 200
    with pytest.raises(SlicewiseError, match=r"regions of 5\.tif span"):
        measure_files(slices, tmp_path)


def test_bright_pixels_outside_the_region_do_not_count_as_levels():
    slices = torch.tensor([[[[1e9, 10.0], [40.0, 60.0]]]])
    features = named(Radiomics(raw=True, levels=0), slices, slices < 100)
    assert features["original_firstorder_Median"] == 40
    assert features["original_gldm_HighGrayLevelEmphasis"] == pytest.approx((1 + 4 + 9) / 3)


@pytest.mark.parametrize("name", DENOISERS)
def test_each_denoiser_smooths_the_region(name):
    noise = (torch.randn(1, 1, 32, 32, generator=torch.Generator().manual_seed(0)) * 9 + 99).byte()
    plain, smooth = (
        named(Radiomics(levels=0, denoiser=denoiser), noise, noise > 0) for denoiser in (None, name)
    )
    assert smooth["original_firstorder_Variance"] < plain["original_firstorder_Variance"] / 2


def test_autocast_and_deterministic_mode_change_nothing(tumours, device):
    radiomics, slices = Radiomics(denoiser="wavelet"), tumours.to(device)
    expected = radiomics(slices)
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
            torch.testing.assert_close(radiomics(slices), expected)
    finally:
        torch.use_deterministic_algorithms(False)


def test_settings_survive_as_plain_data(tumours):
    radiomics = Radiomics(denoiser="median", denoiser_setting=5.0, segmenter=SoliditySegmenter(1.5))
    rebuilt = build(json.loads(json.dumps(describe(radiomics))))
    assert rebuilt.segmenter.threshold == 1.5
    assert torch.equal(rebuilt(tumours), radiomics(tumours))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bin_width": 0}, "bin_width"),
        ({"rings": [0]}, "rings"),
        ({"rings": [2.5]}, "rings"),
        ({"levels": -1}, "levels"),
        ({"wavelet": "coif"}, "Unknown wavelet"),
        ({"wavelet": "morl"}, "Unknown wavelet"),
        ({"filters": ["cube"]}, "Unknown filter"),
        ({"denoiser": "mean"}, "Unknown denoiser"),
        ({"denoiser": "median", "denoiser_setting": 4}, "odd size"),
        ({"denoiser": "ideal", "denoiser_setting": 3}, "cut-off"),
        ({"denoiser_setting": 3}, "also set denoiser"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(SlicewiseError, match=message):
        Radiomics(**settings)


def test_a_mask_of_another_size_is_refused(tumours):
    with pytest.raises(SlicewiseError, match="its own size"):
        Radiomics()(tumours, tumours[..., 1:] > 0)
