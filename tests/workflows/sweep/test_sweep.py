import json
from types import SimpleNamespace

import nibabel
import numpy as np
import optuna
import pandas as pd
import pytest
import torch
import yaml

import slicewise
from lightning_modules.stages import Stage
from slicewise.cli.main import main
from slicewise.runs.trainers import Trainers
from slicewise.workflows.sweep.trials import Pruning
from slicewise_core.data.phantoms import draw_subject

SMALL_FESAE = {"model": {"hidden_sizes": [16], "pretrain_epochs": 0, "softmax_epochs": 0}}
SMALL_CNN = {
    "class_path": "slicewise_core.features.network.SmallCNN",
    "init_args": {"size": 32, "channels": [4, 8]},
}
LINEAR = {
    "model": {
        "class_path": "lightning_modules.EstimatorHead",
        "init_args": {
            "extractor": SMALL_CNN,
            "tuning": {"epochs": 1, "augmentation": 0, "flip": False},
            "steps": [{"class_path": "sklearn.linear_model.LogisticRegression"}],
        },
    }
}


def write_sweep(folder, parameters, config=("fesae", SMALL_FESAE), **more):
    path = folder / "search.yaml"
    path.write_text(yaml.safe_dump({"config": list(config), "parameters": parameters} | more))
    return path


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".db")
    return {path: path.read_bytes() for path in files}


@pytest.fixture
def lessons(monkeypatch):
    """For each model that is trained, its seed and the files in each part."""
    seen, fit = [], Trainers.fit

    def watched(self, recipe, data, *rest, **options):
        files = data.slices.table["file"]
        parts = {name: set(files[getattr(data.split, name)]) for name in ("train", "val", "test")}
        seen.append(SimpleNamespace(seed=data.seed, read=data.read, **parts))
        return fit(self, recipe, data, *rest, **options)

    monkeypatch.setattr(Trainers, "fit", watched)
    return seen


def test_a_sweep_from_the_command_line(tmp_path, phantoms, lessons, capsys):
    out = tmp_path / "out"
    command = ["sweep", "fesae", "--data.source", str(phantoms), "--out", str(out)]
    command += ["--trainer.max_epochs", "1", "--model.hidden_sizes=[16,8,4]", "--model.alpha", "1."]
    assert main([*command, "--trials", "2"]) == 0
    assert "best.yaml" in capsys.readouterr().out
    first = pd.read_csv(out / "trials.csv")
    assert (len(first), len(lessons), "model.alpha" in first) == (2, 3, False)
    assert all(vars(lesson) == vars(lessons[0]) for lesson in lessons)
    assert [len(lessons[0].val), len(lessons[0].test)] == [24, 24]

    best = yaml.safe_load((out / "best.yaml").read_text())
    model = best["model"]["init_args"]
    assert (model["alpha"], model["hidden_sizes"]) == (1, [16, 8, 4])
    assert model["pretrain_epochs"][0] == first["model.pretrain_epochs.0"][0]
    metrics = json.loads((out / "best/metrics.json").read_text())
    assert metrics["validation"]["log_loss"] == pytest.approx(first["log_loss"][0])
    assert (out / "report.html").read_text().count("data:image/svg+xml") == 6
    assert main(["fit", "--config", str(out / "best.yaml"), "--out", str(tmp_path / "fit")]) == 0
    repeated = (tmp_path / "fit/predictions.csv").read_text()
    assert repeated == (out / "best/predictions.csv").read_text()

    # Once more, it trains nothing; with a larger budget, it keeps the earlier trials.
    before = snapshot(out)
    assert main([*command, "--trials", "2", "--resume"]) == 0
    assert (snapshot(out), len(lessons)) == (before, 4)
    assert main([*command, "--trials", "3"]) == 0
    assert set(pd.read_csv(out / "trials.csv")["seconds"]) > set(first["seconds"])

    fewer, rows = tmp_path / "fewer.csv", pd.read_csv(phantoms).iloc[1:]
    rows.assign(path=f"{phantoms.parent}/" + rows["path"]).to_csv(fewer, index=False)
    before = snapshot(out)
    for change, part in [
        (["--data.source", str(fewer)], "content of the data"),
        (["--trainer.max_epochs", "2"], "trainer"),
        (["--model.batch_size", "8"], "model"),
        (["--model.penalties.sparsity", "1"], "search"),
        (["--seed_everything", "1"], "seed"),
        (["--storage", f"sqlite:///{tmp_path / 'other.db'}"], "kind of storage"),
    ]:
        assert main([*command, *change]) == 1
        assert f"the {part} differs" in capsys.readouterr().err
    assert snapshot(out) == before
    assert main([*command, "--trials", "1", "--seed_everything", "1", "--overwrite"]) == 0
    assert pd.read_csv(out / "trials.csv")["trial"].tolist() == [0]
    assert yaml.safe_load((out / "best/config.yaml").read_text())["seed_everything"] == 1


