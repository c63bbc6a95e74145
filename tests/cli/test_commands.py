import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image
from sklearn import metrics as oracle

import slicewise
from slicewise.cli.main import COMMANDS
from slicewise.runs.config import load_config
from slicewise_core.data.phantoms import CLASSES, write_phantoms

QUICK = ("--config", "fesae", "--trainer.max_epochs", 1, "--model.hidden_sizes", "[16,8,8]")
PROBABILITIES = [f"p_{name}" for name in CLASSES]


def read_metrics(folder):
    return json.loads((folder / "metrics.json").read_text(encoding="utf-8"))


def test_the_run_folder_is_whole_and_agrees_with_itself(fesae_run, phantoms):
    names = {
        "model.ckpt",
        "model.seen",
        "config.yaml",
        "split.csv",
        "predictions.csv",
        "subjects.csv",
    }
    names |= {"metrics.json", "report.html", "figures", "tables"}
    assert {path.name for path in fesae_run.iterdir()} == names
    exports = {path.relative_to(fesae_run).as_posix() for path in fesae_run.glob("*/*")}
    assert exports == set(read_metrics(fesae_run)["exports"])
    split = pd.read_csv(fesae_run / "split.csv").merge(pd.read_csv(phantoms))
    predictions, metrics = pd.read_csv(fesae_run / "predictions.csv"), read_metrics(fesae_run)
    assert set(split["split"]) == {"train", "val", "test"}
    assert split.groupby("subject")["split"].nunique().max() == 1
    assert list(predictions["path"]) == list(split["path"][split["split"] == "test"])
    pair = predictions["label"], predictions["prediction"]
    assert metrics["accuracy"] == pytest.approx(oracle.accuracy_score(*pair))
    assert metrics["balanced_accuracy"] == pytest.approx(oracle.balanced_accuracy_score(*pair))
    assert metrics["accuracy"] > 0.7
    checkpoint = torch.load(fesae_run / "model.ckpt", weights_only=True)
    assert (checkpoint["format_version"], checkpoint["classes"]) == (3, list(CLASSES))


def test_config_yaml_repeats_the_run(run, fesae_run, tmp_path):
    assert run("fit", "--config", fesae_run / "config.yaml", "--out", tmp_path)[0] == 0
    for name in ("predictions.csv", "split.csv", "config.yaml"):
        assert (tmp_path / name).read_text() == (fesae_run / name).read_text()


def test_predictions_agree_between_fit_the_command_paths_and_arrays(
    run, fesae_run, phantoms, tmp_path
):
    checkpoint, out = fesae_run / "model.ckpt", tmp_path / "all.csv"
    assert (
        run("predict", "--ckpt_path", checkpoint, "--data.source", phantoms, "--out", out)[0] == 0
    )
    expected = pd.read_csv(fesae_run / "predictions.csv")
    files = [phantoms.parent / path for path in expected["path"]]
    model = slicewise.load(checkpoint)
    for table in (
        pd.read_csv(out).set_index("path").loc[expected["path"]],
        model.predict(files),
        model.predict([np.asarray(Image.open(file)) for file in files]),
    ):
        np.testing.assert_allclose(table[PROBABILITIES], expected[PROBABILITIES], atol=1e-4)
    assert len(pd.read_csv(tmp_path / "all.subjects.csv")) == 40


def test_noise_and_a_blank_are_unfamiliar(fesae_run):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64))
    assert slicewise.load(fesae_run / "model.ckpt").predict([noise, 0 * noise])["unfamiliar"].all()
    assert pd.read_csv(fesae_run / "predictions.csv")["unfamiliar"].mean() < 0.3


def test_test_tells_which_slices_were_trained_on(run, fesae_run, phantoms, tmp_path):
    status, printed = run(
        "test",
        "--ckpt_path",
        fesae_run / "model.ckpt",
        "--data.source",
        phantoms,
        "--out",
        tmp_path,
    )
    split, metrics = pd.read_csv(fesae_run / "split.csv"), read_metrics(tmp_path)
    seen = pd.read_csv(tmp_path / "predictions.csv")["seen_in_training"]
    assert status == 0 and f"{seen.sum()} of these 120 slices" in printed
    assert list(seen) == list(split["split"] != "test")
    assert metrics["unseen"]["accuracy"] == read_metrics(fesae_run)["accuracy"]


