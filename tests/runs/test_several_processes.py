"""Two gloo ranks on loopback, with an odd number of slices."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import slicewise
from slicewise.runs.config import load_config, to_yaml

TWO = ["--trainer.accelerator", "cpu", "--trainer.devices", "2"]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
LOOPBACK |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


@pytest.fixture
def odd(phantoms, tmp_path):
    table = pd.read_csv(phantoms).iloc[:-1]
    table["path"] = [str(phantoms.parent / path) for path in table["path"]]
    table["split"] = np.where(table["subject"].str[-1] >= "7", "test", "train")
    table.to_csv(tmp_path / "odd.csv", index=False)
    return tmp_path / "odd.csv"


def launch(*args, launcher=()):
    command = [sys.executable, *launcher, "-m", "slicewise", *map(str, args), *TWO]
    result = subprocess.run(
        command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0 and "terminate called" not in result.stderr, result.stderr
    return result.stdout


def test_every_kind_of_head_trains_under_ddp_and_scores_as_one_process_does(
    odd, tmp_path, empty_cache
):
    small = {
        "fesae": {"model.hidden_sizes": [32, 16, 8], "model.batch_size": 8},
        "finetune": {"model.extractor": "slicewise_core.features.network.SmallCNN"},
        "glcm-stacking": {},
    }
    members = {name: load_config(name, settings=each)["model"] for name, each in small.items()}
    stack = {"model": {"class_path": "lightning_modules.Stack", "init_args": {"members": members}}}
    (tmp_path / "stack.yaml").write_text(to_yaml(stack))
    out = tmp_path / "two"
    printed = launch(
        *("fit", "--config", tmp_path / "stack.yaml", "--data.source", odd, "--out", out),
        *("--trainer.max_epochs", 6),
    )
    assert printed.count("Report:") == 1
    two, metrics = (
        pd.read_csv(out / "predictions.csv"),
        json.loads((out / "metrics.json").read_text()),
    )
    assert list(two["path"]) == list(pd.read_csv(odd).query("split == 'test'")["path"])
    assert len(two) == 35 and metrics["members"]["fesae"]["accuracy"] > 0.5

    for store in empty_cache.iterdir():
        store.unlink()
    one = slicewise.evaluate(out / "model.ckpt", odd, out=tmp_path / "one")
    assert one["confusion"] == metrics["confusion"]
    assert one["log_loss"] == pytest.approx(metrics["log_loss"], abs=5e-3)


def test_torchrun_spreads_folds_and_gets_what_one_process_gets(odd, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--rdzv-backend=c10d"]
    settings = {"data.folds": 3, "trainer.max_epochs": 2, "model.alpha": 1}
    options = [f"--{key}={value}" for key, value in settings.items()]
    launch(
        "crossval",
        "--config=fesae",
        "--data.source",
        odd,
        *options,
        "--out",
        tmp_path / "two",
        launcher=torchrun,
    )
    slicewise.crossval(
        "fesae", odd, out=tmp_path / "one", settings=settings | {"trainer.accelerator": "cpu"}
    )
    one, two = (pd.read_csv(tmp_path / name / "predictions.csv") for name in ("one", "two"))
    assert len(two) == 119
    pd.testing.assert_frame_equal(one, two, atol=1e-3)


FAILING = """
import os, time
from sklearn.linear_model import LogisticRegression

class Failing(LogisticRegression):
    def fit(self, X, y):
        if os.environ["LOCAL_RANK"] == os.environ["FAILING_RANK"]:
            raise ValueError("this rank is broken")
        time.sleep(3000)
"""


@pytest.mark.parametrize("rank", ["0", "1"])
def test_one_ranks_error_ends_every_rank(rank, odd, tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    command = [sys.executable, "-m", "slicewise", "crossval", "--config=glcm-stacking", *TWO]
    command += ["--model.steps=[{class_path: failing.Failing}]", f"--data.source={odd}"]
    # This returns only once no process holds the pipes.
    result = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | LOOPBACK | {"FAILING_RANK": rank},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode != 0 and "this rank is broken" in result.stderr


PLAIN_DDP = """
import sys
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from datamodules import SliceDataModule
from lightning_modules import FESAE
from slicewise_core.features.fesae import FESAEFeatures

trainer = Trainer(accelerator="cpu", devices=2, max_epochs=5, callbacks=[EarlyStopping("val_loss")])
model, data = FESAE(FESAEFeatures(), (32, 16), batch_size=8), SliceDataModule(sys.argv[1])
trainer.fit(model, data)
trainer.save_checkpoint("model.ckpt")
scores = trainer.test(model, data, verbose=False)[0]
if trainer.is_global_zero:
    open("accuracy", "w").write(str(scores["test_accuracy"]))
"""


def test_lightnings_default_ddp_trains_every_stage_and_counts_no_slice_twice(odd, tmp_path):
    (tmp_path / "train.py").write_text(PLAIN_DDP)
    command = [sys.executable, "train.py", odd]
    subprocess.run(command, cwd=tmp_path, env=os.environ | LOOPBACK, timeout=600, check=True)
    metrics = slicewise.evaluate(tmp_path / "model.ckpt", odd, out=tmp_path / "one")
    assert float((tmp_path / "accuracy").read_text()) == pytest.approx(metrics["accuracy"])
    assert metrics["accuracy"] > 0.5
