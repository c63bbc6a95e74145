"""A scikit-learn pipeline as a recipe's head."""

import logging
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from datamodules.parts import Examples, SlicePart, TrainingData
from lightning_modules.frozen import FeatureHead
from lightning_modules.network import Tuning
from lightning_modules.recipe import Recipe
from lightning_modules.stages import FitStage, Stage
from slicewise_core import distributed
from slicewise_core.devices import running_on
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.base import Extractor
from slicewise_core.features.network import Network
from slicewise_core.nn.pooling import Choice

logger = logging.getLogger(__name__)

_MOST_VALUES = 2**27  # 1 GiB in float64, of which scikit-learn makes several copies.
_INNER_FOLDS = 5


class EstimatorHead(FeatureHead):
    """A scikit-learn pipeline on an extractor's features.

    Args:
        extractor: What turns slices into features.
        steps: Transformers, then a classifier. A step whose `fit` takes `groups` gets the patients.
        refit: Once calibrated, fit again with the validation part, unless the source names one.
        tuning: How the extractor is trained first, if it is trainable.
        pooling: How a subject's slices become a verdict; `auto` lets validation choose.
        volume_extractor: Takes the place of `extractor` if the source has volumes that suit it.
        ignore: Patterns, such as `*_ml`, for the names of features that the head does not get.
    """

    volume_extractor: Any

    def __init__(
        self,
        extractor: Extractor,
        steps: list[Any],
        refit: bool = True,
        tuning: Tuning = Tuning(),
        pooling: Choice = "auto",
        volume_extractor: Extractor | None = None,
        ignore: Sequence[str] = (),
    ) -> None:
        super().__init__(extractor, tuning, pooling)
        if not steps or not hasattr(steps[-1], "predict"):
            raise ValueError("The last of the steps must be a classifier.")
        if volume_extractor and not volume_extractor.view.volumes:
            raise ValueError("volume_extractor must be an extractor of volumes.")
        self.steps, self.refit, self.ignore = steps, refit, ignore
        vars(self)["volume_extractor"] = volume_extractor  # No submodule until it is taken.
        self.pipeline: Any = None
        self._saved: Tensor | None = None
        self.anchor = nn.Parameter(torch.zeros(()))  # What the idle step of `FitStage` trains.

    def take_volumes(self) -> None:
        """Become the recipe that has `volume_extractor` as its extractor, in checkpoints too."""
        self.set_extractor(self.volume_extractor)
        self.change_setting("extractor", self.extractor)
        self.change_setting("volume_extractor", None)
        self.update_hparams()

    def ignored_columns(self) -> list[int]:
        names = enumerate(self.feature_names)
        return [n for n, name in names if any(fnmatchcase(name, each) for each in self.ignore)]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.volume_extractor and checkpoint.get("read", {}).get("volumes"):
            self.take_volumes()
        super().on_load_checkpoint(checkpoint)

    def start_from(self, earlier: Recipe) -> None:
        if not any(True for _ in self.extractor.parameters()):
            raise SlicewiseError("This recipe has no network, so it cannot start from weights.")
        super().start_from(earlier)

    def stages(self) -> dict[str, int]:
        return {"fit": 1}

    def make_stage(self, name: str, epochs: int) -> Stage:
        return FitStage(self, name)

    def fit_head(self, data: TrainingData) -> None:
        """Fit the pipeline, calibrate it, and refit it where the validation part may be used."""
        most = _MOST_VALUES // len(self.feature_names)
        train = data.train.examples(self.extractors, most)
        if len(train.labels) < len(data.train.labels):
            logger.warning(
                "To fit in memory, the head learns from %d evenly spaced slices of the %d.",
                len(train.labels),
                len(data.train.labels),
            )
        self.pipeline, self._saved = self._fit(train, data.seed), None
        self.calibrate(data)
        if self.refit and data.val and data.may_train_on_val:
            both = zip(train, data.val.examples(self.extractors, most // 8), strict=True)
            self.pipeline = self._fit(Examples(*map(torch.cat, both)), data.seed)
            self.refitted = True

    def _fit(self, examples: Examples, seed: int) -> Any:
        from slicewise_core.estimators.pipeline import fit_steps
        from slicewise_core.estimators.selection import FixedSelector

        dropped = self.ignored_columns()
        steps = [FixedSelector(dropped), *self.steps] if dropped else self.steps

        def fit() -> Any:
            table, labels, groups = _table(examples.features), examples.labels, examples.groups
            try:
                with running_on(self.device):
                    return fit_steps(steps, table, labels.numpy(), groups.numpy(), seed)
            except ValueError as error:  # scikit-learn checks its settings only now.
                raise SlicewiseError(f"The head cannot be fitted: {error}") from error

        return distributed.on_rank_zero(fit)

    def out_of_fold_scores(self, data: TrainingData) -> Tensor | None:
        """A tenth of some volumes is too few to calibrate on, and to weigh covariates by."""
        from slicewise_core.estimators.validation import grouped_splits

        part, is_needed = data.train, data.read.volumes or (data.covariates and not self.is_member)
        has_learned = isinstance(self.extractor, Network) and self.extractor.trainable
        if not is_needed or has_learned or not isinstance(part, SlicePart):
            return None
        counts = torch.stack([part.labels, part.groups]).unique(dim=1)[0].bincount()
        if counts.min() < _INNER_FOLDS or len(part.rows) * len(self.feature_names) > _MOST_VALUES:
            return None
        train, scores = (
            part.examples(self.extractors),
            torch.zeros(len(part.rows), len(data.classes)),
        )
        splits = grouped_splits(part.labels.numpy(), part.groups.numpy(), _INNER_FOLDS, data.seed)
        for rest, held in splits:
            pipeline = self._fit(Examples(*(each[rest] for each in train)), data.seed)
            scores[held] = self._scores(pipeline, train.features[held])
        return scores

    def scores(self, features: Tensor) -> Tensor:
        return self._scores(self.pipeline, features)

    def _scores(self, pipeline: Any, features: Tensor) -> Tensor:
        from slicewise_core.estimators.scores import class_logits

        logits = class_logits(pipeline, _table(features), len(self.classes))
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
        trusted = [*self.trusted, *_classes_in(self.steps)]
        self.pipeline = None if saved is None else loads(saved.cpu().numpy().tobytes(), trusted)


def _classes_in(value: Any) -> Iterator[str]:
    """The classes of some steps. Whoever made those steps has already trusted them."""
    if hasattr(value, "get_params"):
        yield f"{type(value).__module__}.{type(value).__name__}"
        value = value.get_params(deep=False)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _classes_in(item)


def _table(features: Tensor) -> np.ndarray:
    return features.detach().cpu().double().numpy()
