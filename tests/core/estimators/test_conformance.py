"""Every estimator obeys scikit-learn's rules, and copes with very little data."""

import numpy as np
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import check_estimator

from slicewise_core.estimators.boosting import BoostedTrees
from slicewise_core.estimators.kernels import InverseMultiquadricSVC
from slicewise_core.estimators.neighbours import FuzzyKNN, RiemannianKNN
from slicewise_core.estimators.patients import PatientLDA
from slicewise_core.estimators.pipeline import fit_estimator
from slicewise_core.estimators.reduction import CappedICA, CappedPCA, ValidatedPCA
from slicewise_core.estimators.resampling import Resampled
from slicewise_core.estimators.selection import (
    CorrelationSelector,
    FilterSelector,
    FixedSelector,
    ValidatedSelector,
)
from slicewise_core.estimators.sequential import SequentialSelector
from slicewise_core.estimators.stacking import GroupedStack
from slicewise_core.estimators.storage import dumps, loads
from slicewise_core.estimators.voting import WeightedVote

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

TREE = DecisionTreeClassifier(max_depth=4)
ESTIMATORS = [
    BoostedTrees(n_estimators=8),
    CappedICA(max_iter=20),
    CappedPCA(),
    CorrelationSelector(),
    FilterSelector(2, "mutual_information"),
    FixedSelector([1]),
    FuzzyKNN(),
    GroupedStack({"tree": TREE}, TREE, n_folds=2),
    InverseMultiquadricSVC(),
    PatientLDA(n_folds=2),
    Resampled(RidgeClassifier()),
    RiemannianKNN(),
    SequentialSelector(2, "backward"),
    ValidatedPCA([2], TREE, n_folds=2),
    ValidatedSelector([2], GaussianNB(), n_folds=2),
    WeightedVote({"tree": TREE}),
]
each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda e: type(e).__name__)


def outputs(fitted, X):
    methods = ("transform", "predict_proba", "decision_function")
    return next(getattr(fitted, name)(X) for name in methods if hasattr(fitted, name))


@each_estimator
def test_passes_scikit_learns_checks(estimator):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert len(results) > 30
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


@each_estimator
@pytest.mark.parametrize("groups", ["aabbccdd", "aaaabbbb", "aaaaaaaa"])
def test_fits_few_patients_with_a_constant_feature_and_is_stored(estimator, groups):
    X = np.random.default_rng(0).normal(size=(8, 20))
    X[:, 3] = 1
    fitted = fit_estimator(estimator, X, np.arange(8) // 4, np.array(list(groups)), seed=0)
    assert np.isfinite(outputs(fitted, X)).all()
    np.testing.assert_array_equal(outputs(loads(dumps(fitted)), X), outputs(fitted, X))
