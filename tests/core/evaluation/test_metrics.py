import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as sk
from sklearn.dummy import DummyClassifier

from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.metrics import OVERALL, evaluate, pool_subjects
from slicewise_core.evaluation.outcomes import Outcomes
from slicewise_core.evaluation.ranking import FALSE_ALARMS, roc_curve

CLASSES = ["AD", "MCI", "NC"]
COLUMNS = [f"p_{name}" for name in CLASSES]


def scored(seed=0, groups=40, slices=3):
    """Unbalanced classes, and few enough distinct probabilities that many tie."""
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(groups), slices)
    labels = rng.choice(3, groups, p=[0.2, 0.3, 0.5])[group]
    logits = rng.integers(3, size=(len(group), 3)) + 1.3 * np.eye(3)[labels]
    return pd.DataFrame(softmax(logits, axis=1).round(12), columns=COLUMNS).assign(
        label=np.array(CLASSES)[labels],
        prediction=np.array(CLASSES)[logits.argmax(axis=1)],
        group=[f"g{number}" for number in group],
        subject="",
    )


def overall_by_scikit_learn(labels, predicted, probabilities):
    return {
        "accuracy": sk.accuracy_score(labels, predicted),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, predicted),
        "error_rate": sk.zero_one_loss(labels, predicted),
        "macro_f1": sk.f1_score(labels, predicted, average="macro"),
        "roc_auc": sk.roc_auc_score(labels, probabilities, multi_class="ovr"),
        "log_loss": sk.log_loss(labels, probabilities),
    }


def assert_holds(actual, expected):
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_scores_match_scikit_learn(seed):
    table = scored(seed)
    metrics = evaluate(table, CLASSES)
    assert_holds(metrics, overall_by_scikit_learn(table.label, table.prediction, table[COLUMNS]))
    assert metrics["confusion"] == sk.confusion_matrix(table.label, table.prediction).tolist()
    assert (metrics["n_slices"], metrics["n_groups"]) == (120, 40)
    for name in CLASSES:
        actual, called = table.label == name, table.prediction == name
        expected = {
            "precision": sk.precision_score(actual, called),
            "recall": sk.recall_score(actual, called),
            "specificity": sk.recall_score(~actual, ~called),
            "f1": sk.f1_score(actual, called),
            "f_beta": sk.fbeta_score(actual, called, beta=2),
            "accuracy": sk.accuracy_score(actual, called),
            "roc_auc": sk.roc_auc_score(actual, table[f"p_{name}"]),
            "log_loss": sk.log_loss(actual, table[f"p_{name}"]),
            "support": actual.sum(),
        }
        assert_holds(metrics["per_class"][name], expected)
    pair = table[table.label != "MCI"]
    area = sk.roc_auc_score(pair.label == "AD", pair.p_AD - pair.p_NC)
    assert_holds(metrics["pairwise_auc"]["AD"], {"NC": area})
    assert_holds(metrics["pairwise_auc"]["NC"], {"AD": area})


def test_majority_matches_a_dummy_classifier():
    table = scored()
    dummy = DummyClassifier(strategy="prior").fit(table, table.label)
    majority = evaluate(table, CLASSES)["majority"]
    guesses = dummy.predict(table), dummy.predict_proba(table)
    assert_holds(majority, overall_by_scikit_learn(table.label, *guesses))
    assert majority["class"] == table.label.mode()[0]


def test_every_score_lies_in_its_interval_and_the_seed_fixes_them():
    table = scored()
    metrics = evaluate(table, CLASSES)
    assert metrics == evaluate(table, CLASSES) != evaluate(table, CLASSES, seed=1)
    limits = metrics["intervals"]
    checks = [(metrics[name], limits[name]) for name in OVERALL]
    for section in ("per_class", "pairwise_auc"):
        for name, scores in metrics[section].items():
            checks += [(v, limits[section][name][k]) for k, v in scores.items() if k != "support"]
    assert all(low <= value <= high and low < high for value, (low, high) in checks)


