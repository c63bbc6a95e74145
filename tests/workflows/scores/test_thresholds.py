"""Operating points, from the command line to the checkpoint and back."""

import nibabel
import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import recall_score

import slicewise
from slicewise_core.data.phantoms import draw_subject


def test_the_threshold_comes_from_validation_and_travels_with_the_model(
    scored, run, phantoms, tmp_path
):
    aim = "--operating_point.target", "sensitivity", "--operating_point.level", 0.8
    metrics, printed, out = scored("fit", phantoms, *aim, "--data.val_fraction", 0.3)
    point, model = metrics["operating_point"], ("--ckpt_path", out / "model.ckpt")
    assert "for 80% sensitivity, with 'normal' as negative" in printed
    config = yaml.safe_load((out / "config.yaml").read_text())
    assert config["operating_point"] == {"target": "sensitivity", "level": 0.8}

    assert run("predict", *model, "--data.source", phantoms, "--out", tmp_path / "p.csv")[0] == 0
    table = pd.read_csv(tmp_path / "p.csv").merge(pd.read_csv(out / "split.csv"), on="path")
    val, test = (table[table["split"] == part] for part in ("val", "test"))
    positives = val[val["label"] != "normal"]
    assert positives["flagged"].sum() == np.ceil(0.8 * (len(positives) + 1))
    truth = test["label"] != "normal"
    assert point["sensitivity"] == pytest.approx(recall_score(truth, test["flagged"]))
    assert point["specificity"] == pytest.approx(recall_score(~truth, ~test["flagged"]))
    assert "flagged" in pd.read_csv(tmp_path / "p.subjects.csv")

    tested, _, folder = scored("test", phantoms, *model, out="tested")
    assert tested["operating_point"] == point
    again = "test", *model, "--out", tmp_path / "again"
    assert run(*again, "--config", folder / "config.yaml")[0] == 0
    changed = "--data.source", phantoms, "--operating_point.level", 0.9
    assert "chosen in training" in run(*again, "--overwrite", *changed)[1]


def test_each_fold_has_its_own_threshold(scored, phantoms):
    options = "--data.folds", 2, "--data.val_fraction", 0.3, "--data.negative_class", "stroke"
    metrics, _, out = scored("crossval", phantoms, "--config", "glcm-stacking", *options)
    table, point = pd.read_csv(out / "predictions.csv"), metrics["operating_point"]
    assert point["negative_class"] == "stroke" and len(set(point["thresholds"])) == 2
    limits = np.array(point["thresholds"])[table["fold"]]
    assert list(table["flagged"]) == list(1 - table["p_stroke"] > limits)
    assert point["sensitivity"] == pytest.approx(
        table["flagged"][table["label"] != "stroke"].mean()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--data.negative_class", "healthy"), "'healthy' is not in"),
        (("--operating_point.level", 95), "between 0 and 1"),
        (("--operating_point.level", 0.9, "--data.classes", "[stroke,tumour]"), "negative_class"),
    ],
)
def test_a_bad_aim_is_refused_before_training(options, message, run, phantoms, tmp_path):
    line = "fit", "--config", "fesae", "--data.source", phantoms, "--out", tmp_path / "run"
    status, printed = run(*line, *options)
    assert status == 1 and message in printed and not (tmp_path / "run").exists()


def test_volumes_without_an_id_are_pooled_and_marked_inferred(fesae_run, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    for name in ("normal", "tumour"):
        volume = draw_subject(name, 5, 64, np.random.default_rng(0)).T
        nibabel.save(nibabel.Nifti1Image(volume, np.diag([1.0, 1, 5, 1])), scans / f"{name}.nii")
    table = slicewise.predict(fesae_run / "model.ckpt", scans, out=tmp_path / "p.csv")
    pooled = pd.read_csv(tmp_path / "p.subjects.csv").set_index("subject")
    assert list(pooled.index) == ["normal.nii", "tumour.nii"] and pooled["inferred"].all()
    assert list(pooled["prediction"]) == ["normal", "tumour"]
    np.testing.assert_allclose(table.groupby("path")["weight"].sum(), 1, 1e-5)