def test_validate_matches_classes_by_name_and_refuses_an_unknown_one(run, fesae_run, tmp_path):
    scans = write_phantoms(tmp_path / "scans", subjects=3, classes=["tumour", "normal"], seed=5)
    scans.unlink()
    command = "validate", "--ckpt_path", fesae_run / "model.ckpt", "--data.source", scans.parent
    assert run(*command, "--out", tmp_path / "a")[0] == 0
    metrics = read_metrics(tmp_path / "a")
    assert [metrics["per_class"][name]["support"] for name in CLASSES] == [0, 12, 0, 12]
    assert metrics["n_seen_in_training"] == 0
    (scans.parent / "tumour").rename(scans.parent / "glioma")
    status, printed = run(*command, "--out", tmp_path / "b")
    assert status == 1 and "'glioma'" in printed


def test_a_given_validation_part_is_never_trained_on(run, phantoms, tmp_path):
    table = pd.read_csv(phantoms)
    table["path"] = [str(phantoms.parent / path) for path in table["path"]]
    table["split"] = np.where(table["subject"].str[-1] >= "7", "val", "train")
    table.to_csv(tmp_path / "parts.csv", index=False)
    source = "--data.source", tmp_path / "parts.csv"
    printed = run("fit", "--config", "glcm-stacking", *source, "--out", tmp_path / "a")[1]
    run("validate", "--ckpt_path", tmp_path / "a/model.ckpt", *source, "--out", tmp_path / "b")
    fitted, validated = read_metrics(tmp_path / "a"), read_metrics(tmp_path / "b")
    assert "Validation accuracy" in printed
    assert (validated["n_slices"], validated["n_seen_in_training"]) == (36, 0)
    assert validated["log_loss"] == pytest.approx(fitted["validation"]["log_loss"], rel=1e-3)


def test_predict_keeps_good_rows_marks_bad_ones_and_fails(run, fesae_run, phantoms, tmp_path):
    scans = tmp_path / "scans"
    scans.mkdir()
    good = phantoms.parent / "normal" / "normal-000_0.png"
    shutil.copy(good, scans / "=1+1.png")
    (scans / "cut.png").write_bytes(good.read_bytes()[:200])
    out = tmp_path / "out.csv"
    status, printed = run(
        "predict", "--ckpt_path", fesae_run / "model.ckpt", "--data.source", scans, "--out", out
    )
    table = pd.read_csv(out).set_index("path")
    assert status == 1 and "cut.png" in printed
    assert table["prediction"].notna().to_dict() == {"'=1+1.png": True, "cut.png": False}
    assert table["error"].notna().to_dict() == {"'=1+1.png": False, "cut.png": True}


def test_predict_reads_files_as_training_did_unless_told(run, phantoms, tmp_path):
    options = "--data.source", phantoms, "--data.read.channel", "green"
    assert run("fit", *QUICK, *options, "--out", tmp_path)[0] == 0
    grey = np.asarray(Image.open(phantoms.parent / "stroke" / "stroke-000_0.png"))
    Image.fromarray(np.dstack([255 - grey, grey, 0 * grey])).save(tmp_path / "colour.png")
    expected = slicewise.load(tmp_path / "model.ckpt").predict(grey)[PROBABILITIES]
    command = "predict", "--ckpt_path", tmp_path / "model.ckpt", "--out", tmp_path / "p.csv"
    for option, value, same in (("slices", "all", True), ("channel", "red", False)):
        run(
            *command,
            "--overwrite",
            "--data.source",
            tmp_path / "colour.png",
            f"--data.read.{option}",
            value,
        )
        assert (
            np.allclose(pd.read_csv(tmp_path / "p.csv")[PROBABILITIES], expected, atol=1e-5) == same
        )