def test_an_absent_class_is_undefined_and_not_averaged():
    table = scored().query("label != 'AD'")
    metrics = json.loads(json.dumps(evaluate(table, CLASSES), allow_nan=False))
    absent = metrics["per_class"]["AD"]
    assert (absent["recall"], absent["f1"], absent["roc_auc"]) == (None, None, None)
    assert metrics["pairwise_auc"]["AD"] == {"MCI": None, "NC": None}
    assert metrics["intervals"]["per_class"]["AD"]["recall"] is None
    recall = sk.recall_score(table.label, table.prediction, labels=CLASSES[1:], average="macro")
    assert metrics["balanced_accuracy"] == pytest.approx(recall)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [1, 3])
def test_one_group_has_no_interval(rows):
    metrics = evaluate(scored()[:rows], CLASSES)
    json.dumps(metrics, allow_nan=False)
    assert metrics["roc_auc"] is None
    assert all(metrics["intervals"][name] is None for name in OVERALL)


def test_a_class_in_one_group_says_next_to_nothing():
    table = scored()
    table.loc[table.label == "AD", ["group", "prediction"]] = "one", "AD"
    limits = evaluate(table, CLASSES)["intervals"]["per_class"]
    assert limits["AD"]["recall"] == pytest.approx([0.025, 1])


