import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from lightning.pytorch import Trainer
from sklearn.neighbors import KNeighborsClassifier

import slicewise
from lightning_modules import FESAE, EstimatorHead, FineTune, Stack
from slicewise.cli.main import main
from slicewise.workflows.export import run as workflow
from slicewise_core.data.options import View
from slicewise_core.data.slices import SliceSet
from slicewise_core.estimators.pipeline import fit_steps
from slicewise_core.features.backbone import Backbone
from slicewise_core.features.base import Extractor
from slicewise_core.features.glcm_statistics import GlcmStatistics
from slicewise_core.features.network import SmallCNN
from slicewise_core.features.radiomics import Radiomics
from slicewise_core.onnx_graph import run_onnx, to_onnx
from slicewise_core.ops.head import remove_skull
from slicewise_core.ops.wavelet import dwt2

ROOT = Path(__file__).parents[2]
CLASSES = ["=1+1", "<b>", "größe"]


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(scope="module")
def fesae(phantoms, tmp_path_factory):
    run = tmp_path_factory.mktemp("fesae")
    slicewise.fit("fesae", phantoms, out=run, settings={"trainer.max_epochs": 3})
    command = ["export", f"--ckpt_path={run / 'model.ckpt'}", f"--out={run / 'model.onnx'}"]
    assert main(command) == 0
    return run


def as_if_fitted(recipe):
    recipe.set_classes(list(CLASSES))
    for part in recipe.recipes():
        part.temperature, part.fitted = 0.4, True
    return recipe


def save(recipe, path):
    trainer = Trainer(logger=False, accelerator="cpu")
    trainer.strategy.connect(recipe)
    trainer.save_checkpoint(path, weights_only=True)


def save_untrained(recipe, path):
    save(as_if_fitted(recipe), path)
    return path


def predicted(checkpoint, slices):
    table = slicewise.load(checkpoint, device="cpu").predict_slices(slices)
    return table.filter(regex="^p_").to_numpy()


def metadata(path):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


@pytest.mark.parametrize("batch", [1, 2, 37])
def test_fesae_agrees_with_predict_on_any_batch(fesae, phantoms, batch):
    slices = SliceSet.open(phantoms).subset(np.arange(batch) * 3)
    pixels = torch.from_numpy(slices.pixels(range(batch)))
    found = run_onnx((fesae / "model.onnx").read_bytes(), {"pixels": pixels})[0]
    np.testing.assert_allclose(found, predicted(fesae / "model.ckpt", slices), atol=1e-4)


def test_the_file_is_valid_and_describes_itself(fesae):
    onnx.checker.check_model(fesae / "model.onnx", full_check=True)
    written = metadata(fesae / "model.onnx")
    assert written["classes"] == ["alzheimer", "normal", "stroke", "tumour"]
    assert written["inputs"] == {"pixels": {"dtype": "uint8", "shape": ["batch", 1, 224, 224]}}
    assert written["read"]["plane"] == "axial"
    assert str(ROOT).encode() not in (fesae / "model.onnx").read_bytes()