def test_crossval_obeys_the_fold_column(run, phantoms, tmp_path):
    table = pd.read_csv(phantoms)
    table["fold"] = table["subject"].str[-1].astype(int) % 3
    table["path"] = [str(phantoms.parent / path) for path in table["path"]]
    table.to_csv(tmp_path / "folds.csv", index=False)
    assert (
        run("crossval", *QUICK, "--data.source", tmp_path / "folds.csv", "--out", tmp_path)[0] == 0
    )
    predictions = pd.read_csv(tmp_path / "predictions.csv")
    pd.testing.assert_frame_equal(predictions[list(table)], table)
    by_fold = (predictions["label"] == predictions["prediction"]).groupby(table["fold"]).mean()
    assert [each["accuracy"] for each in read_metrics(tmp_path)["folds"].values()] == list(by_fold)


def test_fit_on_everything_from_earlier_weights(run, fesae_run, tmp_path):
    status, _ = run(
        *("fit", "--config", fesae_run / "config.yaml", "--init_from", fesae_run / "model.ckpt"),
        *("--data.test_fraction", 0, "--model.learning_rate", 1e-9, "--out", tmp_path),
    )
    assert status == 0 and read_metrics(tmp_path)["accuracy"] is None
    assert "test" not in set(pd.read_csv(tmp_path / "split.csv")["split"])
    before, after = (slicewise.load(each / "model.ckpt").recipe for each in (fesae_run, tmp_path))
    for old, new in zip(before.parameters(), after.parameters(), strict=True):
        torch.testing.assert_close(new, old)


def test_a_pair_of_classes_under_the_papers_split(run, phantoms, tmp_path):
    options = "--data.classes", "[normal,stroke]", "--data.grouped", "false"
    assert run("fit", *QUICK, "--data.source", phantoms, *options, "--out", tmp_path)[0] == 0
    assert read_metrics(tmp_path)["classes"] == ["normal", "stroke"]
    assert "random split" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_compare_ranks_on_the_same_folds_and_survives_a_failure(run, phantoms, tmp_path):
    broken = load_config("glcm-stacking")
    broken["model"]["init_args"]["steps"] = [
        {"class_path": "sklearn.svm.SVC", "init_args": {"C": -1}}
    ]
    (tmp_path / "broken.yaml").write_text(yaml.safe_dump(broken))
    out = tmp_path / "board"
    status, printed = run(
        *("compare", tmp_path / "broken.yaml", "fesae", "glcm-stacking", "--out", out),
        *("--data.source", phantoms, "--data.folds", 2, "--trainer.max_epochs", 1),
    )
    board = pd.read_csv(out / "leaderboard.csv")
    assert status == 1 and "broken failed" in printed and (out / "leaderboard.html").exists()
    assert board["recipe"][2] == "broken" and "'C'" in board["error"][2]
    assert list(board["accuracy"][:2]) == pytest.approx(
        sorted(
            (read_metrics(out / name)["accuracy"] for name in ("fesae", "glcm-stacking")),
            reverse=True,
        )
    )
    assert list(board["p_value"].notna()) == [False, True, False]
    assert (out / "fesae/split.csv").read_text() == (out / "glcm-stacking/split.csv").read_text()


def test_features_needs_no_lightning_and_matches_python(phantoms, tmp_path):
    code = (
        "import sys; from slicewise.cli.main import main; "
        "sys.exit(main(sys.argv[1:]) or 'lightning' in sys.modules)"
    )
    out = tmp_path / "features.parquet"
    options = ["--config", "fesae", "--model.extractor.grid", "4", "--data.source", phantoms]
    subprocess.run([sys.executable, "-c", code, "features", *options, "--out", out], check=True)
    expected = slicewise.features("fesae", phantoms, settings={"model.extractor.grid": 4})
    pd.testing.assert_frame_equal(pd.read_parquet(out), expected)
    assert "wavelet_approximation_red_r3c3" in expected
    assert "wavelet_approximation_red_r4c4" not in expected


