"""The base of every recipe: extractors, a head, a temperature and an outlier detector."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from datamodules.loaders import ReadyBatch
from datamodules.parts import SlicePart, TrainingData, image_features
from lightning_modules import patients
from lightning_modules.metrics import Evaluation
from lightning_modules.saving import SavedRecipe
from lightning_modules.stages import FitStage
from slicewise_core.data.covariates import Covariate
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.base import Extractor
from slicewise_core.features.sequences import PerSequence, for_sequences
from slicewise_core.nn.modes import evaluating
from slicewise_core.nn.novelty import Novelty
from slicewise_core.nn.pooling import Choice, Pooling
from slicewise_core.nn.temperature import fit_temperature

_NOVELTY_ROWS = 2048


class Recipe(SavedRecipe):
    """A head on top of extractors. A subclass defines `scores` and `make_stages`.

    `Trainer.fit` runs the stages in turn, and leaves the recipe calibrated and ready to predict.

    Args:
        extractors: What turns slices into features. A subclass registers them as submodules.
        pooling: How a subject's slices become a verdict; `auto` lets validation choose.

    Attributes:
        is_member: Whether it is inside another recipe, which then does the pooling and covariates.
        trained_on_val: Whether the part that `Trainer.validate` is given was trained on.
    """

    is_member = trained_on_val = False

    def __init__(self, extractors: Sequence[Extractor], pooling: Choice = "auto") -> None:
        super().__init__(extractors)
        self.pooling_choice = pooling
        self.feature_names = [name for each in extractors for name in each.feature_names]
        self.novelty = Novelty(len(self.feature_names))

    # What a recipe computes

    def scores(self, features: Tensor) -> Tensor:
        """Map (B, F) features to (B, K) logits, not yet calibrated."""
        raise NotImplementedError

    def probabilities(self, features: Tensor, covariates: Tensor | None = None) -> Tensor:
        """Map (B, F) features to (B, K) calibrated probabilities.

        Args:
            features: Those of the extractors, side by side.
            covariates: (B, C), encoded. Without them, the result is that of the images alone.
        """
        self.check_fitted()
        return self.fused(self.scores(features) / self.temperature, covariates).softmax(-1)

    @property
    def covariates(self) -> list[Covariate]:
        """The columns that the model needs beside the images."""
        return self.fusion.covariates if self.fusion else []

    def fused(self, logits: Tensor, covariates: Tensor | None) -> Tensor:
        """Add what the covariates say to the images' calibrated logits."""
        return self.fusion(logits, covariates) if self.fusion and covariates is not None else logits

    def verdicts(
        self, evidence: Tensor, covariates: Tensor | None, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return S subjects' (S, K) probabilities, and the (S, M) weights of their slices.

        Args:
            evidence: (N, D), what `pooling.evidence` makes of the images alone.
            covariates: (N, C), encoded. They count once for a subject, after the pooling.
            rows: (S, M), each subject's voting rows, padded with -1.
        """
        logits, weights = self.pooling.pool(evidence[rows], rows >= 0)
        if covariates is not None:
            covariates = (weights.unsqueeze(-1) * covariates[rows]).sum(-2)
        return self.fused(self.pooling.calibrated(logits), covariates).softmax(-1), weights

    def as_vote(self, scores: Tensor) -> Tensor:
        """Turn scores into log probabilities with a floor, so that no member can veto the rest."""
        return ((scores / self.temperature).softmax(1) + 1e-3).log()

    def member_probabilities(self, features: Tensor) -> dict[str, Tensor]:
        """Return what each member of an ensemble says alone."""
        return {}

    def forward(self, slices: Tensor) -> Tensor:
        """Map (B, C, H, W) slices, in the extractors' view, to (B, K) probabilities."""
        self._refuse_images_alone()
        return self.probabilities(torch.cat([each(slices) for each in self.extractors], 1))

    def frozen_extractors(self) -> list[Extractor]:
        """Return those that training leaves as they are, so that folds can share their features."""
        return [each for each in self.extractors if not (each.trainable or each.learns)]

    def ignored_columns(self) -> list[int]:
        """Return the features that are only there to be read, and decide nothing."""
        return []

    def widen(self, sequences: list[str]) -> None:
        self.set_extractor(for_sequences(self.extractor, sequences))

    def set_extractor(self, extractor: Extractor) -> None:
        """Put another extractor in the place of a recipe's only one."""
        self.extractor: Extractor = extractor.to(self.device)
        self.extractors, self.feature_names = (self.extractor,), self.extractor.feature_names
        self.novelty, self.fitted = Novelty(len(self.feature_names)).to(self.device), False

    # How it learns

    def begin_fit(self, data: TrainingData) -> None:
        super().begin_fit(data)
        for extractor in self.extractors:
            if isinstance(extractor, PerSequence) and not self.warm_started:
                data.train.learn_usual(extractor)
            if extractor.learns and extractor is getattr(self, "extractor", None):
                data.train.teach(extractor)
        self.temperature, self.held_out, self.operating_point = 1.0, None, None
        self.pooling, self.fusion = Pooling(), None
        if self.pooling_choice == "attention" and not isinstance(data.train, SlicePart):
            raise SlicewiseError("Attention needs subjects, which only a SliceDataModule gives.")
        if not self.is_member:
            data = patients.with_lesion_labels(self, data)
            for recipe in self.recipes():
                recipe.training_data, recipe.focal = data, [data.classes[n] for n in data.focal]

    def take_inputs(self, sequences: Sequence[str]) -> None:
        """Give the extractors their first weights, and then a channel for each sequence."""
        for recipe in self.recipes():
            if not recipe.has_weights and hasattr(recipe, "extractor"):
                recipe.extractor.load_initial_weights()
            recipe.has_weights = True
        self.set_sequences(sequences)

    def start_from(self, earlier: "Recipe") -> None:
        """Take over the weights of an earlier run."""
        self.set_sequences(earlier.sequences)
        for ours, theirs in zip(self.extractors, earlier.extractors, strict=True):
            ours.load_state_dict(theirs.state_dict())
        for recipe in self.recipes():
            recipe.has_weights = True

    @torch.no_grad()
    def calibrate(self, data: TrainingData) -> None:
        """Fit the outlier detector to the training part, and the rest to held-out rows."""
        with torch.random.fork_rng(devices=[self.device] * (self.device.type == "cuda")):
            torch.manual_seed(data.seed)
            features, _, groups = data.train.examples(self.extractors, _NOVELTY_ROWS)
            self.novelty.fit(features, groups, self.ignored_columns())
            part: Any = data.val
            scores = None
            if part:
                scores, labels = self.validation_scores(data)
                self.held_out = {"scores": scores, "labels": labels, "digest": part.digest}
                if (more := self.out_of_fold_scores(data)) is not None:
                    part, scores = part + data.train, torch.cat([scores, more])
                self.temperature = fit_temperature(scores, part.labels)
                scores = scores / self.temperature
            if not self.is_member:
                self.fusion = patients.learn_fusion(data, part, scores)
                projection = patients.learn_attention(self, data)
                self.learn_pooling(data, self._validation_rows(data, projection), projection)
        self.fitted = True

    def _validation_rows(
        self, data: TrainingData, projection: Tensor | None
    ) -> patients.HeldOut | None:
        if not (isinstance(data.val, SlicePart) and self.held_out):
            return None
        logits = self.held_out["scores"] / self.temperature
        return patients.HeldOut.of(self, data.val, logits, projection)

    def learn_pooling(
        self, data: TrainingData, rows: patients.HeldOut | None, projection: Tensor | None
    ) -> None:
        """Choose the pooling on held-out rows, and note what the finished model says of them."""
        self.pooling = patients.learn_pooling(self.pooling_choice, data, rows, projection)
        if rows and self.held_out:
            self.held_out |= patients.final_predictions(self, rows)

    def out_of_fold_scores(self, data: TrainingData) -> Tensor | None:
        """Return held-out logits for the training part too, where those are cheap and needed."""
        return None

    def validation_scores(self, data: TrainingData) -> tuple[Tensor, Tensor]:
        """Return the logits and the labels of the validation part, on the CPU."""
        assert data.val
        if self.refitted and self.held_out:
            return self.held_out["scores"], self.held_out["labels"]
        features, labels, _ = data.val.examples(self.extractors)
        with evaluating(self):
            return self.scores(features.to(self.device)).cpu(), labels

    # Lightning's hooks

    def on_validation_epoch_start(self) -> None:
        self.evaluation = Evaluation(len(self.classes), self.device, self.trainer.world_size > 1)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if self.training_data and (isinstance(self.stage, FitStage) or self.stage.is_refit):
            self._score_held_out(self.stage.recipe, batch_idx)
        elif self.trained_on_val and isinstance(batch, ReadyBatch):
            self._score_held_out(self, batch_idx)
        else:
            self._score(batch)

    def on_validation_epoch_end(self) -> None:
        metrics = self.evaluation.compute("val")
        self.log_dict(metrics, prog_bar=True, sync_dist=True)
        if self.training_data:
            if not self.stage.learns_labels:
                metrics = {"val_loss": self.evaluation.stage_loss.compute()}
            by_stage = {f"{self.stage.name}/{name}": value for name, value in metrics.items()}
            self.log_dict(by_stage, sync_dist=True)

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._score(batch)

    def on_test_epoch_end(self) -> None:
        self.log_dict(self.evaluation.compute("test"), sync_dist=True)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        self.check_fitted()
        if not len(batch[0]):
            return torch.empty(0, len(self.classes), device=self.device)
        with torch.autocast(self.device.type, enabled=False):
            return self.probabilities(*self._inputs(batch))

    def _inputs(self, batch: Any) -> Sequence[Tensor]:
        """Return a batch's features and its encoded covariates."""
        if isinstance(batch, ReadyBatch):
            return batch.inputs.tensor_split([len(self.feature_names)], 1)
        self._refuse_images_alone()
        features = image_features(self.extractors, batch if isinstance(batch, Tensor) else batch[0])
        return features, features[:, :0]

    def _refuse_images_alone(self) -> None:
        if names := [each.name for each in self.covariates]:
            raise SlicewiseError(f"The model also needs the covariates {names}: give it a source.")

    def _score(self, batch: Any) -> None:
        if not len(labels := batch[1].long()):  # This process has no row of the batch.
            return self.evaluation.update(torch.empty(0, 1, device=self.device), labels)
        with torch.autocast(self.device.type, enabled=False):
            if not self.training_data:
                self.check_fitted()
                features, covariates = self._inputs(batch)
                scores = self.scores(features)
                if self.fusion:
                    scores = self.fusion(scores / self.temperature, covariates)
                return self.evaluation.update(scores, labels)
            inputs = self._stage_inputs(batch)
            self.evaluation.update(self.stage.scores(inputs), labels)
            if not self.stage.learns_labels:
                self.evaluation.stage_loss.update(self.stage.loss(inputs, labels), len(labels))

    def _score_held_out(self, recipe: "Recipe", batch_idx: int) -> None:
        """A head may since have been refitted on these rows, so use its scores from before."""
        if recipe.held_out and not batch_idx:
            found = recipe.held_out
            scores = found["probabilities"].log() if recipe.fusion else found["scores"]
            self.evaluation.update(scores.to(self.device), found["labels"].to(self.device))
