"""A scikit-learn pipeline as a recipe's head."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from datamodules import SliceDataModule
from datamodules.loaders import FeatureBatch
from lightning_modules.finetune import Tuning
from lightning_modules.frozen import FeatureHead
from lightning_modules.recipe import Recipe, Train
from slicewise_core import distributed
from slicewise_core.errors import SlicewiseError
from slicewise_core.estimators.pipeline import fit_steps
from slicewise_core.estimators.scores import class_logits
from slicewise_core.features.base import Extractor


class EstimatorHead(FeatureHead):
    """A scikit-learn pipeline on an extractor's features.

    Args:
        extractor: What turns slices into features.
        steps: Transformers, then a classifier. A step whose `fit` takes `groups` gets the patients.
        refit: Once calibrated, fit again with the validation part, unless the source names one.
        tuning: How the extractor is trained first, if it is trainable.
    """

    def __init__(
        self, extractor: Extractor, steps: list[Any], refit: bool = True, tuning: Tuning = Tuning()
    ) -> None:
        super().__init__(extractor, tuning)
        if not steps or not hasattr(steps[-1], "predict"):
            raise ValueError("The last of the steps must be a classifier.")
        self.steps, self.refit = steps, refit
        self.pipeline: Any = None
        self._saved: Tensor | None = None
        self.anchor = nn.Parameter(torch.zeros(()))  # DDP refuses a module without parameters.

    def learn(self, data: SliceDataModule, train: Train) -> None:
        super().learn(data, train)
        if self.refit and len(data.split.val) and not data.validation_is_given:
            train(self, data.with_validation_in_training())
            self.refitted = True

    def start_from(self, earlier: Recipe) -> None:
        if not any(True for _ in self.extractor.parameters()):
            raise SlicewiseError("This recipe has no network, so it cannot start from weights.")
        super().start_from(earlier)

    def configure_optimizers(self) -> None:
        return None

    def training_step(self, batch: FeatureBatch) -> None:
        self.pipeline, self._saved = distributed.on_rank_zero(lambda: self._fit(batch)), None

    def _fit(self, batch: FeatureBatch) -> Any:
        labels, groups = batch.labels.cpu().numpy(), batch.groups.cpu().numpy()
        try:
            return fit_steps(self.steps, _table(batch.features), labels, groups, self.seed)
        except ValueError as error:  # scikit-learn checks its settings only now.
            raise SlicewiseError(f"The head cannot be fitted: {error}") from error

    def validation_step(self, batch: FeatureBatch) -> None:
        """There are no epochs to follow; `learn` scores the validation part."""

    def scores(self, features: Tensor) -> Tensor:
        logits = class_logits(self.pipeline, _table(features), len(self.classes))
        return torch.from_numpy(logits).to(features)

    def member_probabilities(self, features: Tensor) -> dict[str, Tensor]:
        *transformers, last = (step for _, step in self.pipeline.steps)
        if not hasattr(last, "member_probabilities"):
            return {}
        table = self.pipeline[:-1].transform(_table(features)) if transformers else _table(features)
        return {
            name: torch.from_numpy(values)
            for name, values in last.member_probabilities(table).items()
        }

    def get_extra_state(self) -> dict[str, Any]:
        if self._saved is None and self.pipeline is not None:
            from slicewise_core.estimators.storage import dumps

            self._saved = torch.frombuffer(bytearray(dumps(self.pipeline)), dtype=torch.uint8)
        return super().get_extra_state() | {"pipeline": self._saved}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        from slicewise_core.estimators.storage import loads

        super().set_extra_state(state)
        self._saved = saved = state["pipeline"]
        self.pipeline = None if saved is None else loads(saved.numpy().tobytes(), self.trusted)


def _table(features: Tensor) -> np.ndarray:
    return features.detach().cpu().double().numpy()
