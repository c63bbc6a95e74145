"""Grouped splits, and groups reaching the steps that want them."""

import numpy as np
import pytest
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from slicewise_core.errors import SlicewiseError
from slicewise_core.estimators.accuracy import balanced_accuracy
from slicewise_core.estimators.pipeline import fit_steps
from slicewise_core.estimators.validation import group_codes, grouped_splits


@pytest.mark.parametrize("seed", range(10))
def test_splits_keep_groups_whole_and_every_class_in_training(seed):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(3), rng.integers(2, 9, 3))
    groups = np.repeat(np.arange(len(labels)), rng.integers(1, 5, len(labels)))
    y = labels[groups]
    splits = grouped_splits(y, groups, 5, seed)
    assert sorted(np.concatenate([held for _, held in splits])) == list(range(len(y)))
    for train, held in splits:
        assert not set(groups[train]) & set(groups[held])
        assert set(y[train]) == {0, 1, 2}


def test_a_lone_group_is_split_and_a_lone_row_stays_in_training(caplog):
    y, groups = np.array([0, 0, 0, 1, 1, 2]), np.array([0, 0, 0, 1, 2, 3])
    for train, _ in grouped_splits(y, groups, 3, 0):
        assert set(y[train]) == {0, 1, 2}
    assert "one patient group" in caplog.text


def test_impossible_validation_is_refused():
    with pytest.raises(SlicewiseError, match="two or more"):
        grouped_splits(np.arange(2), np.arange(2), 3, 0)
    with pytest.raises(SlicewiseError, match="at least 2 folds"):
        grouped_splits(np.arange(8) % 2, np.arange(8), 1, 0)
    with pytest.raises(SlicewiseError, match="one per row"):
        group_codes(np.arange(3), 4)


def test_balanced_accuracy_matches_scikit_learn():
    y, predicted = np.random.default_rng(0).choice([0, 2, 3], (2, 50))
    assert balanced_accuracy(y, predicted) == pytest.approx(balanced_accuracy_score(y, predicted))


class Witness(TransformerMixin, BaseEstimator):
    def fit(self, X, y, groups=None):
        self.groups_ = groups
        return self

    def transform(self, X):
        return X


def test_groups_reach_nested_steps_and_the_given_steps_stay_unfitted(patients):
    X, y, groups = patients
    steps = [Witness(), make_pipeline(Witness()), [Witness(), GaussianNB()]]
    fitted = fit_steps(steps, X, y, groups)
    assert all(step.groups_ is groups for step in (fitted[0], fitted[1][0], fitted[2][0]))
    assert fitted.score(X, y) == 1
    assert not hasattr(steps[0], "groups_")


@pytest.mark.parametrize(("own", "expected"), [(None, 7), (3, 3)])
def test_only_an_unset_seed_is_filled_in(patients, own, expected):
    fitted = fit_steps([RandomForestClassifier(2, random_state=own)], *patients, seed=7)
    assert fitted[0].random_state == expected


@pytest.mark.parametrize(("asked", "used"), [(18, 18), (40, 18)])
def test_too_many_neighbours_are_not_lowered_in_silence(patients, asked, used, caplog):
    assert fit_steps([KNeighborsClassifier(asked)], *patients)[0].n_neighbors == used
    assert (f"n_neighbors is {used}, not {asked}" in caplog.text) == (asked != used)
