"""Finding an estimator's form, and the forms of what `estimators.scores` computes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from slicewise_core.errors import SlicewiseError
from slicewise_core.estimators.pipeline import Estimator
from slicewise_core.estimators.scores import FLOOR

# Maps (B, F) rows as `transform` does, or else `predict_proba`, or else `decision_function`.
Form = Callable[[Tensor], Tensor]
Maker = Callable[[Any], Form]

# By exact class, since a subclass may compute something else.
_MAKERS: dict[tuple[type, bool], Maker] = {}


def form_of(*classes: type, transforms: bool = False) -> Callable[[Maker], Maker]:
    """Register the function that makes the form of these classifiers, or transformers."""

    def register(maker: Maker) -> Maker:
        _MAKERS.update({(cls, transforms): maker for cls in classes})
        return maker

    return register


def form(estimator: Estimator, transforms: bool = False) -> Form:
    """Return the form of a fitted classifier, or transformer, or refuse it by name."""
    if (key := (type(estimator), transforms)) not in _MAKERS:
        raise no_form(estimator)
    return _MAKERS[key](estimator)


def no_form(estimator: Estimator, setting: str = "") -> SlicewiseError:
    """The refusal of an estimator, or of one of its settings."""
    detail = f" with {setting}={getattr(estimator, setting)!r}" if setting else ""
    return SlicewiseError(f"{type(estimator).__name__}{detail} has no ONNX form")


def constant(values: ArrayLike) -> Tensor:
    """A float64 copy. Python's own numbers would enter the graph as float32."""
    return torch.from_numpy(np.array(values, np.float64, order="C"))


def one_hot_of_largest(scores: Tensor, n_classes: int) -> Tensor:
    return (scores.argmax(1, keepdim=True) == torch.arange(n_classes)).double()


def logits_form(classifier: Estimator, n_classes: int) -> Form:
    """Return `class_logits` of a fitted classifier, as a function of (B, F) float64 rows.

    Args:
        classifier: Fitted on labels from 0 up.
        n_classes: The number of columns.
    """
    own, widen = form(classifier), _widening(classifier, n_classes, -np.inf)
    if hasattr(classifier, "predict_proba"):
        floor = constant(FLOOR)
        return lambda rows: widen((own(rows) + floor).log())
    if len(classifier.classes_) == 2:
        halves = constant([-0.5, 0.5])
        return lambda rows: widen(own(rows) * halves)
    return lambda rows: widen(own(rows))


def probabilities_form(classifier: Estimator, n_classes: int) -> Form:
    """Do as `logits_form` for `class_probabilities`."""
    if not hasattr(classifier, "predict_proba"):
        logits = logits_form(classifier, n_classes)
        return lambda rows: logits(rows).softmax(1)
    own, widen = form(classifier), _widening(classifier, n_classes, 0)
    return lambda rows: widen(own(rows))


def _widening(classifier: Estimator, n_classes: int, unseen: float) -> Form:
    """Give a column of `unseen` to each class that the classifier never saw."""
    if len(classifier.classes_) == n_classes:
        return lambda scores: scores
    seen = torch.from_numpy(np.isin(np.arange(n_classes), classifier.classes_))
    columns, filler = (seen.cumsum(0) - 1).clamp(min=0), constant(unseen)
    return lambda scores: scores.index_select(1, columns).where(seen, filler)
