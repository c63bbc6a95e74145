from fractions import Fraction

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.naive_bayes import GaussianNB

from slicewise_core.errors import SlicewiseError
from slicewise_core.estimators.pipeline import fit_steps
from slicewise_core.estimators.storage import dumps, loads


def test_a_class_off_the_list_loads_only_when_named():
    estimator = GaussianNB(var_smoothing=Fraction(1, 3))
    with pytest.raises(SlicewiseError, match=r"uses fractions\.Fraction, which"):
        loads(dumps(estimator))
    assert loads(dumps(estimator), ["fractions.Fraction"]).var_smoothing == Fraction(1, 3)


@pytest.mark.parametrize("length", [0, 10, -10])
def test_a_truncated_head_is_refused(length):
    with pytest.raises(SlicewiseError, match="damaged"):
        loads(dumps(GaussianNB())[:length])


@pytest.mark.parametrize(
    ("field", "value"), [("left_child", 0), ("right_child", 10**6), ("feature", 10)]
)
def test_a_tree_with_a_wrong_index_is_refused(patients, field, value):
    X, y, _ = patients
    pipeline = fit_steps([RandomForestClassifier(2)], X, y, seed=0)
    np.testing.assert_array_equal(loads(dumps(pipeline)).predict(X), pipeline.predict(X))
    pipeline[0].estimators_[1].tree_.__getstate__()["nodes"][field][0] = value
    with pytest.raises(SlicewiseError, match="a tree"):
        loads(dumps(pipeline))
