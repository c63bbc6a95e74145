"""Each torch form against its estimator's own predictions."""

import numpy as np
import pytest
import torch
from sklearn import decomposition, ensemble, linear_model, preprocessing
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

from slicewise_core.errors import SlicewiseError
from slicewise_core.estimators.boosting import BoostedTrees
from slicewise_core.estimators.kernels import InverseMultiquadricSVC
from slicewise_core.estimators.patients import PatientLDA
from slicewise_core.estimators.pipeline import fit_steps
from slicewise_core.estimators.reduction import CappedPCA
from slicewise_core.estimators.scores import class_logits
from slicewise_core.estimators.selection import FilterSelector
from slicewise_core.estimators.stacking import GroupedStack
from slicewise_core.estimators.torch_forms import logits_form
from slicewise_core.estimators.voting import WeightedVote
from slicewise_core.onnx_graph import run_onnx, to_onnx

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

SCALER, LOGISTIC = preprocessing.StandardScaler(), linear_model.LogisticRegression()
TREE = DecisionTreeClassifier(max_depth=3)
HEADS = {
    "rbf": [SCALER, SVC(C=10, class_weight="balanced")],
    "rbf, unscaled": [SVC()],
    "poly": [preprocessing.MinMaxScaler(), SVC(kernel="poly", coef0=1)],
    "sigmoid": [preprocessing.RobustScaler(), SVC(kernel="sigmoid")],
    "linear": [[SCALER, CappedPCA(4, whiten=True)], SVC(kernel="linear")],
    "given gamma": [SCALER, SVC(gamma=0.3)],
    "multiquadric": [FilterSelector(3), InverseMultiquadricSVC()],
    "logistic": [decomposition.PCA(3, whiten=True), LOGISTIC],
    "ridge": [SelectKBest(k=4), linear_model.RidgeClassifier()],
    "hinge": [SCALER, "passthrough", linear_model.SGDClassifier()],
    "liblinear": [LinearDiscriminantAnalysis(), LinearSVC()],
    "lda": [LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")],
    "patients": [PatientLDA(n_folds=2)],
    "bayes": [GaussianNB()],
    "perceptron": [SCALER, MLPClassifier((5, 4), max_iter=5)],
    "forest": [ensemble.RandomForestClassifier(5)],
    "adaboost": [ensemble.AdaBoostClassifier(n_estimators=5)],
    "xgboost": [BoostedTrees(5, device="cpu")],
    "vote": [WeightedVote({"a": TREE, "b": [SCALER, SVC()]}, resample=True)],
    "hard vote": [WeightedVote({"a": TREE, "b": GaussianNB()}, "hard")],
    "stack": [GroupedStack({"a": TREE, "b": SVC()}, GaussianNB(), passthrough=True, n_folds=2)],
    "stack of labels": [GroupedStack({"a": GaussianNB()}, LOGISTIC, "labels", n_folds=2)],
}


def table(classes):
    rng = np.random.default_rng(len(classes))
    y = np.resize(classes, 160)
    # Whole numbers, so that rows fall on XGBoost's limits.
    return (5 * rng.normal(size=(160, 6)) + 4 * np.eye(6)[y] + 20).round(), y


@pytest.mark.parametrize("classes", [[0, 1], [0, 1, 2, 3], [1, 3]], ids=str)
@pytest.mark.parametrize("name", HEADS)
def test_a_form_gives_the_estimators_logits(name, classes):
    X, y = table(classes)
    fitted, width = fit_steps(HEADS[name], X[:80], y[:80], seed=0), classes[-1] + 1
    found = logits_form(fitted, width)(torch.from_numpy(X))
    np.testing.assert_allclose(found, class_logits(fitted, X, width), atol=1e-5)


def test_onnx_runtime_has_the_steps_of_the_forms():
    X, y = table([0, 1, 3])
    names = "poly", "sigmoid", "multiquadric", "perceptron", "hard vote", "stack of labels"
    fitted = [fit_steps(HEADS[name], X[:80], y[:80], seed=0) for name in names]
    forms = [logits_form(each, 4) for each in fitted]

    class Heads(torch.nn.Module):
        def forward(self, *rows):
            return torch.stack([each(rows[0]) for each in forms])

    rows = torch.from_numpy(X)
    (found,) = run_onnx(to_onnx(Heads().eval(), {"x": rows[:3]}, ["y"], {}), {"x": rows})
    np.testing.assert_allclose(found, [class_logits(each, X, 4) for each in fitted], atol=1e-5)


class Subclass(GaussianNB):
    pass


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([WeightedVote({"a": TREE, "b": KNeighborsClassifier()})], "KNeighborsClassifier has no"),
        ([preprocessing.MinMaxScaler(clip=True), TREE], "clip=True"),
        ([preprocessing.PowerTransformer(), TREE], "PowerTransformer"),
        ([linear_model.SGDClassifier("log_loss")], "loss='log_loss'"),
        ([Subclass()], "Subclass"),
    ],
)
def test_what_has_no_form_is_named(steps, cause):
    with pytest.raises(SlicewiseError, match=cause):
        logits_form(fit_steps(steps, *table([0, 1])), 2)