def test_the_manuals_examples_give_what_predict_gives(fesae, phantoms, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(fesae / "model.onnx", "model.onnx")
    shutil.copytree(phantoms.parent / "stroke", "scans")
    shutil.copy(min(Path("scans").iterdir()), "slice.png")
    manual = (ROOT / "docs/export.md").read_text(encoding="utf-8")
    names = {}
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    for example, source in zip(examples, ("scans", "slice.png"), strict=True):
        exec(example, names)
        expected = predicted(fesae / "model.ckpt", SliceSet.open(source, labelled=False))
        np.testing.assert_allclose(names["probabilities"], expected, atol=1e-4)


def test_a_stack_of_networks_takes_one_input_per_size(phantoms, tmp_path):
    torch.manual_seed(0)
    options = {"trainable": True, "lesion_map": True, "close_up": 48}
    cnn = Backbone(
        "test_resnet", "random", 64, crop=True, mirror=True, precision="float32", **options
    )
    vit = Backbone("test_vit", "random", 240, precision="float32")
    stack = Stack({"cnn": FineTune(cnn), "vit": FineTune(vit)})
    checkpoint = save_untrained(stack, tmp_path / "model.ckpt")
    slicewise.export(checkpoint, out=tmp_path / "model.onnx")

    slices = SliceSet.open(phantoms).subset([0, 40, 70, 100, 110])
    inputs = {f"pixels_{n}": torch.from_numpy(slices.pixels(range(5), n)) for n in (224, 240)}
    found = run_onnx((tmp_path / "model.onnx").read_bytes(), inputs)[0]
    np.testing.assert_allclose(found, predicted(checkpoint, slices), atol=1e-4)
    assert found.std(0).max() > 1e-3
    assert metadata(tmp_path / "model.onnx")["classes"] == CLASSES


def test_narrow_integers_wrap_round_as_in_torch():
    class Narrow(torch.nn.Module):
        def forward(self, *pixels):
            return ((pixels[0] - 7).short() * 300).sum(1, dtype=torch.int16).float()

    values = torch.arange(256, dtype=torch.uint8).view(8, 32)
    content = to_onnx(Narrow().eval(), {"x": values}, ["y"], {})
    np.testing.assert_array_equal(run_onnx(content, {"x": values})[0], Narrow()(values))


def test_fesaes_optional_steps_convert_for_any_batch(phantoms):
    class Options(torch.nn.Module):
        def forward(self, *pixels):
            brain = remove_skull(pixels[0]).expand(-1, 3, -1, -1)
            approximation, details = dwt2(brain, wavelet="db2", levels=1)
            return approximation + details[0][1]

    pixels = torch.from_numpy(SliceSet.open(phantoms).pixels(range(0, 100, 20), 64))
    content = to_onnx(Options().eval(), {"x": pixels[:3]}, ["y"], {})
    np.testing.assert_allclose(run_onnx(content, {"x": pixels})[0], Options()(pixels), atol=1e-3)


class InNumPy(Extractor):
    view = View(8)

    def __init__(self):
        super().__init__()
        self.feature_names = ["mean"]

    def forward(self, slices, masks=None):
        return torch.from_numpy(slices.numpy().mean((2, 3), dtype=np.float32))


def with_neighbours():
    head = EstimatorHead(GlcmStatistics(), [KNeighborsClassifier()])
    head.pipeline = fit_steps(head.steps, np.eye(12), np.arange(12) % 3)
    return head


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (with_neighbours, "This model cannot be exported: KNeighborsClassifier"),
        (
            lambda: Stack({"net": FineTune(SmallCNN()), "knn": with_neighbours()}),
            "member 'knn' cannot be exported: KNeighborsClassifier",
        ),
        (lambda: FESAE(Radiomics()), "Radiomics, which needs masks"),
        (lambda: FESAE(InNumPy()), "on InNumPy, has a step that ONNX cannot express"),
    ],
)
def test_a_refusal_names_its_cause(recipe, cause, tmp_path, monkeypatch):
    saved = workflow.Saved(as_if_fitted(recipe()), None)
    monkeypatch.setattr(workflow.Saved, "open", lambda *_: saved)
    with pytest.raises(slicewise.SlicewiseError, match=cause):
        slicewise.export("model.ckpt", out=tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_an_earlier_file_survives_a_refusal_or_a_failed_check(fesae, tmp_path, monkeypatch):
    target = tmp_path / "model.onnx"
    target.write_bytes(b"earlier")
    with pytest.raises(slicewise.SlicewiseError, match="--overwrite"):
        slicewise.export(fesae / "model.ckpt", out=target)
    with pytest.raises(slicewise.SlicewiseError, match=r"\.onnx file"):
        slicewise.export(fesae / "model.ckpt", out=fesae / "model.ckpt", overwrite=True)

    # The graph of one model is checked against another, with a different temperature.
    model = slicewise.load(fesae / "model.ckpt", device="cpu")
    model.recipe.temperature *= 5
    save(model.recipe, tmp_path / "other.ckpt")
    monkeypatch.setattr(workflow, "to_onnx", lambda *args: (fesae / "model.onnx").read_bytes())
    monkeypatch.setattr(workflow, "_pooling_graph", lambda recipe: b"")
    with pytest.raises(slicewise.SlicewiseError, match="differ from the checkpoint's"):
        slicewise.export(tmp_path / "other.ckpt", out=target, overwrite=True)
    assert target.read_bytes() == b"earlier"
