"""Our own classifiers, against their formulas or their nearest peer."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

from slicewise_core.errors import SlicewiseError
from slicewise_core.estimators.kernels import MAX_ROWS, InverseMultiquadricSVC
from slicewise_core.estimators.neighbours import FuzzyKNN, RiemannianKNN
from slicewise_core.estimators.patients import MAX_FEATURES, PatientLDA


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    return rng.uniform(0.1, 9, (40, 3)), np.arange(40) % 3, rng.uniform(0.1, 9, (10, 3))


def test_riemannian_knn_uses_the_log_ratio(data):
    X, y, new = data
    oracle = KNeighborsClassifier(
        weights="distance", metric=lambda a, b: np.linalg.norm(np.log(a / b))
    )
    ours = RiemannianKNN(weights="distance").fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(new), oracle.fit(X, y).predict_proba(new))


def test_riemannian_knn_takes_values_below_any_it_has_seen(data):
    X, y, new = data
    np.testing.assert_allclose(RiemannianKNN().fit(X - 5, y).predict_proba(new - 99).sum(1), 1)


def test_fuzzy_knn_follows_its_formula(data):
    X, y, new = data
    memberships = 0.51 * np.eye(3)[y]
    for row, distances in enumerate(cdist(X, X)):
        memberships[row] += 0.49 * np.bincount(y[distances.argsort()[1:5]], minlength=3) / 4
    fitted = FuzzyKNN(4, fuzziness=1.5).fit(X, y)
    for found, distances in zip(fitted.predict_proba(new), cdist(new, X), strict=True):
        near = distances.argsort()[:4]
        expected = np.average(memberships[near], axis=0, weights=distances[near] ** -4)
        np.testing.assert_allclose(found, expected)
    np.testing.assert_allclose(fitted.predict_proba(X), memberships, atol=1e-9)


def test_svm_uses_the_inverse_multiquadric_kernel(data):
    X, y, new = data
    oracle = SVC(C=2, kernel=lambda a, b: 1 / np.sqrt(cdist(a, b, "sqeuclidean") + 4)).fit(X, y)
    ours = InverseMultiquadricSVC(C=1, c=4).fit(X, y)
    np.testing.assert_allclose(
        ours.decision_function(new), oracle.decision_function(new), atol=1e-3
    )


def test_svm_refuses_a_kernel_matrix_past_its_limit():
    with pytest.raises(SlicewiseError, match="up to 20,000 rows"):
        InverseMultiquadricSVC().fit(np.zeros((MAX_ROWS + 1, 1)), np.arange(MAX_ROWS + 1) % 2)


def test_patient_lda_nears_plain_lda_with_equal_priors_when_patients_are_many():
    rng = np.random.default_rng(0)
    y = np.repeat([0, 1, 2], [1500, 1000, 500])
    X = (rng.normal(size=(3000, 4)) + 1.5 * np.eye(4)[y]) @ (np.eye(4) + 0.3)
    oracle = LinearDiscriminantAnalysis(priors=[1 / 3] * 3).fit(X, y)
    ours = PatientLDA(random_state=0).fit(X, y)
    assert np.abs(ours.predict_proba(X) - oracle.predict_proba(X)).mean() < 0.01


def test_patient_lda_counts_a_patient_once_however_many_slices(patients):
    X, y, groups = patients
    rows = np.r_[np.arange(72), np.tile([69, 70, 71], 30)]
    fits = [
        PatientLDA(within=0, random_state=0).fit(X[r], y[r], groups[r]) for r in (rows[:72], rows)
    ]
    np.testing.assert_allclose(fits[0].coef_, fits[1].coef_)


def test_patient_lda_stays_unsure_of_patients_it_could_only_memorise():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(80), 4)
    fitted = PatientLDA(random_state=0).fit(rng.normal(size=(80, 200))[groups], groups % 2, groups)
    assert fitted.predict_proba(rng.normal(size=(100, 200))).max(axis=1).mean() < 0.65


def test_patient_lda_refuses_features_past_its_limit():
    with pytest.raises(SlicewiseError, match="CappedPCA"):
        PatientLDA().fit(np.zeros((4, MAX_FEATURES + 1)), np.arange(4) % 2)
