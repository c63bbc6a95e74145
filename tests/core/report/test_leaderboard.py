import re

import numpy as np
import pandas as pd
import pytest

from slicewise_core.report.leaderboard import leaderboard_scores, write_leaderboard


def row(recipe, accuracy=np.nan, margin=0.02, p_value=np.nan, error=""):
    scores = {
        f"{metric}{end}": accuracy + sign * margin
        for metric in ("accuracy", "balanced_accuracy")
        for end, sign in [("", 0), ("_low", -1), ("_high", 1)]
    }
    speed = np.nan if error else 1500.0
    timings = {"fit_seconds": speed, "slices_per_second": speed}
    return {
        "recipe": recipe,
        **scores,
        "accuracy": accuracy,
        "p_value": p_value,
        "error": error,
    } | timings


def page_of(rows, folder):
    write_leaderboard(folder / "board.html", pd.DataFrame(rows), ["Five folds."])
    return (folder / "board.html").read_text(encoding="utf-8")


def test_recipes_link_to_their_reports_and_failures_are_explained(tmp_path):
    rows = [
        row("best", 0.95),
        row("javascript:<b> #1", 0.94, p_value=0.4),
        row("weak", 0.6, p_value=0.0001),
        row("broken", error="No <masks>."),
    ]
    page = page_of(rows, tmp_path)
    assert re.findall('href="(.*?)/report.html"', page) == [
        "best",
        "javascript%3A%3Cb%3E%20%231",
        "weak",
    ]
    verdicts = re.findall(r'verdict">\s*([\w ]+)', page)
    assert verdicts == ["Leader", "Too close to call", "Behind"]
    for text in ["93.0–97.0%", "Five folds.", "No &lt;masks&gt;.", "javascript:&lt;b&gt;"]:
        assert text in page


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "only", [row("one", error="Oops"), row("one", 1.0, margin=0), row("one", 0.5, margin=np.nan)]
)
def test_boards_with_nothing_to_compare(only, tmp_path):
    page = page_of([only], tmp_path)
    assert ">one<" in page
    assert not re.search(r"\b(nan|None)\b", page)


def test_auc_and_subjects_are_shown_and_runs_may_lie_elsewhere(tmp_path):
    def run(name, accuracy, auc, p_value):
        intervals = {"roc_auc": [auc - 0.1, auc + 0.05], "accuracy": [0.5, 0.99]}
        scores = {"accuracy": accuracy, "roc_auc": auc, "intervals": intervals}
        metrics = scores | {"subjects": scores | {"accuracy": accuracy + 0.011}}
        extra = {"auc_p_value": p_value, "folder": tmp_path / "runs" / name}
        return row(name, accuracy, p_value=p_value) | leaderboard_scores(metrics) | extra

    page = page_of([run("a", 0.9, 0.85, np.nan), run("b", 0.8, 0.93, 0.01)], tmp_path / "board")
    assert re.findall(r'verdict">\s*([\w ]+)', page) == ["Leader", "Leader", "Behind", "Ahead"]
    assert "0.830–0.980" in page and "81.1%" in page.split("By subject")[1]
    assert 'href="../runs/b/report.html"' in page
