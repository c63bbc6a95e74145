import numpy as np
import pytest


@pytest.fixture
def patients():
    """Features, labels and groups of 4 classes × 6 patients × 3 slices; 4 of 10 columns matter."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(24), 3)
    y = groups // 6
    X = rng.normal(0, 0.5, (24, 10))[groups] + rng.normal(0, 0.3, (72, 10))
    X[:, :4] += 4 * np.eye(4)[y]
    return X, y, np.char.add("patient-", groups.astype(str))


@pytest.fixture
def lookalikes():
    """Labels that only recognising the patient can predict."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(200), 4)
    return rng.normal(size=(200, 8))[groups] + rng.normal(0, 0.01, (800, 8)), groups % 2, groups
