import numpy as np
import pytest
import pywt
import torch
from skimage import filters, metrics, restoration
from torch._subclasses.fake_tensor import FakeTensorMode

from slicewise_core.ops import denoise
from slicewise_core.ops.stationary import filter_taps, swt


@pytest.fixture
def images():
    ramp = np.add.outer(np.arange(49), np.arange(62))
    return ramp + np.random.default_rng(0).normal(0, (3, 20), (49, 62, 2)).transpose(2, 0, 1)


def apply(function, images, device, *args):
    return function(torch.tensor(images, device=device)[:, None], *args)[:, 0].cpu().numpy()


@pytest.mark.parametrize("wavelet", ["coif1", "haar", "sym4", "bior2.2"])
def test_the_stationary_transform_is_that_of_pywavelets(wavelet, images, device):
    images = images[:, :48]
    expected = pywt.swtn(images, wavelet, level=1, axes=(2, 1))[0]
    bands = swt(torch.tensor(images, device=device), wavelet=wavelet)
    for band, name in zip(bands, ["aa", "ad", "da", "dd"], strict=True):
        np.testing.assert_allclose(band.cpu(), expected[name], atol=1e-11)


def test_the_stationary_transform_of_a_volume(device):
    volume = np.random.default_rng(0).normal(size=(4, 10, 8))
    expected = pywt.swtn(volume, "coif1", level=1, axes=(2, 1, 0))[0]
    bands = swt(torch.tensor(volume, device=device), wavelet="coif1", dims=3)
    for band, name in zip(bands, sorted(expected), strict=True):
        np.testing.assert_allclose(band.cpu(), expected[name], atol=1e-11)


def test_the_ideal_filter_keeps_slow_waves_and_removes_fast_ones(device):
    y, x = np.mgrid[:20, :25]
    slow = 5 + np.cos(2 * np.pi * 5 * y / 20) + np.sin(2 * np.pi * 2 * x / 25)
    fast = np.cos(2 * np.pi * (4 * y / 20 + 5 * x / 25))
    found = apply(denoise.ideal_lowpass, (slow + fast)[None], device, 0.5)
    np.testing.assert_allclose(found[0], slow, atol=1e-10)


def test_the_butterworth_filter_is_that_of_scikit_image(images, device):
    expected = [filters.butterworth(image, 0.15, high_pass=False, order=2) for image in images]
    found = apply(denoise.butterworth_lowpass, images, device, 0.3)
    np.testing.assert_allclose(found, expected, atol=1e-8)


@pytest.mark.parametrize("levels", [1, 3])
def test_wavelet_shrinkage_is_that_of_scikit_image(levels, images, device):
    images[0, :, :40] = 0
    expected = [
        restoration.denoise_wavelet(x, wavelet="db2", wavelet_levels=levels) for x in images
    ]
    found = apply(denoise.wavelet_shrink, images, device, levels)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1), (3, 8), (17, 16)])
@pytest.mark.parametrize("name", denoise.DENOISERS)
def test_flat_images_of_any_size_stay_as_they_are(name, shape, device):
    flat = torch.tensor([0, 200], device=device).byte().view(2, 1, 1, 1).expand(2, 1, *shape)
    denoiser = denoise.DENOISERS[name]
    assert all(map(denoiser.accepts, denoiser.choices))
    found = denoiser.apply(flat, denoiser.choices[-1])
    torch.testing.assert_close(found.float(), flat.float(), atol=1e-3, rtol=0)


def test_errors_are_those_of_scikit_image(images):
    clean, noisy = images
    found = denoise.restoration_errors(*(torch.tensor(x)[None, None] for x in (noisy, clean)))
    expected = [
        metrics.mean_squared_error(clean, noisy),
        -20 * np.log10(metrics.normalized_root_mse(clean, noisy)),
        metrics.peak_signal_noise_ratio(clean, noisy, data_range=255),
    ]
    np.testing.assert_allclose(found[0], expected)


def test_the_filters_never_wait_for_the_device():
    filter_taps("coif1")
    with FakeTensorMode():
        images = torch.zeros(2, 1, 16, 16, device="cuda")
        results = [denoise.ideal_lowpass(images, 0.5), denoise.butterworth_lowpass(images, 0.5)]
        assert all(result.is_cuda for result in [*results, *swt(images, wavelet="coif1")])
