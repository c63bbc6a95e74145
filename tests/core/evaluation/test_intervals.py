import numpy as np
import pandas as pd
import pytest
from scipy import stats

from scripts.check_intervals import POPULATIONS, measure
from slicewise_core.evaluation import intervals
from slicewise_core.evaluation.intervals import Rate, bootstrap_estimates, estimate
from slicewise_core.evaluation.metrics import evaluate


def limits(labels, predicted):
    table = pd.DataFrame({"label": list(labels), "prediction": list(predicted)})
    p_a = np.where(table.prediction == "a", 0.9, 0.1)
    return evaluate(table.assign(group=table.index, p_a=p_a, p_b=1 - p_a), ["a", "b"])["intervals"]


@pytest.mark.parametrize(("hits", "tries"), [(6, 6), (0, 3), (1, 2), (17, 20), (900, 1000)])
@pytest.mark.parametrize("slices", [1, 16])
def test_groups_that_err_as_one_get_the_exact_binomial_interval(hits, tries, slices):
    rate = Rate.of(slices * (np.arange(tries) < hits), np.full(tries, slices))
    assert estimate([rate]).interval == pytest.approx(stats.binomtest(hits, tries).proportion_ci())


def test_six_of_six_is_no_certainty():
    found = limits("aaabbb", "aaabbb")
    assert found["accuracy"] == pytest.approx([0.541, 1], abs=0.001)
    assert found["balanced_accuracy"][0] < 0.55 and found["roc_auc"][0] < 0.55


def test_a_rare_class_that_was_never_found_keeps_balanced_accuracy_down():
    low, high = limits("a" * 97 + "bbb", "a" * 100)["balanced_accuracy"]
    assert high == pytest.approx((1 + stats.binomtest(0, 3).proportion_ci().high) / 2)
    assert low < 0.5


@pytest.mark.parametrize(
    "name",
    ["Very unequal groups that err as one", "Perfect but for one patient in ten", "A rare class"],
)
def test_intervals_hold_the_truth_with_ten_groups(name):
    population = POPULATIONS[name]
    results = measure(population, 10, 250, population.truth(10_000))
    assert len(results) == 9
    assert {score: share for score, (share, _) in results.items() if share < 0.93} == {}


def test_intervals_are_not_needlessly_wide_on_a_large_set():
    population = POPULATIONS["One slice each"]
    results = measure(population, 2000, 200, population.truth(50_000))
    assert max(width for _, width in results.values()) < 1.25


def interval_of_mean(values, groups):
    def mean(weights):
        return {"mean": weights @ values / weights.sum(axis=-1)}

    return bootstrap_estimates(mean, {"mean": values.mean()}, groups, seed=0)["mean"].interval


def test_the_bootstrap_matches_scipy():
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
