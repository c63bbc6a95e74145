import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from slicewise.workflows.denoise import add_noise, denoise
from slicewise_core.data.phantoms import draw_subject
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError


@pytest.fixture(scope="module")
def slices():
    rng = np.random.default_rng(0)
    heads = [draw_subject("normal", 1, size, rng)[0] for size in (96, 101)]
    return SliceSet.from_arrays([*heads, np.zeros((8, 8))])


def test_the_median_wins_on_salt_and_pepper(slices, tmp_path, device):
    settings = {"device": device, "noise": "salt-and-pepper", "noise_levels": [0.2, 0.1]}
    summary = denoise(slices, tmp_path, **settings)
    assert (summary["best"]["denoiser"], summary["best"]["value"]) == ("median", 3)
    assert summary["ranking"][-1]["denoiser"] == "none"
    assert json.loads(json.dumps(summary))["slices"] == 2
    table = pd.read_csv(summary["table"])
    assert set(table["denoiser"]) == {"none", "median", "ideal", "butterworth", "wavelet"}
    assert table.groupby(["denoiser", "value"])["psnr"].mean().idxmax() == ("median", 3)
    with Image.open(summary["plot"]) as plot:
        assert plot.format == "PNG"
    with pytest.raises(SlicewiseError, match="--overwrite"):
        denoise(slices, tmp_path, **settings)


def test_the_seed_decides_the_result(slices, tmp_path, monkeypatch):
    monkeypatch.setattr("slicewise.workflows.denoise._plot", lambda *_: None)
    settings = {"device": "cpu", "noise_levels": [0.1], "max_slices": 1, "overwrite": True}
    first, again, other = (denoise(slices, tmp_path, seed=seed, **settings) for seed in (0, 0, 1))
    assert first == again != other


def test_noise_has_the_stated_strength():
    grey, rng = np.full((200, 200), 128, np.uint8), np.random.default_rng(0)
    assert add_noise(grey, "gaussian", 0.1, rng).std() == pytest.approx(25.5, rel=0.03)
    assert (add_noise(grey, "salt-and-pepper", 0.1, rng) != 128).mean() == pytest.approx(0.1, 0.05)
    rayleigh_mean = 25.5 * np.sqrt(np.pi / 2)
    assert add_noise(grey * 0, "rician", 0.1, rng).mean() == pytest.approx(rayleigh_mean, rel=0.03)


@pytest.mark.parametrize(
    "settings", [{"noise": "pink"}, {"noise_levels": []}, {"noise_levels": [5]}, {"max_slices": 0}]
)
def test_bad_settings_are_named(settings, slices, tmp_path):
    with pytest.raises(SlicewiseError, match=next(iter(settings))):
        denoise(slices, tmp_path, device="cpu", **settings)


def test_blank_slices_alone_are_refused(slices, tmp_path):
    with pytest.raises(SlicewiseError, match="blank"):
        denoise(slices.subset([2]), tmp_path, device="cpu")
