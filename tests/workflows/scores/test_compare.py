"""`compare` on finished runs."""

import json
import shutil

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import slicewise
from slicewise_core.evaluation.metrics import paired_test


def as_released(folder):
    """Take out of a run what 0.1.0 did not write."""
    table = pd.read_csv(folder / "predictions.csv")
    table.drop(columns=["block", "leak_free"]).to_csv(folder / "predictions.csv", index=False)
    metrics = json.loads((folder / "metrics.json").read_text())
    kept = {key: metrics[key] for key in ("classes", "notes", "accuracy")}
    (folder / "metrics.json").write_text(json.dumps(kept))


def test_finished_runs_are_paired_without_a_source(scored, run, listed, tmp_path):
    table = listed[0][listed[0]["label"].isin(["normal", "stroke"])].replace({"stroke": "=1+1"})
    a, _, first = scored("fit", table, out="a")
    b, _, second = scored("fit", table, "--config", "glcm-stacking", out="b")
    tables = [
        pd.read_csv(each / "predictions.csv").replace("'=1+1", "=1+1") for each in (first, second)
    ]
    as_released(second)
    status, printed = run("compare", second, first, "--out", tmp_path / "board")
    assert status == 0 and "AUC" in printed and "b: Made by version 0.1.0" in printed, printed
    board = pd.read_csv(tmp_path / "board/leaderboard.csv").set_index("recipe")
    for name, metrics, rows in zip("ab", (a, b), tables, strict=True):
        area = roc_auc_score(rows["label"] == "normal", rows["p_normal"])
        assert board["roc_auc"][name] == pytest.approx(area)
        assert board["accuracy_low"][name] == pytest.approx(metrics["intervals"]["accuracy"][0])
        assert board["subject_accuracy"][name] == metrics["subjects"]["accuracy"]
    assert board["auc_p_value"].iloc[1] == paired_test(*tables, metric="roc_auc")["p_value"]
    assert 'href="../a/report.html"' in (tmp_path / "board/leaderboard.html").read_text("utf-8")


def test_a_slice_that_leaks_into_one_run_counts_for_none(fesae_run, tmp_path):
    other = shutil.copytree(fesae_run, tmp_path / "other")
    table = pd.read_csv(other / "predictions.csv")
    right = table["label"] == table["prediction"]
    table["leak_free"] = table["subject"] != table["subject"][right].iloc[0]
    table.to_csv(other / "predictions.csv", index=False)
    board = slicewise.compare([fesae_run, other], out=tmp_path / "board")
    assert list(board["accuracy"]) == pytest.approx([right[table["leak_free"]].mean()] * 2)
    assert list(board["as_given_accuracy"]) == pytest.approx([right.mean()] * 2)
    assert "21 of 24 slices" in board.attrs["notes"][0]


def test_what_cannot_be_paired_is_refused(run, fesae_run, tmp_path):
    other, out = shutil.copytree(fesae_run, tmp_path / "other"), ("--out", tmp_path / "board")
    pd.read_csv(other / "predictions.csv")[1:].to_csv(other / "predictions.csv", index=False)
    for second, message in (
        (other, "different slices: 24 and 23"),
        (other / "tables", "is not a finished run"),
        ("fesae", "not both"),
    ):
        status, printed = run("compare", fesae_run, second, *out)
        assert status == 1 and message in printed and not out[1].exists()
