import numpy as np
import pytest
import torch

from slicewise_core.errors import SlicewiseError
from slicewise_core.segmentation.solidity import SoliditySegmenter


def dice(found, truth):
    return 2 * (found & truth).sum() / (found.sum() + truth.sum())


def head(height=120, width=100, *, lesion=True, arc=False):
    """A head with a bright scalp, and the mask of its lesion."""
    y, x = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    radius = np.hypot(y / 0.9, x / 0.8)
    image = np.select([radius < 0.88, radius < 0.93, radius < 1], [100, 10, 230], 0.0)
    disc = (np.hypot(y - 0.2, x - 0.3) < 0.17) & lesion
    image[disc] = 190
    image[(abs(np.hypot(y, x) - 0.42) < 0.07) & ((x < 0) | (y < -0.2)) & arc] = 190
    image += np.random.default_rng(0).normal(0, 4, image.shape) * (radius < 1)
    return torch.tensor(image.clip(0, 255)).byte()[None, None], torch.tensor(disc)[None, None]


@pytest.mark.parametrize("shape", [(64, 64), (120, 100), (301, 420)])
def test_the_lesion_is_found_at_any_resolution(shape, device):
    slices, truth = (part.to(device) for part in head(*shape))
    assert dice(SoliditySegmenter()(slices), truth) > 0.9


def test_the_intensity_scale_and_the_margins_do_not_matter():
    slices, truth = head()
    found = SoliditySegmenter()(slices)
    assert dice(SoliditySegmenter()(slices * 16.0 - 1000), found) > 0.99
    padded, truth = (torch.nn.functional.pad(part, (70, 10, 5, 40)) for part in (slices, truth))
    assert dice(SoliditySegmenter()(padded), truth) > 0.9


def test_solidity_prefers_a_disc_to_a_larger_arc():
    slices, truth = head(arc=True)
    assert dice(SoliditySegmenter()(slices), truth) > 0.9
    assert dice(SoliditySegmenter(min_solidity=0, good_solidity=0.01)(slices), truth) == 0


@pytest.mark.parametrize(
    "settings", [{"threshold": 4}, {"min_area": 0.3}, {"opening_radius": 20}, {"min_solidity": 1}]
)
def test_each_limit_can_rule_a_lesion_out(settings):
    slices, _ = head(lesion="min_solidity" not in settings, arc="min_solidity" in settings)
    assert not SoliditySegmenter(**settings)(slices).any()


def test_healthy_and_blank_slices_get_empty_masks_and_disturb_no_other(device):
    (sick, _), (healthy, _) = head(), head(lesion=False)
    slices = torch.cat([healthy, sick * 0, sick, sick * 0 + 77]).to(device)
    found = SoliditySegmenter()(slices)
    assert found.any((1, 2, 3)).tolist() == [False, False, True, False]
    assert torch.equal(found[2:3], SoliditySegmenter()(slices[2:3]))


@pytest.mark.parametrize("settings", [{"threshold": 0.5}, {"good_solidity": 78.99}, {"skull": -1}])
def test_bad_settings_are_named(settings):
    with pytest.raises(SlicewiseError, match=next(iter(settings))):
        SoliditySegmenter(**settings)
