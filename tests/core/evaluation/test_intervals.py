import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation import intervals
from slicewise_core.evaluation.intervals import bootstrap_intervals, paired_test


def interval_of_mean(values, groups):
    def mean(weights):
        return {"mean": weights @ values / weights.sum(axis=-1)}

    return bootstrap_intervals(mean, mean(np.ones(len(values))), groups, seed=0)["mean"]


def predictions(correct, groups, labels="a"):
    table = pd.DataFrame({"group": groups, "label": labels, "slice": 0})
    other = table.label.map({"a": "b", "b": "a"})
    return table.assign(path=table.index.map(str), prediction=table.label.where(correct, other))


def test_the_interval_matches_scipy():
    values = np.random.default_rng(0).exponential(size=200)
    expected = stats.bootstrap((values,), np.mean, method="percentile", rng=0).confidence_interval
    assert interval_of_mean(values, np.arange(200)) == pytest.approx(expected, abs=0.02)


def test_more_slices_of_the_same_groups_do_not_narrow_the_interval():
    values, groups = np.random.default_rng(0).normal(size=50), np.arange(50)
    repeated = interval_of_mean(values.repeat(16), groups.repeat(16))
    assert repeated == pytest.approx(interval_of_mean(values, groups))


def test_chunking_changes_nothing(monkeypatch):
    values, groups = np.random.default_rng(0).normal(size=50), np.arange(50)
    whole = interval_of_mean(values, groups)
    monkeypatch.setattr(intervals, "_WEIGHTS_PER_CHUNK", 50 * 300)
    assert interval_of_mean(values, groups) == pytest.approx(whole)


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
    assert (result["difference"], result["interval"], result["p_value"]) == (0, [0, 0], 1)
    with pytest.raises(SlicewiseError, match="same slices"):
        paired_test(table, table[1:])
    with pytest.raises(SlicewiseError, match="balanced_accuracy"):
        paired_test(table, table, metric="f1")
