import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn import metrics as sk

from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.metrics import evaluate
from slicewise_core.evaluation.operating_point import (
    choose_operating_point,
    find_negative_class,
    flag,
)

CLASSES = ["glioma", "normal", "stroke"]


def scored(seed, groups=200, slices=1, bias=0):
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(groups), slices)
    logits = rng.normal(size=(len(group), 3)) + 1.5 * np.eye(3)[group % 3] + [0, bias, 0]
    return pd.DataFrame(softmax(logits, axis=1), columns=[f"p_{name}" for name in CLASSES]).assign(
        label=np.array(CLASSES)[group % 3],
        prediction=np.array(CLASSES)[logits.argmax(axis=1)],
        group=[f"{seed}-{number}" for number in group],
    )


@pytest.mark.parametrize("target", ["specificity", "sensitivity"])
def test_the_level_is_reached_on_new_slices_on_average(target):
    new = scored(999, 6000)
    side = (new.label != "normal") == (target == "sensitivity")
    reached = []
    for seed in range(60):
        point = choose_operating_point(
            scored(seed, 90), CLASSES, "normal", target=target, level=0.9
        )
        reached.append((flag(new[side], CLASSES, point) == (target == "sensitivity")).mean())
    assert 0.89 < np.mean(reached) < 0.93


def test_scores_at_the_threshold_match_scikit_learn():
    point = json.loads(json.dumps(choose_operating_point(scored(0), CLASSES, "normal")))
    test = scored(1)
    found = evaluate(test, CLASSES, operating_point=point)["operating_point"]
    actual, called = test.label != "normal", 1 - test.p_normal > point["slices"]["threshold"]
    precision, recall, *_ = sk.precision_recall_fscore_support(actual, called)
    scores = [found[name] for name in ("npv", "ppv", "specificity", "sensitivity")]
    assert scores == pytest.approx([*precision, *recall])
    exact = stats.binomtest((actual & called).sum(), actual.sum()).proportion_ci()
    assert found["intervals"]["sensitivity"] == pytest.approx(exact)
    assert (found["n_validation_groups"], found["n_negative"], found["level"]) == (67, 67, 0.95)


def test_each_fold_and_its_subjects_use_their_own_threshold():
    biases = {"0": -3, "1": 3}
    points = {
        name: choose_operating_point(scored(5, 600, 4, bias), CLASSES, "normal")
        for name, bias in biases.items()
    }
    test = pd.concat(scored(int(n), 600, 4, bias).assign(fold=n) for n, bias in biases.items())
    metrics = evaluate(test, CLASSES, operating_point=points)
    by_slice, by_subject = metrics["operating_point"], metrics["subjects"]["operating_point"]
    assert [by_slice["specificity"], by_subject["specificity"]] == pytest.approx(
        [0.95] * 2, abs=0.03
    )
    assert by_subject["sensitivity"] > by_slice["sensitivity"] > 0.5
    assert "operating_point" not in evaluate(test, CLASSES, operating_point=points | {"1": None})


@pytest.mark.parametrize("target", ["specificity", "sensitivity"])
def test_tied_scores_still_hold_the_level(target):
    table = scored(0).assign(p_glioma=0.25, p_normal=0.5, p_stroke=0.25)
    point = choose_operating_point(table, CLASSES, "normal", target=target)
    assert evaluate(table, CLASSES, operating_point=point)["operating_point"][target] == 1


def test_no_point_without_both_sides_and_bad_settings_are_refused():
    table = scored(0)
    assert choose_operating_point(table.query("label != 'normal'"), CLASSES, "normal") is None
    assert choose_operating_point(table[:0], CLASSES, "normal") is None
    with pytest.raises(SlicewiseError, match="'healthy' is not in"):
        choose_operating_point(table, CLASSES, "healthy")
    with pytest.raises(SlicewiseError, match="between 0 and 1"):
        choose_operating_point(table, CLASSES, "normal", level=95)


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["glioma", "no_tumor"], "no_tumor"),
        (["MildDemented", "NonDemented"], "NonDemented"),
        (["AD", "CN", "MCI"], "CN"),
        (["Healthy Controls", "Stroke"], "Healthy Controls"),
        (["no", "yes"], "no"),
        (["abnormal", "normal"], "normal"),
        (["0", "1", "2"], None),
        (["benign", "malignant"], None),
        (["control", "normal", "stroke"], None),
    ],
)
def test_a_usual_name_marks_the_negative_class(classes, expected):
    assert find_negative_class(classes) == expected
