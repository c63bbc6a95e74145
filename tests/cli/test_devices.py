"""What commands say of their device, and `doctor`."""

import os
import pkgutil
import subprocess
import sys

import pytest
import torch

from slicewise.workflows.doctor import checks, ops
from slicewise_core import devices
from slicewise_core import ops as ops_package

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="It needs a GPU that goes unused.")


@pytest.mark.parametrize(
    "command",
    [
        ("fit", "--config", "glcm-stacking"),
        ("features", "--config", "fesae"),
        ("predict", "--ckpt_path", "{model}"),
        ("test", "--ckpt_path", "{model}"),
        ("explain", "--ckpt_path", "{model}", "--max_slices", "1"),
        ("segment",),
    ],
    ids=lambda command: command[0],
)
def test_each_command_names_its_device(command, run, phantoms, fesae_run, tmp_path):
    line = [each.format(model=fesae_run / "model.ckpt") for each in command]
    status, printed = run(*line, "--data.source", phantoms, "--out", tmp_path / "out.csv")
    assert status == 0 and printed.count("Device: ") == 1


@no_gpu
@pytest.mark.parametrize(
    ("build", "visible", "cause"),
    [
        (None, "0", "CPU-only build"),
        ("13.0", "", "CUDA_VISIBLE_DEVICES"),
        ("13.0", "0", "driver 550"),
    ],
)
def test_an_unused_gpu_is_explained(build, visible, cause, run, monkeypatch):
    monkeypatch.setattr(devices, "driver_gpus", lambda: ["GeForce RTX 4070, 550.54"])
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    described = devices.describe_device(torch.device("cpu"))
    assert "RTX 4070" in described and cause in described
    status, printed = run("doctor")
    assert status == 1 and cause in printed


def test_doctor_runs_the_ops_and_recipes_and_reports_a_fault(run, device, monkeypatch):
    assert {each.name for each in pkgutil.iter_modules(ops_package.__path__)} - set(vars(ops)) == {
        "checks",
        "per_device",
        "precision",
    }
    monkeypatch.setattr(checks, "shipped", lambda: ["fesae", "glcm-stacking", "wandb"])
    monkeypatch.setitem(ops.OPS, "unsteady", lambda slices: torch.rand(9))
    status, printed = run("doctor", "--device", device)
    failed = [line.split()[0] for line in printed.splitlines() if "FAILED" in line]
    assert status == 1 and failed == ["unsteady"]
    assert "recipe fesae" in printed and torch.__version__ in printed


def test_output_survives_a_cp1252_pipe(tmp_path):
    command = [sys.executable, "-m", "slicewise", "recipes"]
    result = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True
    )
    assert result.returncode == 0 and b"winners \\u03b1" in result.stdout
