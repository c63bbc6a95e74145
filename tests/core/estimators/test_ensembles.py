"""The vote, the stack, resampling and XGBoost."""

import numpy as np
import pytest
import torch
import xgboost
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import AdaBoostClassifier, StackingClassifier
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.metrics import log_loss
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier

from slicewise_core.devices import running_on
from slicewise_core.errors import SlicewiseError
from slicewise_core.estimators import boosting
from slicewise_core.estimators.boosting import BoostedTrees
from slicewise_core.estimators.resampling import Resampled, balanced_rows
from slicewise_core.estimators.stacking import GroupedStack
from slicewise_core.estimators.validation import grouped_splits
from slicewise_core.estimators.voting import WeightedVote

NEAREST = {"nearest": KNeighborsClassifier(1)}


def test_vote_weighs_by_skill_and_bystanders_do_not_vote(patients):
    X, y, groups = patients
    members = {"bayes": GaussianNB(), "guess": DummyClassifier()}
    vote = WeightedVote(members, bystanders={"sgd": SGDClassifier()}, random_state=0)
    each = vote.fit(X, y, groups).member_probabilities(X)
    assert list(each) == ["bayes", "guess", "sgd"]
    assert vote.weights_ == pytest.approx({"bayes": 1, "guess": 0}, abs=1e-3)
    expected = sum(weight * each[name] for name, weight in vote.weights_.items())
    np.testing.assert_allclose(vote.predict_proba(X), expected)


def test_hard_vote_adds_up_the_weights_of_each_prediction(lookalikes):
    X, _, groups = lookalikes
    members = NEAREST | {"bayes": GaussianNB(), "linear": LogisticRegression()}
    vote = WeightedVote(members, "hard", random_state=0).fit(X, X[:, 0] > 0, groups)
    expected = sum(vote.weights_[name] * fit.predict(-X) for name, fit in vote.estimators_.items())
    np.testing.assert_allclose(vote.predict_proba(-X)[:, 1], expected)


def test_vote_gives_no_credit_for_recognising_patients(lookalikes):
    X, y, groups = lookalikes
    vote = WeightedVote(NEAREST, resample=True, random_state=0)
    assert vote.fit(X, y).validation_scores_["nearest"] > 0.9
    assert vote.fit(X, y, groups).validation_scores_["nearest"] < 0.7


def test_vote_sharpens_adaboosts_flat_probabilities(patients):
    X, y, groups = patients
    vote = WeightedVote({"ada": AdaBoostClassifier(n_estimators=20)}, random_state=0)
    vote.fit(X, y, groups)
    flat = log_loss(y, vote.estimators_["ada"].predict_proba(X))
    assert log_loss(y, vote.predict_proba(X)) < flat / 2


def test_resampling_evens_the_classes_and_loses_no_row():
    y = np.repeat([0, 1, 2], [10, 3, 1])
    rows = balanced_rows(y, 0)
    assert np.bincount(y[rows]).tolist() == [10, 10, 10]
    assert set(rows) == set(range(14))


def test_repeated_rows_do_not_leak_into_inner_validation():
    X, y = np.random.default_rng(0).normal(size=(600, 8)), np.arange(600) < 100
    outer = Resampled(WeightedVote(NEAREST), random_state=0).fit(X, y)
    assert outer.estimator_.validation_scores_["nearest"] < 0.65


@pytest.mark.parametrize("passthrough", [False, True])
@pytest.mark.parametrize(
    ("inputs", "method"), [("probabilities", "predict_proba"), ("labels", "predict")]
)
def test_stack_matches_scikit_learn_on_the_same_folds(patients, inputs, method, passthrough):
    X, y, _ = patients
    X, groups = X[:, 3:], np.arange(72) // 3
    members, meta = NEAREST | {"bayes": GaussianNB()}, LogisticRegression()
    ours = GroupedStack(members, meta, inputs, passthrough, 3, random_state=0).fit(X, y, groups)
    theirs = StackingClassifier(
        list(members.items()),
        meta,
        cv=grouped_splits(y, groups, 3, 0),
        stack_method=method,
        passthrough=passthrough,
    ).fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)
    bayes = theirs.named_estimators_["bayes"].predict_proba(X)
    np.testing.assert_allclose(ours.member_probabilities(X)["bayes"], bayes)


def test_stack_of_labels_is_not_swayed_by_rows_sorted_by_class():
    y = np.repeat([0, 1], 300)
    X = np.random.default_rng(0).normal(2.5 * y)[:, None]
    meta = KNeighborsClassifier(algorithm="brute")
    stack = GroupedStack({"bayes": GaussianNB()}, meta, "labels", random_state=0)
    assert stack.fit(X, y).score(X, y) > 0.85


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (WeightedVote({}), "one or more names"),
        (WeightedVote(NEAREST, "loud"), "soft, hard"),
        (WeightedVote(NEAREST, bystanders=NEAREST), "nearest is both"),
        (GroupedStack(NEAREST, GaussianNB(), "scores"), "probabilities, labels"),
        (BoostedTrees(n_estimators=0), "above 0"),
    ],
)
def test_bad_settings_are_named(patients, estimator, message):
    with pytest.raises(SlicewiseError, match=message):
        estimator.fit(*patients[:2])


@pytest.mark.parametrize("labels", [[0, 3], [0, 2, 5, 6]])
def test_boosting_matches_xgboost_though_labels_are_missing(patients, labels):
    X, y, _ = patients
    y = y % len(labels)
    ours = BoostedTrees(5, device="cpu").fit(X, np.take(labels, y))
    settings = {name: value for name, value in ours.get_params().items() if name != "params"}
    theirs = xgboost.XGBClassifier(**settings).fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)
    assert set(ours.predict(X)) == set(labels)


def test_boosting_takes_the_gpu_where_there_is_one(patients):
    has_gpu = torch.cuda.is_available() and xgboost.build_info()["USE_CUDA"]
    fitted = BoostedTrees(2).fit(*patients[:2])
    assert fitted.device_.startswith("cuda" if has_gpu else "cpu")
    assert '"device":"cpu"' in fitted.booster_.save_config()


def test_boosting_refuses_to_fall_back_from_a_gpu_that_was_asked_for(patients, monkeypatch):
    monkeypatch.setattr(boosting, "gpu_works", lambda: False)
    with pytest.raises(SlicewiseError, match="no GPU"):
        BoostedTrees(device="cuda").fit(*patients[:2])


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_boosting_trains_on_the_runs_device(device, patients, monkeypatch):
    asked, train = [], xgboost.train

    def on_the_cpu(settings, *rest):
        asked.append(settings["device"])
        return train(settings | {"device": "cpu"}, *rest)

    monkeypatch.setattr(boosting, "gpu_works", lambda: True)
    monkeypatch.setattr(xgboost, "train", on_the_cpu)
    with running_on(torch.device(device)):
        BoostedTrees(2).fit(*patients[:2])
    assert asked == [device]
