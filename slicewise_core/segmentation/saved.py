"""A trained U-Net as a part of another model, whose checkpoint then holds it."""

from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from slicewise_core.checkpoints import read_checkpoint
from slicewise_core.data.cache import digest
from slicewise_core.data.readers.files import SharedContents
from slicewise_core.data.scans import ComputedMask, Study
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.volumes import decode_study
from slicewise_core.errors import SlicewiseError
from slicewise_core.segmentation.network import Architecture, NetworkSegmenter
from slicewise_core.segmentation.outlines import pack, unpack
from slicewise_core.specs import arguments_of, construct

_PREFIX = "segmenter."


class SavedSegmenter(nn.Module):
    """The network of a `unet` checkpoint. The file is read once, and never for prediction.

    Args:
        path: The checkpoint.

    Attributes:
        data_digest: Stands for what the network learned from.
        plane: The plane in which it learned.
    """

    def __init__(self, path: str | Path) -> None:
        super().__init__()
        self.path, self.data_digest, self.plane = Path(path).expanduser(), "", ""
        self._state: dict[str, Any] | None = None
        self._outlines: dict[str, str] = {}

    def opened(self) -> Self:
        """Read the checkpoint, unless its network is here already."""
        if self._state is None:
            content = read_checkpoint(self.path)
            weights = content["state_dict"]
            if f"{_PREFIX}_extra_state" not in weights or not weights["_extra_state"]["fitted"]:
                raise SlicewiseError(f"{self.path} is not the checkpoint of a trained unet.")
            own = {k.removeprefix(_PREFIX): v for k, v in weights.items() if k.startswith(_PREFIX)}
            self.set_extra_state(
                {
                    "architecture": arguments_of(content["model"])["network"],
                    "weights": own,
                    "data_digest": content["data_digest"],
                    "plane": content["read"]["plane"],
                }
            )
        return self

    def get_extra_state(self) -> dict[str, Any] | None:
        return self._state

    def set_extra_state(self, state: dict[str, Any] | None) -> None:
        self._state, self._outlines = state, {}
        if state is None:
            return
        self.data_digest, self.plane = state["data_digest"], state["plane"]
        # In float32, so that the masks, and with them the features, are the same on any device.
        design = replace(construct(Architecture, state["architecture"]), precision="float32")
        with torch.random.fork_rng(devices=[]):
            network = NetworkSegmenter(design)
            network.load_state_dict(state["weights"])
        network.eval().requires_grad_(False)
        # No submodule, so that it is never trained, and is saved only with its settings.
        vars(self)["network"] = network
        tensors = (each.numpy().tobytes() for each in network.parameters())
        self.key = digest(str(asdict(design)), str(network.get_extra_state()), *tensors)

    def forward(self, slices: Tensor, is_volume: bool = False) -> Tensor:
        """Map (N, C, H, W) uint8 slices to boolean (N, 1, H, W) masks."""
        network: Any = self.opened().network
        if slices.dtype != torch.uint8 or slices.shape[1] != max(len(network.sequences), 1):
            raise SlicewiseError(
                f"The segmenter needs {network.sequences or 'one sequence'} as read from files, "
                "and was given other slices."
            )
        return network.to(slices.device).outline(slices, is_volume)[:, None] > 0

    def with_masks(self, slices: SliceSet, device: torch.device) -> SliceSet:
        """Return the same rows with its masks, which are computed when they are first read."""
        self.opened()
        first = slices.studies[0].masked if len(slices) else ()
        if not len(slices) or any(isinstance(each, ComputedMask) for each in first):
            return slices
        channels = self._channels(slices)
        if slices.options.plane != self.plane and slices.table["is_volume"].any():
            raise SlicewiseError(
                f"The segmenter learned from {self.plane} slices, not {slices.options.plane} ones. "
                f"Set --data.read.plane {self.plane}."
            )

        @cache
        def masked(study: Study) -> Study:
            scans = replace(study, channels=tuple(study.channels[n] for n in channels), masked=())
            key = digest(self.key, scans.key)
            mask = ComputedMask(key, partial(self._outline, scans, key, device), study.grid)
            return replace(study, masked=(mask,))

        return slices.with_studies(list(map(masked, slices.studies)))

    def _channels(self, slices: SliceSet) -> list[int]:
        network: Any = self.network
        wanted, given = network.sequences, list(slices.sequences)
        if len(given) < 2 > len(wanted) and (not wanted or not given or wanted == given):
            return [0]
        if not wanted or set(wanted) - set(given):
            raise SlicewiseError(
                f"The segmenter takes {wanted or 'one sequence'}, and the scans have "
                f"{given or 'one'}. Name its sequences in --data.sequences."
            )
        return [given.index(name) for name in wanted]

    def _outline(self, study: Study, key: str, device: torch.device) -> np.ndarray:
        if key not in self._outlines:  # Each sequence asks for the same mask.
            pixels, _ = decode_study(study, SharedContents())
            slices = torch.from_numpy(pixels).transpose(0, 1).to(device)
            self._outlines[key] = pack(self(slices, len(slices) > 1).cpu().numpy())
        return unpack(self._outlines[key], study.grid.shape)
