"""The forms of scalers, projections and selectors."""

from typing import Any

import numpy as np
import torch
from sklearn import decomposition, feature_selection, preprocessing
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.utils import gen_batches

from slicewise_core.estimators import reduction, selection
from slicewise_core.estimators.sequential import SequentialSelector
from slicewise_core.estimators.torch_forms.registry import Form, constant, form_of, no_form

_PROBES_PER_STEP = 512


@form_of(
    preprocessing.StandardScaler,
    preprocessing.RobustScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    transforms=True,
)
def _scaler(scaler: Any) -> Form:
    if getattr(scaler, "clip", False):
        raise no_form(scaler, "clip")
    at_0, at_1 = scaler.transform(np.outer([0.0, 1.0], np.ones(scaler.n_features_in_)))
    slope, offset = constant(at_1 - at_0), constant(at_0)
    return lambda rows: rows * slope + offset


@form_of(
    reduction.CappedPCA,
    reduction.CappedICA,
    reduction.ValidatedPCA,
    decomposition.PCA,
    decomposition.FastICA,
    decomposition.TruncatedSVD,
    LinearDiscriminantAnalysis,
    transforms=True,
)
def _projection(projection: Any) -> Form:
    """Each is affine, so what it makes of the origin and of the unit vectors says all."""
    width = projection.n_features_in_
    units = (
        np.eye(some.stop - some.start, width, some.start)
        for some in gen_batches(width, _PROBES_PER_STEP)
    )
    at_0 = projection.transform(np.zeros((1, width)))
    matrix = constant(np.concatenate([projection.transform(each) for each in units]) - at_0)
    offset = constant(at_0)
    return lambda rows: rows @ matrix + offset


@form_of(
    selection.CorrelationSelector,
    selection.FilterSelector,
    selection.FixedSelector,
    selection.ValidatedSelector,
    SequentialSelector,
    feature_selection.SelectFromModel,
    feature_selection.SelectKBest,
    feature_selection.SelectPercentile,
    feature_selection.VarianceThreshold,
    transforms=True,
)
def _selector(selector: Any) -> Form:
    columns = torch.from_numpy(selector.get_support(indices=True))
    return lambda rows: rows.index_select(1, columns)
