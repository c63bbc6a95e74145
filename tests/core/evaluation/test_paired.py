import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.metrics import accuracy_score, balanced_accuracy_score, roc_auc_score

from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.metrics import paired_test


def predictions(correct, groups, labels="a"):
    table = pd.DataFrame({"group": groups, "label": labels, "slice": 0})
    other = table.label.map({"a": "b", "b": "a"})
    return table.assign(path=table.index.map(str), prediction=table.label.where(correct, other))


def ranked(scores, positive, groups):
    table = predictions(positive == (scores > 0), groups, np.where(positive, "b", "a"))
    return table.assign(p_a=expit(-scores), p_b=expit(scores))


def test_with_single_slices_the_paired_test_is_mcnemars():
    a, b = np.random.default_rng(0).random((2, 200)) < [[0.85], [0.75]]
    groups = np.arange(200)
    result = paired_test(predictions(a, groups), predictions(b, groups).sample(frac=1))
    exact = stats.binomtest((a & ~b).sum(), (a != b).sum()).pvalue
    assert result["p_value"] == pytest.approx(exact, abs=0.01)
    assert result["difference"] == pytest.approx(a.mean() - b.mean())
    expected = stats.bootstrap((1.0 * a - b,), np.mean, method="percentile", rng=0)
    assert result["interval"] == pytest.approx(expected.confidence_interval, abs=0.015)


@pytest.mark.parametrize(
    ("metric", "oracle"),
    [("accuracy", accuracy_score), ("balanced_accuracy", balanced_accuracy_score)],
)
def test_the_paired_test_matches_swapping_whole_groups_in_every_way(metric, oracle):
    rng = np.random.default_rng(1)
    groups = np.repeat(np.arange(6), [9, 3, 5, 8, 2, 6])
    labels = np.where(groups < 4, "a", "b")
    a, b = (predictions(rng.random(33) < share, groups, labels) for share in (0.8, 0.55))

    def difference(swaps):
        swapped = (swaps >> groups) & 1
        first = np.where(swapped, b.prediction, a.prediction)
        second = np.where(swapped, a.prediction, b.prediction)
        return oracle(labels, first) - oracle(labels, second)

    differences = np.array([difference(swaps) for swaps in range(2**6)])
    result = paired_test(a, b, metric=metric)
    assert result["difference"] == pytest.approx(differences[0])
    exact = np.mean(np.abs(differences) >= abs(differences[0]) - 1e-12)
    assert result["p_value"] == pytest.approx(exact, abs=0.015)


def test_one_group_proves_nothing():
    groups = np.zeros(50)
    result = paired_test(predictions(groups == 0, groups), predictions(groups == 1, groups))
    assert (result["difference"], result["interval"], result["p_value"]) == (1, None, 1)


def test_a_model_ties_with_itself_and_needs_the_same_slices():
    table = predictions(np.arange(20) % 3 > 0, np.arange(20))
    result = paired_test(table, table)
    assert (result["difference"], result["p_value"]) == (0, 1)
    assert result["interval"][0] < -0.1 and result["interval"][1] > 0.1  # 20 ties prove little
    with pytest.raises(SlicewiseError, match="same slices"):
        paired_test(table, table[1:])
    with pytest.raises(SlicewiseError, match="balanced_accuracy"):
        paired_test(table, table, metric="f1")


@pytest.mark.parametrize("size", [150, 600])
def test_with_single_slices_the_test_of_auc_is_delongs(size):
    rng = np.random.default_rng(0)
    positive = rng.random(size) < 0.4
    a, b = rng.normal(size=size) + rng.normal(0, 0.6, (2, size)) + np.outer([1.2, 1.0], positive)
    wins = 1.0 * (a[positive, None] > a[~positive]) - (b[positive, None] > b[~positive])
    error = np.hypot(stats.sem(wins.mean(axis=0)), stats.sem(wins.mean(axis=1)))
    tables = [ranked(scores, positive, np.arange(size)) for scores in (a, b)]
    result = paired_test(tables[0], tables[1].astype(str).sample(frac=1), metric="roc_auc")
    difference = roc_auc_score(positive, a) - roc_auc_score(positive, b)
    assert result["difference"] == pytest.approx(difference)
    assert result["p_value"] == pytest.approx(2 * stats.norm.sf(abs(difference) / error), abs=0.02)
    assert 1 < np.ptp(result["interval"]) / (2 * 1.96 * error) < 1.3


def test_equal_models_are_seldom_told_apart_by_auc_though_slices_come_in_groups():
    rng, groups, alarms = np.random.default_rng(0), np.arange(120) // 8, 0
    positive = groups % 3 == 0
    for _ in range(100):
        a, b = rng.normal(size=(2, 15))[:, groups] + rng.normal(0, 0.3, (2, 120)) + positive
        tables = [ranked(scores, positive, groups) for scores in (a, b)]
        alarms += paired_test(*tables, metric="roc_auc")["p_value"] < 0.05
    assert alarms <= 8


def test_one_class_has_no_auc_to_test():
    table = ranked(np.ones(5), np.ones(5, bool), np.arange(5))
    assert paired_test(table, table, metric="roc_auc")["p_value"] is None
