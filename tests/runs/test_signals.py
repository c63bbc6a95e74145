"""Signals and SLURM, in real processes."""

import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

import slicewise
from slicewise import SlicewiseError
from slicewise.runs.trainers import Trainers

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows lacks these signals.")

SETTINGS = {"model.hidden_sizes": [16, 8, 8], "data.folds": 3, "trainer.accelerator": "cpu"}
SLURM = {"SLURM_JOB_ID": "4242", "SLURM_NTASKS": "1", "SLURM_JOB_NAME": "folds"}
SLURM |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}


def crossval_line(source, out):
    options = [f"--{key}={value}" for key, value in SETTINGS.items()]
    return ["crossval", "--config=fesae", *options, f"--data.source={source}", f"--out={out}"]


def interrupted(line, out, number, environment=os.environ):
    """Send a signal during the second fold; return the exit status and the messages."""
    with subprocess.Popen(
        [sys.executable, "-m", "slicewise", *line],
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts its background jobs deaf to Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        while process.poll() is None and not (out / "in-progress/1/latest.ckpt").exists():
            time.sleep(0.005)
        process.send_signal(number)
        printed = process.communicate(timeout=120)[1]
    assert "Traceback" not in printed and not (out / "metrics.json").exists()
    return process.returncode, printed


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGTERM, "SIGTERM"), (signal.SIGINT, "Interrupted")]
)
def test_a_signal_is_reported_and_fails_the_command(number, words, phantoms, tmp_path):
    status, printed = interrupted(crossval_line(phantoms, tmp_path), tmp_path, number)
    assert status == 128 + number and words in printed and "--resume" in printed


def test_a_requeued_job_goes_on_and_predicts_as_an_unbroken_one(
    run, phantoms, tmp_path, monkeypatch
):
    slicewise.crossval("fesae", phantoms, out=tmp_path / "whole", settings=SETTINGS)
    (scontrol := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > "{tmp_path}/asked"\n')
    scontrol.chmod(0o755)
    for name, value in (SLURM | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    line = crossval_line(phantoms, out := tmp_path / "job")
    status, printed = interrupted(line, out, signal.SIGUSR1)
    assert status != 0 and "Requeued" in printed
    assert (tmp_path / "asked").read_text() == "requeue 4242\n"

    # Lightning would load such a file in place of training.
    (out / "fold-2").mkdir()
    (out / "fold-2/hpc_ckpt_1.ckpt").write_bytes((out / "in-progress/1/latest.ckpt").read_bytes())
    status, printed = run(*line)
    assert status == 0 and "Fold 0" not in printed
    ours, whole = (pd.read_csv(each / "predictions.csv") for each in (out, tmp_path / "whole"))
    pd.testing.assert_frame_equal(ours, whole, atol=1e-4)


def test_devices_are_never_ignored_under_slurm(monkeypatch):
    for name, value in SLURM.items():
        monkeypatch.setenv(name, value)
    assert Trainers({"accelerator": "cpu", "devices": 2}).processes == 2
    monkeypatch.setenv("SLURM_NTASKS", "2")
    monkeypatch.setenv("SLURM_NTASKS_PER_NODE", "2")
    with pytest.raises(SlicewiseError, match="2 tasks"):
        Trainers({"accelerator": "cpu", "devices": 3})


def test_windows_gets_gloo(monkeypatch):
    monkeypatch.setattr("slicewise.runs.trainers.sys", type("Windows", (), {"platform": "win32"}))
    strategy = Trainers({"accelerator": "cpu", "devices": 2}).first.strategy
    assert strategy.process_group_backend == "gloo"
