"""A U-Net as a LightningModule."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from datamodules.masks import MaskBatch, MaskStore, mask_store
from datamodules.parts import SlicePart, TrainingData
from lightning_modules.staged import Staged
from lightning_modules.stages import Stage
from lightning_modules.unet.metrics import Overlaps
from lightning_modules.unet.stage import MaskStage, MaskTuning
from slicewise_core import distributed
from slicewise_core.data.cache import digest
from slicewise_core.errors import SlicewiseError
from slicewise_core.segmentation.network import Architecture, NetworkSegmenter, likeliest

logger = logging.getLogger(__name__)

# A scan's mask is in one piece if its largest has this share. If most are, stray pieces go.
_ONE_PIECE, _MOST_SCANS, _LEAST_PIECE = 0.9, 0.75, 0.5


class UNet(Staged):
    """Learns the scans' masks, with a pretrained encoder. It needs no labels.

    Args:
        network: What the U-Net is made of.
        tuning: How it is trained.
        merge_labels: Learn all of a mask's labels as one.
        least_piece: Remove the pieces of an outline that are smaller than this share of its
            largest. By default that is a half if the training masks are mostly in one piece, and
            else 0.

    Attributes:
        segmenter: Outlines scans.
    """

    kept = (*Staged.kept, "refitted")
    learns_masks = True
    usage = "It outlines lesions, with `slicewise segment --ckpt_path`."

    def __init__(
        self,
        network: Architecture = Architecture(),
        tuning: MaskTuning = MaskTuning(),
        merge_labels: bool = False,
        least_piece: float | None = None,
    ) -> None:
        if least_piece is not None and not 0 <= least_piece <= 1:
            raise ValueError("least_piece must be from 0 to 1.")
        super().__init__()
        self.tuning, self.merge_labels, self.least_piece = tuning, merge_labels, least_piece
        self.segmenter = NetworkSegmenter(network)

    @classmethod
    def ensemble(cls, members: Sequence[Self]) -> Self:
        """Join trained U-Nets of one source, such as those of its folds, into one that averages."""
        joined = copy.deepcopy(members[0])
        for member in members[1:]:
            joined.segmenter.networks.extend(member.segmenter.networks)
        joined.segmenter.least_piece = min(each.segmenter.least_piece for each in members)
        joined.data_digest = digest(*(each.data_digest for each in members))
        joined.history, joined.progress = [], None
        return joined

    def forward(self, pixels: Tensor) -> Tensor:
        """Map a `MaskBatch`'s pixels to (B, 1 + labels, size, size) probabilities."""
        return self.segmenter(pixels)

    # How it learns

    def make_stages(self) -> list[Stage]:
        return [MaskStage(self)]

    def store_of(self, part: SlicePart) -> MaskStore:
        """Return the slices and masks of a part's source, at the network's size."""
        return mask_store(part, self.segmenter.size, self.merge_labels)

    def begin_fit(self, data: TrainingData) -> None:
        if len(self.segmenter.networks) > 1:
            raise SlicewiseError(
                "An ensemble cannot be trained further. Start anew from its first network with "
                "--init_from."
            )
        assert isinstance(data.train, SlicePart)
        if not self.has_weights:  # By the whole source, so that all folds agree.
            sides = data.train.store.slices.table[["height", "width"]].max(axis=1)
            self.segmenter.choose_size(sides.median())
        store = self.store_of(data.train)
        if not store.has_lesion[data.train.rows].any():
            raise SlicewiseError("Every mask of the training part is empty, so nothing is learned.")
        super().begin_fit(replace(data, classes=list(map(str, store.labels))))
        # Whether small pieces of an outline are mistakes shows in the training masks.
        shares = store.in_one_piece[store.scan[data.train.rows].unique()]
        is_usual = (shares >= _ONE_PIECE).sum() >= _MOST_SCANS * shares.isfinite().sum()
        usual = _LEAST_PIECE if is_usual else 0.0
        self.segmenter.least_piece = usual if self.least_piece is None else self.least_piece
        if not distributed.rank():
            logger.info("%s", self.segmenter.summary())

    def take_inputs(self, sequences: Sequence[str]) -> None:
        self.set_sequences(sequences)
        if not self.has_weights:
            self.segmenter.load_initial_weights()
        self.has_weights = True

    def set_sequences(self, sequences: Sequence[str]) -> None:
        super().set_sequences(sequences)
        self.segmenter.set_sequences(sequences)

    def widen(self, sequences: list[str]) -> None:
        self.fitted = False

    def make_output_layer(self, n_classes: int) -> None:
        self.segmenter.set_labels(list(map(int, self.classes)))

    def start_from(self, earlier: Any) -> None:
        if not isinstance(earlier, UNet):
            raise SlicewiseError("A U-Net can start only from the checkpoint of another U-Net.")
        self.set_sequences(earlier.sequences)
        self.set_classes(earlier.classes)
        self.segmenter.load_state_dict(earlier.segmenter.state_dict())
        del self.segmenter.networks[1:]
        self.has_weights = True

    def calibrate(self, data: TrainingData) -> None:
        self.fitted = True

    def last_validation(self) -> dict[str, float]:
        """Return the last `val_loss` and `val_dice` from before any refit."""
        return {name: value for _, _, name, value in self.history if name.startswith("val_")}

    @property
    def _is_refitting(self) -> bool:
        return bool(self.training_data and self.stage.is_refit)

    # Lightning's hooks

    def on_validation_epoch_start(self) -> None:
        self.overlaps = Overlaps()

    def validation_step(self, batch: MaskBatch, batch_idx: int, dataloader_idx: int = 0) -> None:
        if not self.training_data:
            self.check_fitted()
        if len(batch.pixels) and not self._is_refitting:  # This process may have no row of it.
            chances = self.segmenter(batch.pixels, quick=self.training_data is not None)
            self.overlaps.update(chances, batch.masks, batch.patients)

    def on_validation_epoch_end(self) -> None:
        if self._is_refitting:  # The part is being trained on, so its earlier scores stand.
            return self.log_dict(self.last_validation(), prog_bar=True, sync_dist=True)
        metrics = self.overlaps.compute("val", self.device)
        self.log_dict(metrics, prog_bar=True, sync_dist=True)
        if self.training_data:
            by_stage = {f"{self.stage.name}/{name}": value for name, value in metrics.items()}
            self.log_dict(by_stage, sync_dist=True)

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: MaskBatch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self.log_dict(self.overlaps.compute("test", self.device), sync_dist=True)

    def predict_step(self, batch: MaskBatch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Return (B, size, size) labels, before any clean-up."""
        self.check_fitted()
        values = torch.tensor([0, *self.segmenter.labels], device=self.device)
        return values[likeliest(self(batch.pixels))] if len(batch.pixels) else batch.masks.long()
