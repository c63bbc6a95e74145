"""What every recipe is: extractors, a head, a temperature and a sense of the unfamiliar."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from datamodules import SliceDataModule
from datamodules.loaders import epoch_seed
from slicewise_core import distributed
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.calibration import fit_temperature
from slicewise_core.features.base import Extractor
from slicewise_core.nn.novelty import Novelty
from slicewise_core.specs import Configurable

# Fits one module on some data with a Lightning Trainer of its own.
Train = Callable[["Recipe", SliceDataModule], None]


class Recipe(Configurable, LightningModule):
    """A head on top of extractors. A subclass defines `scores`, and how it trains.

    Attributes:
        classes: The class of each column of the scores.
        history: A (stage, epoch, metric, value) row for everything logged as `stage/metric`.
        held_out_scores: The validation part's scores, from before any refit on that part.
        refitted: Whether the validation part was trained on in the end.
        trusted: Class paths of the user's own that a saved head may hold.
    """

    learns_from_pixels = False
    refitted = False

    def __init__(self, extractors: Sequence[Extractor]) -> None:
        super().__init__()
        self.extractors = tuple(extractors)  # A subclass registers them as submodules.
        self.feature_names = [name for each in extractors for name in each.feature_names]
        self.novelty = Novelty(len(self.feature_names))
        self.classes: list[str] = []
        self.temperature = 1.0
        self.history: list[tuple[str, int, str, float]] = []
        self.held_out_scores = torch.empty(0)
        self.trusted: Sequence[str] = ()
        self.has_weights = False
        self.seed = 0

    def scores(self, features: Tensor) -> Tensor:
        """Map (B, F) features to (B, K) logits, not yet calibrated."""
        raise NotImplementedError

    def probabilities(self, features: Tensor) -> Tensor:
        return (self.scores(features) / self.temperature).softmax(1)

    def member_probabilities(self, features: Tensor) -> dict[str, Tensor]:
        """What each member of an ensemble says alone."""
        return {}

    def forward(self, slices: Tensor) -> Tensor:
        """Map (B, 1, H, W) slices, in the extractors' view, to (B, K) probabilities."""
        return self.probabilities(torch.cat([each(slices) for each in self.extractors], 1))

    def frozen_extractors(self) -> list[Extractor]:
        """Those that training leaves as they are, so that all folds can share their features."""
        return [each for each in self.extractors if not (each.trainable or self.learns_from_pixels)]

    def features_of(self, data: SliceDataModule) -> Tensor:
        return torch.cat([data.features(each) for each in self.extractors], 1)

    def learn(self, data: SliceDataModule, train: Train) -> None:
        """Train every part on the training rows, and calibrate on the validation rows."""
        self.begin(data)
        self.train_parts(data, train)
        features, split = self.features_of(data), data.split
        self.to(data.device).eval()
        with torch.no_grad():
            if len(split.val):
                self.held_out_scores = self.validation_scores(features[split.val].to(self.device))
                self.temperature = fit_temperature(self.held_out_scores, data.labels[split.val])
            torch.manual_seed(self.seed)
            self.novelty.fit(features[split.train], data.group_numbers[split.train])

    def begin(self, data: SliceDataModule) -> None:
        self.seed = data.seed
        torch.manual_seed(self.seed)
        self.set_classes(data.class_names)
        if not self.has_weights:
            self.load_initial_weights()

    def load_initial_weights(self) -> None:
        for extractor in self.extractors:
            extractor.load_initial_weights()
        self.has_weights = True

    def start_from(self, earlier: "Recipe") -> None:
        """Take over the weights of an earlier run."""
        for ours, theirs in zip(self.extractors, earlier.extractors, strict=True):
            ours.load_state_dict(theirs.state_dict())
        self.has_weights = True

    def train_parts(self, data: SliceDataModule, train: Train) -> None:
        train(self, data)

    def validation_scores(self, features: Tensor) -> Tensor:
        return self.scores(features)

    def set_classes(self, classes: Sequence[str]) -> None:
        if list(classes) != self.classes:
            self.classes = list(classes)
            self.make_output_layer(len(classes))

    def make_output_layer(self, n_classes: int) -> None:
        """Called once the number of classes is known."""

    def stages(self) -> dict[str, int]:
        """The epochs of each stage of one `Trainer.fit`, in order."""
        return {"fit": 1}

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        if not self.classes:
            self.begin(self.trainer.datamodule)  # type: ignore[attr-defined]
        # max_epochs caps each stage, since capping their sum would cut the last stages out.
        cap = self.trainer.max_epochs
        self.plan = {
            name: epochs if cap in (None, -1) else min(epochs, cap)
            for name, epochs in self.stages().items()
        }
        self.schedule = [(name, n) for name, epochs in self.plan.items() for n in range(epochs)]
        self.trainer.fit_loop.max_epochs = len(self.schedule)

    @property
    def stage(self) -> str:
        return self.schedule[self.current_epoch][0]

    def record(self, metric: str, value: Tensor, rows: int) -> None:
        name = f"{self.stage}/{metric}"
        self.log(name, value, on_step=False, on_epoch=True, batch_size=rows, sync_dist=True)

    def record_validation(self, logits: Tensor, labels: Tensor) -> None:
        self.record("val_loss", torch.nn.functional.cross_entropy(logits, labels), len(labels))
        self.record("val_accuracy", (logits.argmax(1) == labels).float().mean(), len(labels))

    def on_train_epoch_start(self) -> None:
        # Each epoch's randomness stands alone, so that a resumed run repeats an unbroken one.
        torch.manual_seed(epoch_seed(self.seed, self.current_epoch, distributed.rank()))

    def on_train_epoch_end(self) -> None:
        stage, epoch = self.schedule[self.current_epoch]
        for name, value in self.trainer.callback_metrics.items():
            if name.startswith(f"{stage}/"):
                if not value.isfinite():
                    raise SlicewiseError(f"Training diverged in {stage}; lower the learning rate.")
                self.history.append((stage, epoch, name.partition("/")[2], float(value)))

    def get_extra_state(self) -> dict[str, Any]:
        return {"classes": self.classes, "temperature": self.temperature, "history": self.history}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.set_classes(state["classes"])
        self.temperature, self.history = state["temperature"], list(state["history"])
        self.has_weights = True
