"""The forms of estimators that hold others."""

from functools import reduce

import torch
from sklearn.pipeline import Pipeline
from torch import Tensor

from slicewise_core.estimators.resampling import Resampled
from slicewise_core.estimators.stacking import GroupedStack
from slicewise_core.estimators.torch_forms.registry import (
    Form,
    constant,
    form,
    form_of,
    logits_form,
    one_hot_of_largest,
    probabilities_form,
)
from slicewise_core.estimators.voting import WeightedVote


def _chain(pipeline: Pipeline, transforms: bool) -> Form:
    *earlier, last = (step for _, step in pipeline.steps if step not in (None, "passthrough"))
    steps = [*(form(step, transforms=True) for step in earlier), form(last, transforms)]
    return lambda rows: reduce(lambda values, step: step(values), steps, rows)


@form_of(Pipeline)
def _pipeline(pipeline: Pipeline) -> Form:
    return _chain(pipeline, transforms=False)


@form_of(Pipeline, transforms=True)
def _pipeline_of_transformers(pipeline: Pipeline) -> Form:
    return _chain(pipeline, transforms=True)


@form_of(Resampled)
def _resampled(resampled: Resampled) -> Form:
    return form(resampled.estimator_)


@form_of(WeightedVote)
def _vote(vote: WeightedVote) -> Form:
    n_classes, weights = len(vote.classes_), constant(list(vote.weights_.values()))
    voters = [
        (logits_form(vote.estimators_[name], n_classes), constant(vote.sharpness_[name]))
        for name in vote.weights_
    ]

    def predict(rows: Tensor) -> Tensor:
        ballots = [(sharpness * logits(rows)).softmax(1) for logits, sharpness in voters]
        if vote.voting == "hard":
            ballots = [one_hot_of_largest(each, n_classes) for each in ballots]
        return (torch.stack(ballots, -1) * weights).sum(-1)

    return predict


@form_of(GroupedStack)
def _stack(stack: GroupedStack) -> Form:
    n_classes = len(stack.classes_)
    members = [probabilities_form(each, n_classes) for each in stack.estimators_.values()]
    meta = probabilities_form(stack.meta_, n_classes)

    def predict(rows: Tensor) -> Tensor:
        columns = [member(rows) for member in members]
        if stack.inputs == "labels":
            columns = [column.argmax(1, keepdim=True).double() for column in columns]
        return meta(torch.cat([*columns, rows] if stack.passthrough else columns, 1))

    return predict
