"""Fitted estimators as bytes, in skops' format: loading runs no code that the file chooses."""

import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import skops.io
from sklearn.base import BaseEstimator
from sklearn.tree import BaseDecisionTree
from skops.io.exceptions import UntrustedTypesFoundException

from slicewise_core.errors import SlicewiseError

_OURS = (
    "boosting.BoostedTrees",
    "kernels.InverseMultiquadricSVC",
    "neighbours.FuzzyKNN",
    "neighbours.RiemannianKNN",
    "patients.PatientLDA",
    "reduction.CappedICA",
    "reduction.CappedPCA",
    "reduction.ValidatedPCA",
    "resampling.Resampled",
    "selection.CorrelationSelector",
    "selection.FilterSelector",
    "selection.FixedSelector",
    "selection.ValidatedSelector",
    "sequential.SequentialSelector",
    "stacking.GroupedStack",
    "voting.WeightedVote",
)
# skops itself allows scikit-learn's public estimators. These are parts that some of them hold.
_PARTS = (
    "numpy.dtype",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.calibration._TemperatureScaling",
    "sklearn.feature_selection._univariate_selection.f_classif",
    "sklearn.metrics._dist_metrics.EuclideanDistance64",
    "sklearn.metrics._dist_metrics.ManhattanDistance64",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.tree._tree.Tree",
    "sklearn.utils._bunch.Bunch",
)
ALLOWED = (*(f"slicewise_core.estimators.{name}" for name in _OURS), *_PARTS)


def dumps(estimator: Any) -> bytes:
    try:
        return skops.io.dumps(estimator, compression=zipfile.ZIP_DEFLATED, compresslevel=1)
    except TypeError as error:
        raise SlicewiseError(f"The head cannot be saved without pickle: {error}") from error


def loads(data: bytes, trusted: Sequence[str] = ()) -> Any:
    """Rebuild an estimator from the classes in `ALLOWED` and the class paths in `trusted`."""
    allowed = [*ALLOWED, *trusted]
    try:
        estimator = skops.io.loads(data, trusted=allowed)
        for tree in _decision_trees(estimator, set()):
            _check_tree(tree)
    except UntrustedTypesFoundException as error:
        unknown = sorted(set(skops.io.get_untrusted_types(data=data)) - set(allowed))
        raise SlicewiseError(
            f"The saved head uses {', '.join(unknown)}, which Slicewise does not load unasked. "
            f"If you trust that code, add --trust {' --trust '.join(unknown)}."
        ) from error
    except ImportError as error:
        raise SlicewiseError(f"The saved head needs a module that is missing: {error}") from error
    except Exception as error:  # Zip, JSON, NumPy and XGBoost each have errors of their own.
        reason = str(error).partition("\n")[0]
        raise SlicewiseError(f"The saved head is damaged ({reason}); fit it again.") from error
    return estimator


def _decision_trees(value: Any, seen: set[int]) -> Iterator[BaseDecisionTree]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, BaseDecisionTree):
        if hasattr(value, "tree_"):
            yield value
        return
    if isinstance(value, BaseEstimator) or hasattr(value, "estimator"):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        for item in value.flat if isinstance(value, np.ndarray) else value:
            yield from _decision_trees(item, seen)


def _check_tree(estimator: BaseDecisionTree) -> None:
    """scikit-learn follows a tree's indices unchecked, so a wrong one would crash or hang it."""
    tree = estimator.tree_
    if not 0 < tree.node_count <= tree.capacity:
        raise ValueError("a tree has the wrong number of nodes")
    forks = np.flatnonzero(tree.children_left != -1)
    children = np.stack([tree.children_left[forks], tree.children_right[forks]])
    features = tree.feature[forks]
    if ((children <= forks) | (children >= tree.node_count)).any():
        raise ValueError("a tree points outside itself")
    if ((features < 0) | (features >= estimator.n_features_in_)).any():
        raise ValueError("a tree reads a feature that does not exist")
