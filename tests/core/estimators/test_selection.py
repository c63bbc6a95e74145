"""Selectors and projections."""

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.feature_selection import SequentialFeatureSelector, f_classif
from sklearn.linear_model import Ridge
from sklearn.metrics import mutual_info_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import scale

from slicewise_core.estimators.reduction import CappedICA, CappedPCA, ValidatedPCA
from slicewise_core.estimators.selection import (
    CorrelationSelector,
    FilterSelector,
    ValidatedSelector,
    mutual_information,
    ranked_features,
)
from slicewise_core.estimators.sequential import SequentialSelector
from slicewise_core.estimators.validation import JUDGE_PENALTY, grouped_splits


def kept(selector):
    return selector.get_support(indices=True).tolist()


def test_anova_ranks_as_scikit_learn(patients):
    X, y, _ = patients
    assert ranked_features(X, y, "anova").tolist() == np.argsort(-f_classif(X, y)[0]).tolist()


def test_mutual_information_matches_scikit_learn_and_sees_spread():
    y = np.arange(400) % 2
    X = np.random.default_rng(0).normal(size=(400, 3))
    X[:, 1] *= 1 + 5 * y
    X[:, 2] += 0.5 * y
    expected = [mutual_info_score(column.argsort().argsort() // 40, y) for column in X.T]
    np.testing.assert_allclose(mutual_information(X, y), expected)
    assert kept(FilterSelector(1, "mutual_information").fit(X, y)) == [1]
    assert kept(FilterSelector(1, "anova").fit(X, y)) == [2]


def test_correlation_selector_skips_copies_and_noise(patients):
    X, y, _ = patients
    selected = kept(CorrelationSelector().fit(np.hstack([X, -2 * X]), y))
    assert sorted(column % 10 for column in selected) == [0, 1, 2, 3]


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("seed", range(2))
def test_ridge_search_matches_refitting_with_scikit_learn(direction, seed):
    rng = np.random.default_rng(seed)
    y, groups = np.arange(90) // 30, np.arange(90) // 2
    X = scale((rng.normal(size=(90, 7)) + 0.5 * y[:, None]) @ rng.normal(size=(7, 7)))
    ours = SequentialSelector(3, direction, random_state=seed).fit(X, y, groups)
    theirs = SequentialFeatureSelector(
        Ridge(JUDGE_PENALTY),
        n_features_to_select=3,
        direction=direction,
        scoring=lambda fit, X, y: -np.square(fit.predict(X) - y).sum(),
        cv=grouped_splits(y, groups, 3, seed),
    ).fit(X, np.eye(3)[y])
    assert kept(ours) == kept(theirs)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_sequential_search_with_any_classifier_keeps_the_signal(patients, direction):
    selector = SequentialSelector(3, direction, GaussianNB(), n_candidates=6, random_state=0)
    assert set(kept(selector.fit(*patients))) < {0, 1, 2, 3}


def test_validation_picks_the_smallest_size_that_suffices(patients):
    assert kept(ValidatedSelector([1, 4, 8], random_state=0).fit(*patients)) == [0, 1, 2, 3]
    assert ValidatedPCA([1, 3, 500], random_state=0).fit(*patients).n_components_ == 3


@pytest.mark.parametrize("chooser", [ValidatedSelector, ValidatedPCA])
def test_validation_gives_no_credit_for_recognising_patients(lookalikes, chooser):
    fitted = chooser([4, 8], KNeighborsClassifier(1), random_state=0).fit(*lookalikes)
    assert max(fitted.validation_scores_.values()) < 0.65


@pytest.mark.parametrize("size", [4, 0.9])
@pytest.mark.parametrize("whiten", [False, True])
def test_pca_matches_scikit_learn(patients, size, whiten):
    X = patients[0]
    expected = PCA(size, whiten=whiten).fit_transform(X)
    np.testing.assert_allclose(CappedPCA(size, whiten).fit_transform(X), expected, atol=1e-9)


@pytest.mark.parametrize(
    "projection", [CappedPCA(500, whiten=True), CappedICA(500, random_state=0)]
)
def test_projections_stop_at_the_rank_of_the_data(projection):
    rng = np.random.default_rng(0)
    X = (rng.uniform(size=(60, 3)) @ rng.normal(size=(3, 100))).astype(np.float32)
    np.testing.assert_allclose(np.cov(projection.fit_transform(X).T), np.eye(3), atol=1e-6)
    assert not projection.fit_transform(np.ones((5, 4))).any()


def test_ica_unmixes_its_sources():
    rng = np.random.default_rng(0)
    sources = rng.uniform(size=(1000, 3))
    found = CappedICA(random_state=0).fit_transform(sources @ rng.normal(size=(3, 8)))
    assert np.abs(np.corrcoef(sources.T, found.T)[:3, 3:]).max(axis=1).min() > 0.98
