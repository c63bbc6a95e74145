"""Run folders lose nothing: locks, inputs, stale files, and what resuming checks."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import slicewise
from lightning_modules import FESAE
from slicewise import SlicewiseError
from slicewise.runs.targets import locked
from slicewise_core.features.fesae import FESAEFeatures

QUICK = ("--config", "fesae", "--trainer.max_epochs", 1, "--model.hidden_sizes", "[16,8,8]")
CNN = ("--config", "finetune", "--model.extractor", "slicewise_core.features.network.SmallCNN")
CNN += ("--model.extractor.size", 32)
KEPT = Path(__file__).parents[1] / "checkpoints"


@pytest.fixture
def scans(phantoms, tmp_path):
    return shutil.copytree(phantoms.parent, tmp_path / "scans")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", [("fit", *QUICK), ("crossval", *QUICK), ("audit",)], ids=str)
def test_a_folder_in_use_is_refused(command, run, phantoms, tmp_path):
    line = *command, "--data.source", phantoms, "--out", tmp_path / "run", "--overwrite"
    with locked(tmp_path / "run"):
        status, printed = run(*line)
    assert status == 1 and "Another command is at work" in printed
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("table", "command"),
    [
        ("manifest.csv", ("audit", "--out", "{scans}")),
        ("split.csv", ("fit", *QUICK, "--out", "{scans}")),
        ("subjects.csv", ("crossval", *QUICK, "--out", "{scans}")),
        ("manifest.csv", ("predict", "--ckpt_path", "{model}", "--out", "{scans}/manifest.csv")),
        ("p.subjects.csv", ("predict", "--ckpt_path", "{model}", "--out", "{scans}/p.csv")),
        ("manifest.csv", ("features", "--config", "fesae", "--out", "{scans}/manifest.csv")),
        ("heatmaps.csv", ("explain", "--ckpt_path", "{model}", "--out", "{scans}")),
        ("segmentation.csv", ("segment", "--out", "{scans}")),
    ],
)
@pytest.mark.parametrize("named", [True, False])
def test_no_command_replaces_its_manifest(table, command, named, run, scans, fesae_run):
    (scans / "manifest.csv").rename(scans / table)
    before = contents(scans)
    line = [str(each).format(scans=scans, model=fesae_run / "model.ckpt") for each in command]
    status, printed = run(*line, "--overwrite", "--data.source", scans / table if named else scans)
    assert status == 1 and "replace its input" in printed
    assert contents(scans) == before


def test_a_run_replaces_neither_its_config_nor_leaves_another_runs_model(
    run, fesae_run, phantoms, tmp_path
):
    folder = shutil.copytree(fesae_run, tmp_path / "run")
    before, out = contents(folder), ("--out", folder, "--overwrite")
    assert "replace its input" in run("fit", "--config", folder / "config.yaml", *out)[1]
    other = shutil.copy(folder / "model.ckpt", tmp_path / "other.ckpt")
    assert "belongs to" in run("test", "--ckpt_path", other, "--data.source", phantoms, *out)[1]
    assert run("fit", "--config", folder / "config.yaml", "--out", folder, "--resume")[0] == 0
    assert contents(folder) == before


def test_no_stale_table_of_subjects_stays_and_no_other_goes(fesae_run, phantoms, tmp_path):
    checkpoint, pooled = fesae_run / "model.ckpt", tmp_path / "p.subjects.csv"
    one = phantoms.parent / "normal/normal-000_0.png"
    slicewise.predict(checkpoint, phantoms, out=tmp_path / "p.csv")
    assert pooled.exists()
    slicewise.predict(checkpoint, one, out=tmp_path / "p.csv", overwrite=True)
    assert not pooled.exists()
    pooled.write_text("subject,age\n1,70\n")
    slicewise.predict(checkpoint, one, out=tmp_path / "p.csv", overwrite=True)
    assert pooled.exists()


def test_resume_checks_a_finished_run(run, scans, tmp_path):
    options = *QUICK, "--data.source", scans, "--out", tmp_path / "run", "--resume"
    assert run("fit", *options)[0] == run("fit", *options)[0] == 0
    assert "the command differs" in run("crossval", *options)[1]
    assert "the trainer differs" in run("fit", *options, "--trainer.gradient_clip_val", 1)[1]
    assert "the optimizer differs" in run("fit", *options, "--optimizer", "Adam")[1]
    shutil.copy(scans / "stroke/stroke-000_0.png", scans / "stroke/stroke-000_1.png")
    status, printed = run("fit", *options)
    assert status == 1 and "content of the data differs" in printed


def test_a_run_folder_of_the_first_release_still_resumes(run, fesae_run, tmp_path):
    folder = shutil.copytree(fesae_run, tmp_path / "run")
    metrics = json.loads((folder / "metrics.json").read_text())
    config = yaml.safe_load((folder / "config.yaml").read_text())
    del metrics["run"], config["model"]["init_args"]["tuning"]["loss"]
    (folder / "metrics.json").write_text(json.dumps(metrics))
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    options = "--config", folder / "config.yaml", "--out", folder, "--resume"
    assert run("fit", *options)[0] == 0 and "command differs" in run("crossval", *options)[1]


def test_callback_objects_work_and_their_checkpoints_open_everywhere(run, phantoms, tmp_path):
    saver = ModelCheckpoint(monitor="val_loss")
    settings = {"trainer.callbacks": [EarlyStopping("val_loss"), saver], "trainer.max_epochs": 4}
    settings |= {"trainer.accumulate_grad_batches": 2, "trainer.gradient_clip_val": 1.0}
    slicewise.fit("fesae", phantoms, out=tmp_path / "run", settings=settings)
    assert Path(saver.best_model_path).is_relative_to(tmp_path / "run")
    for name, file in {"saved": saver.best_model_path, "run": tmp_path / "run/model.ckpt"}.items():
        assert FESAE.load_from_checkpoint(file).fitted
        line = (
            "test",
            "--ckpt_path",
            file,
            "--data.source",
            phantoms,
            "--out",
            tmp_path / f"{name}-test",
        )
        assert "were in the checkpoint's training data" in run(*line)[1]
    saved, final = (
        pd.read_csv(tmp_path / f"{name}-test/predictions.csv") for name in ("saved", "run")
    )
    pd.testing.assert_frame_equal(saved, final.drop(columns="flagged"))


def test_a_checkpoint_holds_no_picture_and_test_says_when_it_cannot_check(
    run, fesae_run, phantoms, tmp_path
):
    file = shutil.copy(fesae_run / "model.ckpt", tmp_path)
    assert "seen" not in torch.load(file) and b"phantoms" not in Path(file).read_bytes()
    printed = run("test", "--ckpt_path", file, "--data.source", phantoms, "--out", tmp_path / "t")[
        1
    ]
    assert "cannot be checked" in printed


def test_fit_goes_on_from_a_checkpoint(run, phantoms, tmp_path):
    def fit(out, *options):
        status, printed = run("fit", "--data.source", phantoms, "--out", tmp_path / out, *options)
        assert status == 0, printed
        history = slicewise.load(tmp_path / out / "model.ckpt").recipe.history
        return [row for row in history if row[2] == "train_loss"], printed

    optimizer = "--optimizer", "SGD", "--optimizer.lr", 0.01, "--lr_scheduler", "ExponentialLR"
    optimizer += "--lr_scheduler.gamma", 0.5, "--model.tuning.loss", "torch.nn.MultiMarginLoss"
    two, _ = fit("two", *CNN, *optimizer, "--trainer.max_epochs", 2)
    config = yaml.safe_load((tmp_path / "two/config.yaml").read_text())
    assert config["optimizer"]["init_args"]["lr"] == 0.01
    assert config["model"]["init_args"]["tuning"]["loss"]["class_path"].endswith("MultiMarginLoss")
    start = "--ckpt_path", tmp_path / "two/model.ckpt"
    longer = *start, "--trainer.max_epochs", 3
    assert "with SGD" in run("fit", *longer, "--data.source", phantoms, "--out", tmp_path / "o")[1]
    three, printed = fit("three", *longer, *optimizer[:4])
    assert three[:2] == two and len(three) == 3 and "no epoch" not in printed
    assert "no epoch was added" in fit("same", *start, "--config", tmp_path / "two/config.yaml")[1]


@pytest.mark.parametrize("kind", ["fesae", "finetune", "stack"])
def test_format_1_opens_with_lightning_and_fit_starts_from_it(kind, run, phantoms, tmp_path):
    file = KEPT / f"format-1-{kind}.ckpt"
    assert slicewise.load(file).seen
    options = "--data.source", phantoms, "--trainer.max_epochs", 1, "--out", tmp_path
    status, printed = run("fit", "--ckpt_path", file, *options)
    assert status == 0, printed


def test_a_checkpoint_is_refused_once_its_extractor_has_changed(fesae_run, phantoms, monkeypatch):
    monkeypatch.setattr(FESAEFeatures, "version", 2)
    for file in (fesae_run / "model.ckpt", KEPT / "format-1-fesae.ckpt"):
        with pytest.raises(SlicewiseError, match="version 1 of FESAEFeatures"):
            slicewise.load(file)
        with pytest.raises(SlicewiseError, match="version 1 of FESAEFeatures"):
            slicewise.features(source=phantoms, checkpoint=file)


def test_no_stale_figure_or_table_stays_and_none_of_the_users_goes(
    run, fesae_run, phantoms, tmp_path
):
    folder = shutil.copytree(fesae_run, tmp_path / "run")
    own = [folder / name for name in ("figures/mine.svg", "figures/training_x.svg", "tables/a.csv")]
    for file in own:
        file.write_text("mine")
    line = "fit", *QUICK, "--data.source", phantoms, "--out", folder, "--overwrite"
    assert (folder / "tables/scores.csv").exists()
    assert run(*line, "--data.test_fraction", 0)[0] == 0
    written = json.loads((folder / "metrics.json").read_text())["exports"]
    assert written == ["tables/without_images.csv"]
    assert set(folder.glob("*/*")) == {*own, folder / written[0]}


def test_a_run_keeps_off_a_users_table_that_has_the_name_of_its_own(run, phantoms, tmp_path):
    (manifest := tmp_path / "tables/scores.csv").parent.mkdir()
    table = pd.read_csv(phantoms)
    table.assign(path=[phantoms.parent / path for path in table["path"]]).to_csv(manifest)
    line, before = ("fit", *QUICK, "--out", tmp_path), contents(tmp_path)
    assert "scores.csv exists" in run(*line, "--data.source", phantoms)[1]
    assert "replace its input" in run(*line, "--data.source", manifest, "--overwrite")[1]
    assert contents(tmp_path) == before
    (tmp_path / "figures").write_text("mine")
    assert "is in the way" in run(*line, "--data.source", phantoms, "--overwrite")[1]
