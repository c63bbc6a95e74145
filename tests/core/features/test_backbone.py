import pytest
import timm
import torch
import torchvision

from slicewise_core.errors import SlicewiseError
from slicewise_core.features.backbone import Backbone


def slices(size):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (2, 1, size, size), dtype=torch.uint8, generator=generator)


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_a_weights_file_gives_that_models_embeddings(library, tmp_path):
    if library == "timm":
        name, model = "resnet10t", timm.create_model("resnet10t")
    else:
        name, model = "torchvision:resnet18", torchvision.models.resnet18()
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    model.fc = torch.nn.Identity()
    backbone = Backbone(name, weights=str(tmp_path / "weights.pth"), size=64, precision="float32")
    backbone.load_initial_weights()
    normalise = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    expected = model.eval()(normalise(slices(64).expand(-1, 3, -1, -1) / 255))
    torch.testing.assert_close(backbone(slices(64)), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_grid_multiplies_the_width_and_mirroring_makes_flips_alike(name):
    pooled = Backbone(name, weights="random", size=64)
    backbone = Backbone(name, weights="random", size=64, grid=2, mirror=True)
    embeddings = backbone(slices(64))
    assert embeddings.shape[1] == len(backbone.feature_names) == 4 * len(pooled.feature_names)
    torch.testing.assert_close(backbone(slices(64).flip(-1)), embeddings)


def test_with_no_network_the_error_says_how_to_supply_weights(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(SlicewiseError, match=r"--model\.extractor\.weights PATH"):
        Backbone("test_resnet", size=32).load_initial_weights()


@pytest.mark.parametrize("name", ["resnet19", "resnet18.no_such_tag"])
def test_an_unknown_model_is_refused(name):
    with pytest.raises(ValueError, match=r"resnet1"):
        Backbone(name)
