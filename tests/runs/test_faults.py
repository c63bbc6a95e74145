"""Kills, full disks, and checkpoints that are damaged, foreign or old."""

import errno
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import slicewise
from lightning_modules.callbacks.resuming import ResumePoint
from lightning_modules.recipe import Recipe
from slicewise import SlicewiseError

FESAE = {"model.hidden_sizes": [16, 8, 8], "trainer.max_epochs": 3, "data.folds": 3}
CNN = {"model.extractor": "slicewise_core.features.network.SmallCNN", "model.extractor.size": 32}
CNN |= {"trainer.max_epochs": 4}
KEPT = Path(__file__).parents[1] / "checkpoints"


class Killed(BaseException):
    pass


@pytest.fixture
def epochs(monkeypatch):
    """Counts epochs, dies at the start of number `fatal`, and saves after every one."""
    start = Recipe.on_train_epoch_start

    def counted(model):
        counted.begun += 1
        if counted.begun == counted.fatal:
            raise Killed
        start(model)

    counted.begun, counted.fatal = 0, None
    monkeypatch.setattr(Recipe, "on_train_epoch_start", counted)
    monkeypatch.setattr(ResumePoint.__init__, "__defaults__", (0,))
    return counted


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("workflow", "recipe", "settings", "fatal"),
    [
        ("fit", "fesae", FESAE, 4),
        ("fit", "fesae", FESAE, 15),
        ("fit", "finetune", CNN, 3),
        ("fit", "xg-ada-rf", CNN, 5),
        ("crossval", "fesae", FESAE, 23),
    ],
)
def test_a_resumed_run_repeats_no_epoch_and_predicts_as_an_unbroken_one(
    workflow, recipe, settings, fatal, phantoms, tmp_path, epochs
):
    def train(out, **options):
        epochs.begun = 0
        getattr(slicewise, workflow)(
            recipe, phantoms, out=tmp_path / out, settings=settings, **options
        )
        return epochs.begun

    total, epochs.fatal = train("whole"), fatal
    with pytest.raises(Killed):
        train("broken")
    epochs.fatal = None
    with pytest.raises(SlicewiseError, match="--resume"):
        train("broken")
    assert train("broken", resume=True) == total - (fatal - 1)
    assert (
        contents(tmp_path / "broken")["predictions.csv"]
        == contents(tmp_path / "whole")["predictions.csv"]
    )
    assert train("broken", resume=True) == 0


def test_resuming_with_other_settings_is_refused(phantoms, tmp_path, epochs):
    epochs.fatal = 5
    with pytest.raises(Killed):
        slicewise.fit("fesae", phantoms, out=tmp_path, settings=FESAE)
    with pytest.raises(SlicewiseError, match="the model differs"):
        slicewise.fit(
            "fesae", phantoms, out=tmp_path, settings=FESAE | {"model.alpha": 1}, resume=True
        )


def test_a_killed_process_resumes(run, fesae_run, tmp_path):
    command = ["fit", "--config", fesae_run / "config.yaml", "--out", tmp_path]
    with subprocess.Popen([sys.executable, "-m", "slicewise", *command]) as process:
        while process.poll() is None and not any(tmp_path.glob("in-progress/latest.ckpt")):
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "metrics.json").exists()
    assert run(*command, "--resume")[0] == 0
    ours, theirs = (pd.read_csv(each / "predictions.csv") for each in (tmp_path, fesae_run))
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-4)


def test_a_run_is_replaced_only_on_request_and_never_by_its_own_test(fesae_run, phantoms, tmp_path):
    folder = shutil.copytree(fesae_run, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    with pytest.raises(SlicewiseError, match="--overwrite"):
        slicewise.fit("fesae", phantoms, out=folder)
    with pytest.raises(SlicewiseError, match="another command's run"):
        slicewise.evaluate(folder / "model.ckpt", phantoms, out=folder, overwrite=True)
    with pytest.raises(SlicewiseError, match="replace its input"):
        slicewise.predict(folder / "model.ckpt", phantoms, out=phantoms, overwrite=True)
    assert contents(folder) == before
    slicewise.fit("fesae", phantoms, out=folder, settings=FESAE, overwrite=True)
    assert contents(folder)["notes.txt"] == b"mine"
    assert contents(folder)["model.ckpt"] != before["model.ckpt"]


@pytest.mark.parametrize("suffix", [".ckpt", ".html"])
def test_a_full_disk_leaves_the_earlier_run_whole(
    suffix, fesae_run, phantoms, tmp_path, monkeypatch
):
    folder = shutil.copytree(fesae_run, tmp_path / "run")
    real_open = Path.open

    def full(path, mode="r", *args, **kwargs):
        if "w" in mode and path.suffix == suffix:
            real_open(path, "w").close()
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, mode, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(SlicewiseError, match="No space left"):
        patch.setattr(Path, "open", full)
        slicewise.fit("fesae", phantoms, out=folder, settings=FESAE, overwrite=True)
    assert contents(folder) == contents(fesae_run)
    assert not list(folder.rglob(".partial*"))
    slicewise.fit("fesae", phantoms, out=folder, settings=FESAE, resume=True)
    assert contents(folder).keys() == contents(fesae_run).keys()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_damaged_and_foreign_checkpoints_are_refused_and_run_nothing(fesae_run, tmp_path):
    good, marker = (fesae_run / "model.ckpt").read_bytes(), tmp_path / "ran"
    content, middle = torch.load(fesae_run / "model.ckpt"), len(good) // 2

    def naming(class_path):
        return content | {
            "model": {"class_path": class_path, "init_args": {"filename": str(marker)}}
        }

    cases = [
        (b"", "damaged"),
        (good[:middle], "damaged"),
        (
            good[:middle]
            + bytes(255 - each for each in good[middle : middle + 500])
            + good[middle + 500 :],
            "damaged",
        ),
        (pickle.dumps(Touch(marker)), "damaged"),
        (content | {"seen": Touch(marker)}, "damaged"),
        ({"state_dict": {}}, "not a Slicewise checkpoint"),
        (content | {"format_version": 99}, "Upgrade"),
        (content | {"state_dict": {}}, "do not fit"),
        (naming("logging.FileHandler"), "--trust logging.FileHandler"),
        (naming("slicewise_core.distributed.logging.FileHandler"), "--trust"),
    ]
    for case, message in cases:
        path = tmp_path / "model.ckpt"
        path.write_bytes(case) if isinstance(case, bytes) else torch.save(case, path)
        with pytest.raises(SlicewiseError, match=message):
            slicewise.load(path)
    assert not marker.exists()


@pytest.mark.parametrize("path", sorted(KEPT.glob("*.ckpt")), ids=lambda path: path.stem)
def test_checkpoints_of_every_format_still_predict_the_same(path):
    expected = pd.read_csv(path.with_suffix(".csv"))
    table = slicewise.load(path, device="cpu").predict(KEPT / "slices")
    assert list(table["path"]) == list(expected["path"])
    np.testing.assert_allclose(table.filter(like="p_"), expected.filter(like="p_"), atol=0.01)