def test_intervals_take_blocks_as_the_independent_units():
    table = scored().assign(block=np.arange(120) // 12)
    metrics = evaluate(table, CLASSES)
    assert metrics["intervals"] == evaluate(table.assign(group=table.block), CLASSES)["intervals"]
    assert (metrics["n_groups"], metrics["n_blocks"], metrics["subjects"]["n_blocks"]) == (
        40,
        10,
        10,
    )


def test_auc_over_folds_does_not_mix_their_scales():
    positive = np.tile([0, 1], 40)
    folds = np.repeat([0, 1], 40)
    p_b = expit(positive + np.random.default_rng(0).normal(size=80) + 6 * folds - 3)
    table = pd.DataFrame({"p_a": 1 - p_b, "p_b": p_b, "fold": folds, "prediction": "a"})
    table = table.assign(label=np.where(positive, "b", "a"), group=range(80), subject=range(80))
    within = np.mean([sk.roc_auc_score(positive[folds == n], p_b[folds == n]) for n in (0, 1)])
    assert within > sk.roc_auc_score(positive, p_b) + 0.1
    metrics = evaluate(table, ["a", "b"])
    areas = [metrics["roc_auc"], metrics["pairwise_auc"]["a"]["b"], metrics["subjects"]["roc_auc"]]
    assert areas == pytest.approx([within] * 3)
    curve = roc_curve(Outcomes.from_table(table, ["a", "b"]), 1)
    assert np.trapezoid(curve, FALSE_ALARMS) == pytest.approx(within, abs=0.005)
    assert evaluate(table.assign(fold=positive), ["a", "b"])["roc_auc"] is None


@pytest.mark.parametrize("mixed", ["most", "the rare class"])
def test_an_unrepresentative_remainder_of_subjects_is_not_scored(mixed):
    table = scored(groups=22).assign(label="MCI", subject=lambda table: table.group)
    n_mixed = 21 if mixed == "most" else 2
    table.loc[np.arange(n_mixed) * 3, "label"] = "AD"
    subjects = evaluate(table, CLASSES)["subjects"]
    assert [subjects[name] for name in OVERALL] == [None] * len(OVERALL)
    assert (subjects["n_subjects"], subjects["n_left_out"]) == (22 - n_mixed, n_mixed)
    assert f"no score by subject: {n_mixed} of 22 subjects" in subjects["note"]


def test_the_prediction_column_counts_even_where_it_is_not_the_likeliest():
    table = scored(groups=10, slices=1).assign(label="AD", p_AD=0.0, p_MCI=0.0, p_NC=1.0)
    metrics = evaluate(table.assign(prediction=["AD"] * 9 + ["NC"]), CLASSES)
    assert metrics["accuracy"] == 0.9
    assert metrics["log_loss"] == pytest.approx(
        sk.log_loss(table.label, table[COLUMNS], labels=CLASSES)
    )


def test_folds_are_scored_apart_in_natural_order():
    table = scored().assign(fold=np.repeat(["10", "2"], 60))
    folds = evaluate(table, CLASSES)["folds"]
    assert list(folds) == ["2", "10"]
    for name, part in table.groupby("fold"):
        expected = overall_by_scikit_learn(part.label, part.prediction, part[COLUMNS])
        assert_holds(folds[name], expected | {"n_slices": 60, "n_groups": 20})


def test_subjects_pool_means_and_leave_out_varying_labels():
    table = scored()
    table["subject"] = table.group.where(table.index < 60, "")
    table.loc[0:1, "label"] = ["AD", "MCI"]
    kept = table[3:].groupby("group")
    means = kept[COLUMNS].mean()
    expected = overall_by_scikit_learn(kept.label.first(), means.idxmax(axis=1).str[2:], means)
    counts = {"n_subjects": 39, "n_left_out": 1, "n_inferred": 20}
    assert_holds(evaluate(table, CLASSES)["subjects"], expected | counts)
    assert "leaves out 1 of 40 groups" in evaluate(table, CLASSES)["subjects"]["note"]


def test_a_subject_with_any_lesion_slice_has_that_lesion():
    table = scored(groups=3).assign(label=["NC", "AD", "NC", *["NC"] * 3, "MCI", "NC", "NC"])
    assert pool_subjects(table, CLASSES, "NC").label.tolist() == ["AD", "NC", "MCI"]
    subjects = evaluate(table, CLASSES)["subjects"]
    assert (subjects["n_subjects"], subjects["n_left_out"], subjects["note"]) == (3, 0, None)


def test_subjects_that_share_a_group_are_resampled_together():
    table = scored()
    subjects = evaluate(table.assign(subject=table.group, group="one"), CLASSES)["subjects"]
    assert (subjects["n_subjects"], subjects["n_groups"]) == (40, 1)


def test_nothing_to_pool():
    assert "subjects" not in evaluate(scored(slices=1), CLASSES)
    subjects = evaluate(scored().assign(label=CLASSES * 40), CLASSES)["subjects"]
    assert (subjects["n_subjects"], subjects["n_left_out"], subjects["accuracy"]) == (0, 40, None)


def test_pooling_without_labels_skips_unknown_subjects():
    table = pd.DataFrame(
        {"subject": ["s", "", "s", "t"], "p_a": [0.9, 0.5, 0.3, 0.2], "p_b": [0.1, 0.5, 0.7, 0.8]},
        index=[7, 7, 2, 0],
    )
    pooled = pool_subjects(table, ["a", "b"])
    assert pooled[["subject", "slices", "prediction"]].to_numpy().tolist() == [
        ["s", 2, "a"],
        ["t", 1, "b"],
    ]
    assert pooled.p_a.tolist() == pytest.approx([0.6, 0.2])
    assert pool_subjects(table.assign(subject=""), ["a", "b"]).empty


def test_a_group_named_like_a_subject_stays_apart():
    table = scored(groups=2).assign(subject=["g1"] * 3 + [""] * 3, fold=list("001111"))
    pooled = pool_subjects(table, CLASSES)
    assert pooled.inferred.tolist() == [False, True]
    assert pooled.fold.tolist() == ["", "1"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda table: table.assign(label="stroke"), "label 'stroke' is not one of"),
        (lambda table: table.assign(p_AD=np.nan), "not numbers"),
        (lambda table: table.drop(columns="p_NC"), "p_NC"),
        (lambda table: table[:0], "no predictions"),
    ],
)
def test_bad_tables_are_refused(spoil, message):
    with pytest.raises(SlicewiseError, match=message):
        evaluate(spoil(scored()), CLASSES)
