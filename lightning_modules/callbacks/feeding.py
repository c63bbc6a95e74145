"""The one link between a recipe and its data, so that neither has to know the other."""

from collections.abc import Sized
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from datamodules import SliceDataModule
from datamodules.loaders import BatchPlan
from datamodules.parts import LoaderPart, SlicePart, TrainingData
from lightning_modules.checkpointed import CheckpointFiles
from lightning_modules.patients import encoded
from lightning_modules.stages import Stage
from slicewise_core.data.options import ReadOptions
from slicewise_core.errors import SlicewiseError

_ROWS_PER_STEP = 256


class Feeding(Callback):
    """Outside a fit, has a `SliceDataModule` give the features that a recipe predicts from."""

    def setup(self, trainer: Trainer, recipe: Any, stage: str) -> None:
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = CheckpointFiles()
        self._feed_features(trainer, recipe)

    def on_load_checkpoint(self, trainer: Trainer, recipe: Any, checkpoint: Any) -> None:
        self._feed_features(trainer, recipe)

    def teardown(self, trainer: Trainer, recipe: Any, stage: str) -> None:
        if datamodule := _ours(trainer):
            datamodule.plan_batches(BatchPlan())

    def _feed_features(self, trainer: Trainer, recipe: Any) -> None:
        recipe.trained_on_val = False
        if trainer.state.fn == "fit" or not (datamodule := _ours(trainer)):
            return
        if recipe.fitted:
            _read_as_in_training(datamodule, recipe)
        if recipe.learns_masks:
            datamodule.serve_masks()
            return feed_stage(trainer, recipe.make_stages()[0], 0)
        datamodule.extractors = recipe.extractors

        def features(part: SlicePart) -> torch.Tensor:
            images = part.examples(recipe.extractors).features
            return torch.cat([images, encoded(recipe.covariates, part.covariates)], 1)

        datamodule.plan_batches(BatchPlan(features, _ROWS_PER_STEP, recipe.classes))
        if trainer.state.fn == "validate" and recipe.refitted and recipe.held_out:
            val = datamodule.training_data().val
            recipe.trained_on_val = bool(val and val.digest == recipe.held_out["digest"])


def _read_as_in_training(datamodule: SliceDataModule, recipe: Any) -> None:
    """Give a datamodule the recipe's read options and sequences, unless it has its own."""
    given = datamodule.source_options
    read = recipe.read if given.read == ReadOptions() else given.read
    read = replace(read, volumes=recipe.read.volumes)
    sequences = recipe.sequences_to_read(given.sequences)
    is_open = "slices" in vars(datamodule)
    if read == given.read and is_open and list(datamodule.slices.sequences) == sequences:
        datamodule.source_options = replace(given, sequences=sequences)
    elif (read, sequences) != (given.read, given.sequences):
        datamodule.read_as(read, sequences)


def serve(datamodule: SliceDataModule, recipe: Any) -> None:
    """Have a datamodule read its scans as a recipe needs them."""
    if recipe.learns_masks:
        return datamodule.serve_masks()
    other = getattr(recipe, "volume_extractor", None)
    if other and not recipe.fitted and datamodule.offer(other):
        recipe.take_volumes()
    datamodule.serve(recipe.extractors)


def feed_stage(trainer: Any, stage: Stage, first_epoch: int) -> None:
    """Have a `SliceDataModule` give a stage's inputs, in batches of the stage's size."""
    if datamodule := _ours(trainer):
        inputs = torch.no_grad()(stage.inputs_of_part)
        first = None if trainer.overfit_batches else first_epoch
        data = stage.recipe.training_data
        parts = {"train": data.train, "val": data.val} if data else {}
        if stage.is_refit:
            parts["train"] += parts["val"]
        datamodule.plan_batches(BatchPlan(inputs, stage.batch_size, (), first, parts))


def training_data(trainer: Trainer, recipe: Any) -> TrainingData:
    """Find what a fit was given to learn from.

    Args:
        trainer: It has a `SliceDataModule`, or the user's own loaders.
        recipe: Its `classes` name those loaders' class numbers, if their dataset has none.
    """
    if datamodule := _ours(trainer):
        serve(datamodule, recipe)
        return datamodule.training_data()
    if recipe.learns_masks:
        raise SlicewiseError("This recipe learns masks, which only a SliceDataModule gives.")
    trainer.fit_loop.setup_data()
    trainer.validating = True
    if trainer.enable_validation:
        trainer.fit_loop.epoch_loop.val_loop.setup_data()
    trainer.training = True
    loader, val_loader = trainer.train_dataloader, trainer.val_dataloaders
    if not isinstance(loader, Sized):
        raise SlicewiseError("Give `fit` a SliceDataModule, or a DataLoader that has a length.")
    device = trainer.strategy.root_device
    train = LoaderPart(loader, device)  # type: ignore[arg-type]
    val = LoaderPart(val_loader, device) if val_loader else None

    count = max(int(part.labels.max()) for part in (train, val) if part) + 1
    dataset = getattr(loader, "dataset", None)
    names = getattr(getattr(dataset, "dataset", dataset), "classes", None) or recipe.classes
    classes = list(map(str, names or range(count)))
    if len(classes) < max(count, 2):
        raise SlicewiseError(
            f"The labels run from 0 to {count - 1}, and the classes are {classes}. Training needs "
            "two or more, and a name for each."
        )
    return TrainingData(classes, train, val, seed=torch.initial_seed() % 2**32)


def _ours(trainer: Any) -> SliceDataModule | None:
    return trainer.datamodule if isinstance(trainer.datamodule, SliceDataModule) else None
