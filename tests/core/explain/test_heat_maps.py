import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import interpolate

from slicewise_core.data.phantoms import draw_subject
from slicewise_core.data.slices import SliceSet
from slicewise_core.explain.gradcam import find_layer, grad_cam
from slicewise_core.explain.occlusion import featureless, occlusion
from slicewise_core.features.backbone import Backbone
from slicewise_core.features.fesae import FESAEFeatures
from slicewise_core.features.glcm_statistics import GlcmStatistics
from slicewise_core.features.network import Network, SmallCNN
from slicewise_core.ops.head import head_box

SHAPE = (120, 180)
LESIONS = [(35, 112), (72, 150)]


def scan(lesion, radius=7):
    """A head in the upper right of a wide slice, with a bright lesion."""
    y, x = np.indices(SHAPE)
    head = ((y - 52) / 46) ** 2 + ((x - 132) / 40) ** 2 < 1
    return np.where(np.hypot(y - lesion[0], x - lesion[1]) < radius, 255, 100 * head).astype("u1")


def misses(heat):
    """How many pixels the centre of each map's hottest part lies from its lesion."""
    maps = interpolate(heat.cpu(), SHAPE, mode="bilinear")[:, 0].numpy()
    centres = [np.argwhere(each > 0.8 * each.max()).mean(0) for each in maps]
    return np.linalg.norm(np.subtract(centres, LESIONS), axis=1)


def against_nothing(score):
    return lambda features: torch.stack([score(features), 0 * features[:, 0]], 1)


class BrightSpots(Network):
    def __init__(self, crop, mirror):
        super().__init__(64, crop, mirror, "float32")
        self.layers = nn.Sequential(nn.Threshold(0.7, 0), nn.AvgPool2d(4))
        self.name_features()

    def embed(self, images):
        return self.layers(images).mean((2, 3))


def cam(networks, logits, slices, device):
    layers = [(each.to(device), find_layer(each, device)) for each in networks]
    pixels = torch.from_numpy(slices.pixels(range(len(slices)))).to(device)
    with torch.no_grad():
        features = torch.cat([each(pixels) for each in networks], 1)
    return grad_cam(layers, logits, slices, features, pixels.new_zeros(len(slices)).long())


@pytest.fixture
def slices():
    return SliceSet.from_arrays([scan(lesion) for lesion in LESIONS])


@pytest.mark.parametrize("crop", [False, True])
@pytest.mark.parametrize("mirror", [False, True])
def test_grad_cam_undoes_the_crop_and_the_mirror(slices, crop, mirror, device):
    heat = cam([BrightSpots(crop, mirror)], against_nothing(lambda f: f[:, 0]), slices, device)
    assert misses(heat).max() < 3


def test_grad_cam_adds_networks_by_their_weight(slices, device):
    networks = [BrightSpots(True, True), BrightSpots(True, False)]
    one = cam(networks[:1], against_nothing(lambda f: f[:, 0]), slices, device)
    both = cam(networks, against_nothing(lambda f: 3 * f[:, 0] - f[:, 1]), slices, device)
    torch.testing.assert_close(both, 2 * one)


@pytest.mark.parametrize("name", ["test_resnet", "test_mambaout"])
def test_grad_cam_equals_the_class_activation_map(slices, name):
    """Under average pooling the two are the same, with channels first or last."""
    torch.manual_seed(0)
    network = Backbone(name, "random", precision="float32")
    network.embed = lambda images: maps(images).mean((2, 3))

    def maps(images):
        found = network.model.forward_features(images.expand(-1, 3, -1, -1))
        return found if name == "test_resnet" else found.movedim(-1, 1)

    network.name_features()
    weights = torch.randn(len(network.feature_names))
    heat = cam([network], against_nothing(lambda f: f @ weights), slices, torch.device("cpu"))
    expected = torch.einsum(
        "bchw,c->bhw", maps(torch.from_numpy(slices.pixels([0, 1])) / 255), weights
    )
    expected = interpolate(expected.detach()[:, None], 224, mode="bilinear")
    torch.testing.assert_close(heat, expected, atol=1e-3 * expected.abs().max(), rtol=0)


@pytest.mark.parametrize(
    ("make", "layer"),
    [
        (lambda: Backbone("test_vit", "random", 64), "model.blocks.5.norm1"),
        (lambda: Backbone("test_resnet", "random", 64), "model.layer3"),
        (lambda: Backbone("torchvision:shufflenet_v2_x0_5", "random", 128), "model.conv5"),
        (lambda: Backbone("torchvision:shufflenet_v2_x0_5", "random", 64), "model.stage3"),
        (SmallCNN, "layers.3"),
    ],
)
def test_the_layer_is_the_last_map_that_is_used_and_not_too_coarse(make, layer, slices, device):
    network = make().to(device)
    assert find_layer(network, device) is network.get_submodule(layer)
    heat = cam([network], against_nothing(lambda f: f[:, 0] + f[:, 1:].mean(1)), slices, device)
    assert heat.isfinite().all() and heat.any()


def test_a_network_without_maps_has_no_layer(device):
    network = BrightSpots(False, False)
    network.layers = nn.AdaptiveAvgPool2d(1)
    assert find_layer(network, device) is None


def occlude(extractors, score, slices, device):
    targets = torch.zeros(len(slices), dtype=torch.long, device=device)
    extractors = [each.to(device) for each in extractors]
    return occlusion(extractors, against_nothing(score), slices, targets, device)


def test_occlusion_lands_on_the_lesion_in_each_extractors_view(slices, device):
    extractors = [BrightSpots(True, True), GlcmStatistics(levels=8, size=None)]
    assert misses(occlude(extractors, lambda f: f[:, 0], slices, device)).max() < 6
    assert misses(occlude(extractors, lambda f: f[:, 1], slices, device)).max() < 6


def test_occlusion_finds_a_lesion_that_no_patch_can_hide(device):
    large = SliceSet.from_arrays([scan(lesion, radius=24) for lesion in LESIONS])
    heat = occlude([BrightSpots(False, False)], lambda f: 5.0 * (f[:, 0] > 0.005), large, device)
    assert misses(heat).max() < 10


def test_occlusion_does_not_move_the_heads_box(slices, device):
    extractor = FESAEFeatures(size=96, head_size=64)
    box = [n for n, name in enumerate(extractor.feature_names) if name.startswith("shape_box")]
    signs = torch.tensor([-1.0, 1, -1, 1], device=device)
    assert not occlude([extractor], lambda f: f[:, box] @ signs, slices, device).any()


def test_a_featureless_head_keeps_its_box_and_loses_its_lettering(device):
    heads = [draw_subject("stroke", 1, 128, np.random.default_rng(seed)) for seed in range(6)]
    pixels = torch.from_numpy(np.stack([*heads, 0 * heads[0], 0 * heads[0] + 200])).to(device)
    pixels[:6, :, :2, :2] = 255
    cover = featureless(pixels, pixels)
    assert torch.equal(head_box(cover), head_box(pixels))
    assert not cover[:6, :, :2, :2].any()
    assert all(len(each.unique()) <= 2 for each in cover)
    assert torch.equal(featureless(pixels * 4.0 - 100, pixels), cover * 4.0 - 100)
