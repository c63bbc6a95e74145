import numpy as np
import pandas as pd
import pytest
from scipy.stats import zscore

from slicewise_core.data.covariates import Covariate
from slicewise_core.errors import SlicewiseError


def learn(cells, name="x"):
    return Covariate.learn(pd.DataFrame({"x": cells}), name, np.arange(len(cells)))


def encode(covariate, cells):
    return covariate.encode(pd.DataFrame({"x": cells}))


def test_numbers_are_standardised_by_patient_and_a_gap_is_the_mean():
    table = pd.DataFrame({"x": ["60.5", "60.5", "60.5", "70", "82"]})
    age = Covariate.learn(table, "x", np.array([0, 0, 0, 1, 2]))
    np.testing.assert_allclose(age.encode(table)[2:, 0], zscore([60.5, 70, 82]), 1e-6)
    assert not encode(age, ["n/a"]).any()


@pytest.mark.parametrize(
    ("clean", "saved"),
    [
        (["61.5", "70", "", "55"], [" 61,5", "70.0", "N/A", "55 "]),
        (["f", "m", "", "f"], ["F", " m", "NA", "f "]),
        (["1", "2", "3", ""], ["1.0", "2.0", "3.0", "nan"]),
    ],
)
def test_spellings_do_not_matter(clean, saved):
    assert learn(clean) == learn(saved)
    np.testing.assert_array_equal(encode(learn(clean), saved), encode(learn(clean), clean))
    assert len(np.unique(encode(learn(clean), clean), axis=0)) == len(set(clean))


def test_a_new_category_is_named_and_says_nothing(caplog):
    assert not encode(learn(["ge", "philips"]), ["Siemens"]).any()
    assert "'siemens'" in caplog.text


@pytest.mark.parametrize(
    ("cells", "name", "message"),
    [
        (["1", "2"], "age", r"no covariate 'age'.*\['x'\]"),
        (["61", "70", "90+"], "x", r"numbers, but also '90\+'"),
        (["1,200", "950"], "x", "thousands or decimals"),
        (["", "n/a"], "x", "blank"),
        ([f"id{number}" for number in range(60)], "x", "60 categories"),
    ],
)
def test_unclear_columns_are_refused(cells, name, message):
    with pytest.raises(SlicewiseError, match=message):
        learn(cells, name)
