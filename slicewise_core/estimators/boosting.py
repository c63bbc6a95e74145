"""XGBoost as a classifier that trains on a GPU where there is one, and predicts anywhere."""

import functools
import json
import logging
import warnings
from typing import Any, Literal, Self

import numpy as np
import xgboost

from slicewise_core.devices import run_device
from slicewise_core.estimators.base import (
    Classifier,
    EstimatorError,
    check_choice,
    check_new_data,
    check_positive,
    check_training_data,
)

logger = logging.getLogger(__name__)


def _device_of(booster: xgboost.Booster) -> str:
    return json.loads(booster.save_config())["learner"]["generic_param"]["device"]


@functools.cache
def gpu_works() -> bool:
    """Whether XGBoost can train on a GPU. Asked for one that it lacks, it only warns, so try."""
    rows = xgboost.DMatrix(np.eye(2), label=[0, 1])
    with warnings.catch_warnings(action="ignore"):
        try:
            return _device_of(xgboost.train({"device": "cuda"}, rows, 1)).startswith("cuda")
        except xgboost.core.XGBoostError:
            return False


class BoostedTrees(Classifier):
    """XGBoost's gradient-boosted trees, for any labels.

    Args:
        n_estimators: The number of boosting rounds.
        max_depth: The depth of each tree.
        learning_rate: The share of each tree's step that is taken.
        subsample: The share of rows that each tree sees.
        colsample_bytree: The share of features that each tree sees.
        max_bin: The number of values that each feature is reduced to. Fewer train faster.
        device: Where to train. `auto` takes the run's device; `cuda` insists on a GPU.
        params: Any other XGBoost parameters.
        random_state: Seeds the sampling.
    """

    def __init__(
        self,
        n_estimators: int = 200,
        max_depth: int = 4,
        learning_rate: float = 0.15,
        subsample: float = 0.8,
        colsample_bytree: float = 0.5,
        max_bin: int = 64,
        device: Literal["auto", "cpu", "cuda"] = "auto",
        params: dict[str, Any] | None = None,
        random_state: int | None = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.max_depth = max_depth
        self.learning_rate = learning_rate
        self.subsample = subsample
        self.colsample_bytree = colsample_bytree
        self.max_bin = max_bin
        self.device = device
        self.params = params
        self.random_state = random_state

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        check_choice("device", self.device, ("auto", "cpu", "cuda"))
        check_positive(n_estimators=self.n_estimators)
        X, y, self.classes_ = check_training_data(self, X, y)
        settings: dict[str, Any] = {
            "objective": "binary:logistic",
            "max_depth": self.max_depth,
            "learning_rate": self.learning_rate,
            "subsample": self.subsample,
            "colsample_bytree": self.colsample_bytree,
            "max_bin": self.max_bin,
            "device": self._training_device(),
            "seed": self.random_state or 0,
        }
        if len(self.classes_) > 2:
            settings |= {"objective": "multi:softprob", "num_class": len(self.classes_)}
        rows = xgboost.DMatrix(X, label=y)
        self.booster_ = xgboost.train(settings | (self.params or {}), rows, self.n_estimators)
        self.device_ = _device_of(self.booster_)
        # Features arrive in host memory, and the next machine may have no GPU.
        self.booster_.set_param({"device": "cpu"})
        return self

    def _training_device(self) -> str:
        device = run_device()
        if self.device == "cpu" or (self.device == "auto" and device.type != "cuda"):
            return "cpu"
        if gpu_works():
            return f"cuda:{device.index or 0}"  # Plain `cuda` would always be the first GPU.
        if self.device == "cuda":
            raise EstimatorError("XGBoost finds no GPU that it can use; set device to auto or cpu.")
        logger.warning("XGBoost cannot use the GPU, so it trains on the CPU: `slicewise doctor`.")
        return "cpu"

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        X = check_new_data(self, X)
        scores = self.booster_.inplace_predict(X).astype(np.float64)
        if scores.ndim == 1:
            return np.column_stack([1 - scores, scores])
        return scores / scores.sum(axis=1, keepdims=True)

    def __getstate__(self) -> dict[str, Any]:
        """Hold the trees in XGBoost's own format, which names no device."""
        state = dict(super().__getstate__())
        if "booster_" in state:
            state["booster_"] = np.frombuffer(self.booster_.save_raw("ubj"), np.uint8)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "booster_" in state:
            state = state | {"booster_": xgboost.Booster(model_file=bytearray(state["booster_"]))}
        super().__setstate__(state)
