"""The forms of decision trees, forests and boosted trees."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.ensemble import AdaBoostClassifier, ExtraTreesClassifier, RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor

from slicewise_core.estimators.boosting import BoostedTrees
from slicewise_core.estimators.torch_forms.classifiers import to_probabilities
from slicewise_core.estimators.torch_forms.registry import Form, constant, form_of, no_form


class _Tree(NamedTuple):
    """Arrays with a row per node. A leaf's children are -1, and a row goes left up to `limit`."""

    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    limit: np.ndarray
    value: np.ndarray


def _sum_of_trees(trees: Sequence[_Tree]) -> Form:
    """All trees descend together, a level at a time. A leaf is its own child, so it waits."""
    sizes = [len(tree.left) for tree in trees]
    starts = np.cumsum([0, *sizes[:-1]])
    nodes = _Tree(*map(np.concatenate, zip(*trees, strict=True)))
    is_leaf, shift = nodes.left < 0, np.repeat(starts, sizes)
    left, right = (
        torch.from_numpy(np.where(is_leaf, np.arange(len(shift)), child + shift))
        for child in (nodes.left, nodes.right)
    )
    feature = torch.from_numpy(np.where(is_leaf, 0, nodes.feature).astype(np.int64))
    limit, value, roots = constant(nodes.limit), constant(nodes.value), torch.from_numpy(starts)
    depth, level = 0, starts
    while len(level := level[~is_leaf[level]]):
        depth, level = depth + 1, np.concatenate([left.numpy()[level], right.numpy()[level]])

    def predict(rows: Tensor) -> Tensor:
        rows = rows.float().double()  # Both libraries round their input so.
        node = roots.expand(rows.shape[0], -1)
        for _ in range(depth):
            node = left[node].where(rows.gather(1, feature[node]) <= limit[node], right[node])
        return value[node].sum(1)

    return predict


def _from_sklearn(fitted: DecisionTreeClassifier, value: np.ndarray) -> _Tree:
    tree = fitted.tree_
    return _Tree(tree.children_left, tree.children_right, tree.feature, tree.threshold, value)


@form_of(DecisionTreeClassifier, RandomForestClassifier, ExtraTreesClassifier)
def _forest(forest: Any) -> Form:
    trees = getattr(forest, "estimators_", [forest])
    return _sum_of_trees(
        [_from_sklearn(each, each.tree_.value[:, 0] / len(trees)) for each in trees]
    )


@form_of(AdaBoostClassifier)
def _adaboost(boost: AdaBoostClassifier) -> Form:
    if type(boost.estimators_[0]) is not DecisionTreeClassifier:
        raise no_form(boost, "estimator")
    others = len(boost.classes_) - 1
    ballots = np.where(np.eye(others + 1), 1, -1 / others) / others
    shares = boost.estimator_weights_ / boost.estimator_weights_.sum()
    scores = _sum_of_trees(
        [
            _from_sklearn(tree, share * ballots[tree.tree_.value[:, 0].argmax(axis=1)])
            for tree, share in zip(boost.estimators_, shares, strict=False)  # It may stop early.
        ]
    )
    return lambda rows: scores(rows).softmax(1)


@form_of(BoostedTrees)
def _xgboost(boost: BoostedTrees) -> Form:
    booster = json.loads(boost.booster_.save_raw("json"))["learner"]["gradient_booster"]
    if booster["name"] != "gbtree" or "weight_drop" in booster:
        raise no_form(boost, "params")
    origin = np.zeros((1, boost.n_features_in_))
    at_origin = boost.booster_.inplace_predict(origin, predict_type="margin").reshape(1, -1)
    trees, columns = [], np.eye(at_origin.shape[1])
    for tree, column in zip(booster["model"]["trees"], booster["model"]["tree_info"], strict=True):
        # A leaf keeps its value in place of a limit, and a row goes left only below the limit.
        numbers = np.float32(tree["split_conditions"])
        left, right = (np.array(tree[key]) for key in ("left_children", "right_children"))
        limit, value = np.nextafter(numbers, -np.inf), np.outer(numbers, columns[column])
        trees.append(_Tree(left, right, np.array(tree["split_indices"]), limit, value))
    scores = _sum_of_trees(trees)
    base = constant(at_origin) - scores(constant(origin))
    return lambda rows: to_probabilities(scores(rows) + base)