def test_the_split_holds_whatever_the_seed_and_the_reader(tmp_path, lessons):
    rng = np.random.default_rng(0)
    for label in ("normal", "tumour"):
        (tmp_path / "scans" / label).mkdir(parents=True)
        for number in range(6):
            volume = nibabel.Nifti1Image(draw_subject(label, 4, 48, rng).T, np.eye(4))
            nibabel.save(volume, tmp_path / "scans" / label / f"{number}.nii")
    parameters = {
        "seed_everything": {"values": [1, 2]},
        "data.read.slices": {"values": ["1", "2:"]},
    }
    search = write_sweep(tmp_path, parameters, method="grid")
    options = {"source": tmp_path / "scans", "settings": {"trainer.max_epochs": 1}}
    result = slicewise.sweep(search, out=tmp_path / "out", trials=99, **options)
    assert result.trials["state"].tolist() == ["complete"] * 4
    assert len({(lesson.seed, lesson.read) for lesson in lessons}) == 4
    assert result.metrics["validation"]["log_loss"] == pytest.approx(result.trials["log_loss"][0])

    assert main(["fit", "-c", str(tmp_path / "out/best.yaml"), "--out", str(tmp_path / "a")]) == 0
    options["settings"] |= {"data.val_fraction": 0.2}
    slicewise.fit(["fesae", SMALL_FESAE], out=tmp_path / "plain", **options)
    plain = lessons[-1]
    assert plain.test
    assert not plain.test & (plain.train | plain.val)
    for lesson in lessons:
        assert (lesson.train, lesson.val, lesson.test) == (plain.train, plain.val, plain.test)


def test_trials_share_a_trained_extractor_and_outlive_a_failure(tmp_path, phantoms, monkeypatch):
    fitted = []
    monkeypatch.setattr(Stage, "begin", lambda stage, _: fitted.append(stage.name))
    parameters = {"model.steps.LogisticRegression.C": {"values": ["=<b>$", 0.1, 10, 1000]}}
    search = write_sweep(tmp_path, parameters, [LINEAR], method="grid", metric="log_loss")
    result = slicewise.sweep(search, phantoms, out=tmp_path / "out")
    assert result.trials["state"].tolist() == ["complete"] * 3 + ["failed"]
    assert result.trials["log_loss"].dropna().is_monotonic_increasing
    assert fitted == ["network", *["fit"] * 4, "network", "fit"]
    assert result.trials["trial"][0] > 0  # So the winner's score came from the shared network.
    assert result.metrics["validation"]["log_loss"] == pytest.approx(result.trials["log_loss"][0])
    assert "'=<b>$" in (tmp_path / "out/trials.csv").read_text()
    page = (tmp_path / "out/report.html").read_text()
    assert "=&lt;b&gt;$" in page
    assert "=<b>" not in page


def test_hopeless_trials_are_pruned_in_the_last_stage(tmp_path, phantoms):
    rates = {"model.learning_rate": {"values": [0.02, 0.03, 0.04, 1e-9, 2e-9, 0.05]}}
    search = write_sweep(tmp_path, rates, method="grid", metric="validation/log_loss")
    settings = {"model.softmax_epochs": 2, "model.finetune_epochs": 5}
    trials = slicewise.sweep(search, phantoms, out=tmp_path / "out", settings=settings).trials
    late = trials[(trials["trial"] >= 3) & (trials["model.learning_rate"] < 1e-6)]
    assert set(late["state"]) == {"pruned"}
    assert trials["model.learning_rate"][0] > 0.01


def test_pruning_reports_each_tenth_of_the_last_stage_once():
    study = optuna.create_study(pruner=optuna.pruners.NopPruner())
    plan = {"first": Stage(None, "first", 3), "last": Stage(None, "last", 20)}
    pruning = Pruning(study.ask(), "balanced_accuracy")
    for first_epoch, stage in zip((0, 3), plan.values(), strict=True):
        progress = SimpleNamespace(first_epoch=first_epoch)
        recipe = SimpleNamespace(plan=plan, stage=stage, progress=progress)
        for epoch in range(stage.epochs):
            metrics = {"val_accuracy": torch.tensor(epoch + 1.0)}
            trainer = SimpleNamespace(current_epoch=first_epoch + epoch, callback_metrics=metrics)
            pruning.on_train_epoch_end(trainer, recipe)
    assert study.trials[0].intermediate_values == {tenth: 2 * tenth for tenth in range(1, 10)}


@pytest.mark.parametrize(
    ("key", "options", "message"),
    [
        ("model.alhpa", [], "names no setting"),
        ("model.penalties.l3", [], "names no setting"),
        ("model.hidden_sizes.4", [], "there is no '4'"),
        ("model.alpha", ["--data.val_fraction", "0"], "there is none"),
        ("model.alpha", ["--trials", "0"], "at least 1"),
        ("model.alpha", ["--storag", "sqlite://me:sesame@/x"], "--storag"),
    ],
)
def test_bad_input_is_refused_before_any_trial(tmp_path, phantoms, capsys, key, options, message):
    search, out = write_sweep(tmp_path, {key: {"values": [1]}}), tmp_path / "out"
    assert main(["sweep", str(search), f"--data.source={phantoms}", f"--out={out}", *options])
    error = capsys.readouterr().err
    assert message in error
    assert "sesame" not in error
    assert not out.exists()


def test_other_files_are_kept_and_a_sweep_with_no_winner_says_why(tmp_path, phantoms):
    search = write_sweep(tmp_path, {"model.batch_size": {"values": [0]}})
    (tmp_path / "best.yaml").write_text("mine")
    with pytest.raises(slicewise.SlicewiseError, match="already exists"):
        slicewise.sweep(search, phantoms, out=tmp_path)
    with pytest.raises(slicewise.SlicewiseError, match="replace its input"):
        slicewise.sweep(search, tmp_path / "best.yaml", out=tmp_path, overwrite=True)
    assert (tmp_path / "best.yaml").read_text() == "mine"
    with pytest.raises(slicewise.SlicewiseError, match=r"No trial finished.*must be positive"):
        slicewise.sweep(search, phantoms, out=tmp_path / "out", trials=2)
    assert pd.read_csv(tmp_path / "out/trials.csv")["state"].tolist() == ["failed"] * 2
