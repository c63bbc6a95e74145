"""What a classifier keeps in a checkpoint, beyond what every model does."""

from collections.abc import Sequence
from typing import Any

from lightning_modules.staged import Staged
from slicewise_core.checkpoints import check_format, check_version
from slicewise_core.features.base import Extractor
from slicewise_core.features.sequences import unwrapped
from slicewise_core.nn.fusion import Fusion
from slicewise_core.nn.pooling import Pooling

# Format 1 lacks these parameters, which only training uses.
_TRAINING_ONLY = ("anchor", "network_output.weight", "network_output.bias")


class SavedRecipe(Staged):
    """The half of `Recipe` that saves and restores its calibration and its extractors' versions.

    Attributes:
        operating_point: A threshold that was chosen on the validation part, as plain data.
        temperature: Divides the scores into calibrated ones.
        refitted: Whether the validation part was trained on in the end.
        held_out: That part's `scores` from before any refit, its `labels` and its `digest`; and
            the `probabilities` of its slices and its `subjects`, as prediction would give them.
        pooling: Turns a subject's slices into a verdict.
        fusion: Adds the covariates, if the model has any.
        focal: The classes whose lesion slices it found itself, from the labels of whole studies.
    """

    kept = (*Staged.kept, "temperature", "refitted", "held_out", "operating_point", "focal")

    def __init__(self, extractors: Sequence[Extractor]) -> None:
        super().__init__()
        self.extractors = tuple(extractors)
        self.operating_point: dict[str, Any] | None = None
        self.temperature = 1.0
        self.refitted = False
        self.held_out: dict[str, Any] | None = None
        self.pooling = Pooling()
        self.focal: list[str] = []
        self.fusion: Fusion | None = None

    def get_extra_state(self) -> dict[str, Any]:
        fusion = self.fusion and self.fusion.to_plain()
        return super().get_extra_state() | {"pooling": dict(vars(self.pooling)), "fusion": fusion}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.pooling = Pooling(**state["pooling"])
        self.fusion = state["fusion"] and Fusion.from_plain(state["fusion"])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["extractor_versions"] = {
            type(each).__name__: each.version for each in map(unwrapped, self.extractors)
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_format(checkpoint)
        for extractor in self.extractors:
            check_version(checkpoint, unwrapped(extractor))
        super().on_load_checkpoint(checkpoint)
        own = {key: item for key, item in self.named_parameters() if key.endswith(_TRAINING_ONLY)}
        checkpoint["state_dict"] = own | checkpoint["state_dict"]
