"""Backbones from the hub and from folders.

transformers_models.json holds, for tiny models of transformers 5.27: the config and the shapes of
the weights as `save_pretrained` wrote them, and the pooled output for `weights` and `SLICES`.
"""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from lightning_modules import FineTune
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.backbone import Backbone
from slicewise_core.specs import describe

MODELS = json.loads(Path(__file__).with_name("transformers_models.json").read_text())
SLICES = (torch.arange(32 * 32) * 37 % 251).to(torch.uint8).view(1, 1, 32, 32)


def weights(key, shape):
    waves = np.sin(np.arange(np.prod(shape, dtype=int)) ** 2 * 0.7 + zlib.crc32(key.encode()))
    values = torch.tensor(waves, dtype=torch.float32).view(shape)
    return values / values[0].numel() ** 0.5 if len(shape) > 1 else 1 + values / 2


def write_model(folder, model, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model["config"] | changes))
    (folder / "preprocessor_config.json").write_text('{"image_mean": 0.5, "image_std": 0.25}')
    saved = {key: weights(key, shape) for key, shape in model["shapes"].items()}
    save_file(saved, folder / "model.safetensors")
    return str(folder)


def loaded(name, **options):
    backbone = Backbone(name, size=32, precision="float32", **options)
    backbone.load_initial_weights()
    return backbone


@pytest.fixture
def hub_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("family", MODELS)
def test_a_folder_of_transformers_gives_that_librarys_embeddings(family, tmp_path):
    embeddings = loaded(write_model(tmp_path, MODELS[family]))(SLICES)
    expected = torch.tensor([MODELS[family]["output"]])
    torch.testing.assert_close(embeddings, expected, rtol=1e-3, atol=1e-3)


def test_a_folder_of_timm_keeps_its_one_channel_and_its_scaling(tmp_path):
    model = timm.create_model("test_resnet", in_chans=1).eval()
    config = {"architecture": "test_resnet", "model_args": {"in_chans": 1}}
    config["pretrained_cfg"] = {"mean": [0.2], "std": [0.4]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    model.reset_classifier(0)
    torch.testing.assert_close(loaded(str(tmp_path))(SLICES), model((SLICES / 255 - 0.2) / 0.4))


@pytest.mark.parametrize("name", ["lab/tiny", "hf-hub:lab/tiny"])
def test_a_hub_model_is_rebuilt_from_a_checkpoint_alone(name, hub_cache):
    repository = hub_cache / "models--lab--tiny"
    write_model(repository / "snapshots" / ("a" * 40), MODELS["dinov2"])
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    recipe = FineTune(loaded(name))
    recipe.set_classes(["a", "b"])
    content = {"state_dict": recipe.state_dict()}
    recipe.on_save_checkpoint(content)

    bare = describe(recipe)
    bare["init_args"]["extractor"]["init_args"]["architecture"] = None
    with pytest.raises(SlicewiseError, match="lacks its architecture"):
        FineTune.from_content(content | {"model": bare})
    shutil.rmtree(repository)
    assert FineTune.from_content(content).extractor(SLICES).equal(recipe.extractor(SLICES))
    with pytest.raises(SlicewiseError, match="hf download lab/tiny"):
        Backbone(name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
        ({"model_type": "bert"}, "the type bert"),
        ({"hidden_act": "silu"}, "hidden_act = silu"),
        ({"num_hidden_layers": 3}, "no weights for the layer blocks.2"),
    ],
)
def test_a_model_that_timm_would_compute_differently_is_refused(change, message, tmp_path):
    with pytest.raises((ValueError, SlicewiseError), match=message):
        loaded(write_model(tmp_path, MODELS["vit"], **change))


def test_an_architecture_cannot_ask_timm_for_a_download():
    asking = {"source": "a/b", "name": "test_resnet", "arguments": {"pretrained": True}}
    with pytest.raises(ValueError, match="cannot set pretrained"):
        Backbone("a/b", architecture=asking)


def test_a_file_whose_weights_have_other_names_is_refused(tmp_path):
    saved = timm.create_model("test_resnet").state_dict()
    torch.save({f"encoder.{key}": value for key, value in saved.items()}, tmp_path / "other.pth")
    with pytest.raises(SlicewiseError, match="no weights for the layer conv1"):
        loaded("test_resnet", weights=str(tmp_path / "other.pth"))