def test_overrides_reach_into_steps(run, capsys):
    with pytest.raises(SystemExit):
        run("fit", "--config", "radiomics-svm", "--model.steps.SVC.C", "1e-2", "--print_config")
    steps = yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]["steps"]
    assert steps[-1]["init_args"]["C"] == 0.01


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["fitt"], "'fit'"),
        (["fit", "--config", "fesea"], "fesea"),
        (["fit", "--data.source", "{scans}"], "--config fesae"),
        (["fit", "--config", "fesae"], "--data.source"),
        (["fit", "--config", "fesae", "--data.source", "no/such/place"], "no/such/place"),
        (["fit", "--config", "fesae", "--model.alhpa", "1"], "alhpa"),
        (["fit", "--config", "fesae", "--model.alpha", "2"], "alpha"),
        (["fit", "--config", "fesae", "--model.learning_rate", "-1"], "Learning rates"),
        (["fit", "--config", "fesae", "--seed_everything", "-1"], "seed_everything"),
        (["fit", "--config", "fesae", "--ckpt_path", "old.ckpt"], "old.ckpt"),
        (["fit", "--config", "fesae", "--model.extractor.wavelet", "hair"], "hair"),
        (["fit", "--config", "fesae", "--model.extractor.colour_map", "jot"], "jot"),
        (["fit", "--config", "fesae", "--trainer.accelerator", "abacus"], "abacus"),
        (["fit", "--config", "radiomics-svm", "--model.steps.SVM.C", "1"], "SVM"),
        (["fit", "--config", "fesae", "--data.source", "{scans}", "--data.classes", "[x]"], "'x'"),
        (["crossval", "--config", "fesae", "--data.source", "{scans}", "--data.folds", "11"], "11"),
        (["predict", "--ckpt_path", "none.ckpt", "--data.source", "{scans}"], "none.ckpt"),
        (["features", "--config", "xg-ada-rf-cnn", "--data.source", "{scans}"], "--ckpt_path"),
        (["compare", "fesae", "nonesuch", "--data.source", "{scans}"], "nonesuch"),
    ],
)
def test_a_mistake_gets_a_short_error_that_names_it(args, named, run, phantoms, tmp_path):
    status, printed = run(*(each.format(scans=phantoms) for each in args), "--out", tmp_path / "o")
    assert status != 0 and named in printed and len(printed.splitlines()) < 10
    assert not (tmp_path / "o").exists()


def test_every_broken_image_is_named_before_training(run, phantoms, tmp_path):
    scans = shutil.copytree(phantoms.parent, tmp_path / "scans")
    broken = ["normal/normal-000_0.png", "stroke/stroke-001_1.png"]
    for name in broken:
        (scans / name).write_bytes(b"")
    command = "fit", *QUICK, "--data.source", scans, "--out", tmp_path / "run"
    status, printed = run(*command)
    assert status == 1 and all(name in printed for name in broken)
    assert run(*command, "--data.skip_bad", "true")[0] == 0
    assert len(pd.read_csv(tmp_path / "run/split.csv")) == 118


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, run, capsys):
    with pytest.raises(SystemExit) as stop:
        run(command, "--help")
    assert stop.value.code == 0 and f"slicewise {command}" in capsys.readouterr().out


def test_help_imports_nothing_heavy():
    code = "import sys; from slicewise.cli.main import main; main(['--help']); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "crossval" in printed and not {"torch", "numpy", "pandas"} & set(printed.split())


def test_cache_reports_and_clears(run, phantoms, empty_cache, tmp_path):
    run("features", "--config", "fesae", "--data.source", phantoms, "--out", tmp_path / "f.csv")
    assert str(empty_cache) in run("cache")[1] and ": 0.0 MB" not in run("cache")[1]
    assert ": 0.0 MB" in run("cache", "--clear")[1]


@pytest.mark.parametrize(
    ("command", "result"),
    [("audit", "manifest.csv"), ("segment", "tumour/tumour-000_0.png"), ("denoise", "denoise.png")],
)
def test_commands_on_scans_write_once(command, result, run, phantoms, tmp_path):
    line = command, "--data.source", phantoms, "--out", tmp_path
    assert run(*line)[0] == 0 and (tmp_path / result).exists()
    status, printed = run(*line)
    assert status == 1 and "--overwrite" in printed
