import subprocess
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
import torch

import slicewise
from slicewise_core.data.covariates import encode_all
from slicewise_core.data.slices import SliceSet
from slicewise_core.onnx_graph import run_onnx

PROGRAM = """
import sys
from slicewise.cli.main import main

status = main(sys.argv[1:])
print(status, sorted({"torch", "lightning", "sklearn", "matplotlib"} & set(sys.modules)))
"""


@pytest.fixture(scope="module")
def exported(checkpoint):
    slicewise.export(checkpoint, out=checkpoint.with_suffix(".onnx"))
    return checkpoint.with_suffix(".onnx")


def test_a_checkpoint_is_spared_the_extras_of_torchmetrics(checkpoint, ward, tmp_path):
    line = ["predict", "--ckpt_path", checkpoint, "--data.source", ward / "new.csv"]
    line += ["--out", tmp_path / "out.csv", "--data.skip_bad=true"]
    done = subprocess.run([sys.executable, "-c", PROGRAM, *line], capture_output=True, check=True)
    assert done.stdout.splitlines()[-1] == b"0 ['lightning', 'sklearn', 'torch']"


def test_it_gives_the_checkpoints_tables_without_torch(exported, checkpoint, ward, tmp_path):
    line = ["predict", "--ckpt_path", exported, "--data.source", ward / "new.csv"]
    line += ["--report", tmp_path, "--data.skip_bad=true", "--trainer.accelerator=cpu"]
    done = subprocess.run([sys.executable, "-c", PROGRAM, *line], capture_output=True, check=True)
    assert done.stdout.splitlines()[-1] == b"0 []"
    assert "an ONNX file gives none" in next(tmp_path.glob("Ann*")).read_text(encoding="utf-8")

    slicewise.predict(checkpoint, ward / "new.csv", out=tmp_path / "torch.csv")
    for suffix in (".csv", ".subjects.csv"):
        found, expected = (pd.read_csv(tmp_path / f"{n}{suffix}") for n in ("predictions", "torch"))
        pd.testing.assert_frame_equal(found, expected, atol=1e-4)


@pytest.mark.parametrize("subject", ["Ann", "../<b>ann", "index"])
def test_the_graph_alone_gives_a_subjects_verdict(subject, exported, checkpoint, ward):
    model = slicewise.load(checkpoint, device="cpu")
    slices = SliceSet.open(ward / "new.csv", labelled=False, on_bad="skip")
    slices = slices.subset(slices.table["subject"] == subject)
    inputs = {
        "pixels": next(slices.batches(model.recipe.extractors[0].view)).pixels,
        "present": slices.present(),
        "covariates": encode_all(model.recipe.covariates, slices.covariates),
    }
    tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
    _, unfamiliar, verdict, weights, *_ = run_onnx(exported.read_bytes(), tensors)
    table, subjects = model.predict_patients(slices)
    np.testing.assert_allclose(verdict, subjects.filter(regex="^p_").iloc[0], atol=1e-4)
    np.testing.assert_allclose(weights, table["weight"], atol=1e-4)
    assert list((unfamiliar > 1) | slices.table["blank"]) == list(table["unfamiliar"])


def test_a_file_that_it_cannot_use_is_named(run, exported, ward, tmp_path):
    older = onnx.load(exported)
    onnx.helper.set_model_props(older, {"slicewise_version": '"0.1.0"'})
    onnx.save(older, tmp_path / "older.onnx")
    onnx.helper.set_model_props(older, {})
    onnx.save(older, tmp_path / "foreign.onnx")
    (tmp_path / "cut.onnx").write_bytes(exported.read_bytes()[:500])
    rest = "--data.source", ward / "new.csv", "--out", tmp_path / "p.csv"
    for command, file, cause in (
        (["predict"], tmp_path / "older.onnx", "Export its checkpoint again"),
        (["predict"], tmp_path / "foreign.onnx", "not from `slicewise export`"),
        (["predict"], tmp_path / "cut.onnx", "is damaged"),
        (["predict"], tmp_path / "none.onnx", "does not exist"),
        (["predict", "--trainer.accelerator=gpu"], exported, "on the CPU"),
        (["predict", "--data.sequences=[t1]"], exported, "takes ['t1', 'flair']"),
        (["explain"], exported, "Only `predict`"),
    ):
        status, printed = run(*command, "--ckpt_path", file, *rest)
        assert status == 1 and cause in printed
