"""What every model keeps in a checkpoint, and how it is opened again."""

import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any, Self

import fsspec
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_modules.stages import Progress
from slicewise_core.checkpoints import (
    FORMAT_VERSION,
    cautious_resolver,
    check_format,
    read_checkpoint,
    save_tensors,
)
from slicewise_core.data.options import ReadOptions
from slicewise_core.data.source_options import sequences_to_read
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.pretrained.hub import without_hub
from slicewise_core.specs import (
    Configurable,
    arguments_of,
    build,
    construct,
    describe,
    public_path,
)


class Checkpointed(Configurable, LightningModule):
    """Makes every Lightning checkpoint of a model a Slicewise checkpoint.

    Attributes:
        kept: The attributes that are saved with the weights.
        classes: The class of each column of the scores.
        sequences: The sequence in each input channel; none if they were not known.
        history: A (stage, epoch, metric, value) row for everything logged as `stage/metric`.
        fitted: Whether it is trained and calibrated, and so can predict.
        warm_started: Whether the latest fit began from a fitted model.
        has_weights: Whether the networks have their first weights, or later ones.
        read: How files became slices in training.
        data_digest: Stands for the slices and labels of the latest fit.
        progress: Where that fit stands.
        trusted: Class paths of the user's own that a saved head may hold.
    """

    kept: tuple[str, ...] = ("history", "fitted", "warm_started")

    def __init__(self) -> None:
        super().__init__()
        self.classes: list[str] = []
        self.sequences: list[str] = []
        self.history: list[tuple[str, int, str, float]] = []
        self.fitted = self.warm_started = self.has_weights = False
        self.read, self.data_digest = ReadOptions(), ""
        self.progress: Progress | None = None
        self.trusted: Sequence[str] = ()
        # Keeps only what LightningCLI adds, by which its `--ckpt_path` finds the class again.
        self.save_hyperparameters(ignore=[*self.get_params(), "extractors", "extractor", "tuning"])
        self.update_hparams()
        self.register_load_state_dict_pre_hook(_take_shape)

    def update_hparams(self) -> None:
        """Give Lightning the constructor's arguments, as plain data."""
        self.save_hyperparameters(describe(self)["init_args"])

    def set_classes(self, classes: list[str]) -> None:
        """Name the classes. A fit does so itself, but a user's own DataLoader has no names."""
        if classes != self.classes:
            self.classes = list(classes)
            self.make_output_layer(len(classes))

    def set_sequences(self, sequences: Sequence[str]) -> None:
        """Name the input channels. Layers are made for several of them once only."""
        if len(self.sequences) > 1 and list(sequences) != self.sequences:
            raise SlicewiseError(
                f"The model's weights are for the sequences {self.sequences}, not "
                f"{list(sequences)}. Give those, in that order, with --data.sequences."
            )
        if len(sequences) > 1 >= len(self.sequences):
            self.widen(list(sequences))
            if self.classes:
                self.make_output_layer(len(self.classes))
        self.sequences = list(sequences)

    def sequences_to_read(self, given: list[str] | None = None) -> list[str]:
        """Return the sequences to take from new scans: the model's own, unless others are given."""
        return sequences_to_read(self.sequences, given)

    def widen(self, sequences: list[str]) -> None:
        """Make the first layers, and those that depend on them, take several sequences."""
        raise NotImplementedError

    def make_output_layer(self, n_classes: int) -> None:
        """Called once the number of classes is known."""

    def check_fitted(self) -> None:
        """Refuse to predict with a model whose training has not come far enough."""
        if not self.fitted:
            stopped = self.progress and f", as its training stopped in {self.progress.stage}"
            raise SlicewiseError(
                f"This model cannot predict yet{stopped or ''}. Fit it, or go on from its "
                "checkpoint with ckpt_path."
            )

    def get_extra_state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self.kept}
        return state | {
            "classes": self.classes,
            "sequences": self.sequences,
            "history": list(self.history),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self.kept})
        self.history, self.has_weights = list(state["history"]), True

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(
            format_version=FORMAT_VERSION,
            slicewise_version=version("slicewise"),
            model=describe(self),
            classes=self.classes,
            sequences=self.sequences,
            read=describe(self.read),
            data_digest=self.data_digest,
            progress=self.progress and dict(vars(self.progress)),
        )

    def content(self) -> dict[str, Any]:
        """Return what a checkpoint of the weights holds, with no need of a Trainer."""
        content = {
            "state_dict": self.state_dict(),
            "pytorch-lightning_version": version("lightning"),
        }
        self.on_save_checkpoint(content)
        return content

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_format(checkpoint)
        self.set_sequences(checkpoint["sequences"])
        self.set_classes(checkpoint["classes"])
        self.read = construct(ReadOptions, checkpoint["read"])
        self.data_digest = checkpoint["data_digest"]
        self.progress = checkpoint["progress"] and Progress(**checkpoint["progress"])
        # With these, Lightning also goes on from a checkpoint of weights only.
        checkpoint.update(
            {"callbacks": {}, "optimizer_states": [], "lr_schedulers": []} | checkpoint
        )

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike | IO[bytes],
        map_location: Any = None,
        *,
        strict: bool | None = None,
        weights_only: bool | None = None,
        trust: Sequence[str] = (),
        **settings: Any,
    ) -> Self:
        """Open a checkpoint of any format, without running code that the file chooses.

        Args:
            checkpoint_path: From a run folder, `save_checkpoint` or `ModelCheckpoint`.
            map_location: The device to move the model to; by default the CPU.
            strict: Whether every weight must fit.
            weights_only: Accepted as in Lightning; the file is always read that way.
            trust: Class paths of your own that the checkpoint may use.
            settings: Constructor arguments in place of the saved ones.
        """
        recipe = cls.from_content(_read(checkpoint_path), trust, strict is not False, settings)
        return recipe.to(map_location) if isinstance(map_location, str | torch.device) else recipe

    @classmethod
    def from_content(
        cls,
        content: dict[str, Any],
        trust: Sequence[str] = (),
        strict: bool = True,
        settings: dict[str, Any] | None = None,
    ) -> Self:
        """Make the recipe that a checkpoint's content holds."""
        resolve = cautious_resolver([*trust, public_path(cls)])
        path = content["model"]["class_path"]
        saved = cls if path == public_path(cls) else resolve(path)
        if not (issubclass(saved, cls) or issubclass(cls, saved)):
            use = getattr(saved, "usage", "")
            raise SlicewiseError(
                f"The checkpoint holds a {saved.__name__}, not a {cls.__name__}. {use}".strip()
            )
        with without_hub():
            arguments = build(arguments_of(content["model"]) | (settings or {}), resolve)
        recipe = construct(saved if issubclass(saved, cls) else cls, arguments)
        for module in recipe.modules():
            if isinstance(module, Checkpointed):
                module.trusted = trust
        try:
            recipe.on_load_checkpoint(content)
            recipe.load_state_dict(content["state_dict"], strict)
        except (RuntimeError, KeyError, TypeError, AttributeError) as error:
            raise SlicewiseError(
                f"The checkpoint's weights do not fit its recipe: {error}"
            ) from error
        return recipe.eval()


def _take_shape(recipe: Checkpointed, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Size the layers for the weights that are about to be loaded."""
    if saved := state.get(f"{prefix}_extra_state"):
        recipe.set_sequences(saved["sequences"])
        recipe.set_classes(saved["classes"])


def _read(path: str | os.PathLike | IO[bytes]) -> dict[str, Any]:
    if not isinstance(path, str | os.PathLike):
        return read_checkpoint(path)
    if "://" not in str(path):
        return read_checkpoint(Path(path).expanduser())
    with fsspec.open(path) as file:
        return read_checkpoint(file)


class CheckpointFiles(TorchCheckpointIO):
    """Lets a Trainer open every format, and keeps a kill from cutting a checkpoint short."""

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if weights_only is False:  # The user's own callbacks may have saved objects.
            return super().load_checkpoint(path, weights_only=False)
        return _read(path)

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        save_tensors(Path(path), checkpoint)
