"""What a model has seen, so that a later test can tell."""

from typing import Any

import numpy as np
import torch

from datamodules import SliceDataModule
from slicewise.workflows.model import Model
from slicewise_core.data.groups import find_copies


def remember(data: SliceDataModule, rows: np.ndarray, earlier: Model | None) -> dict[str, Any]:
    """A `Model.seen` for `rows`, and for whatever the weights that it started from had seen."""
    prints = torch.from_numpy(data.grouping.fingerprints[rows])
    hashes = data.slices.table["pixel_hash"].iloc[rows].tolist()
    if earlier:
        prints = torch.cat([earlier.seen["fingerprints"], prints])
        hashes = earlier.seen["hashes"] + hashes
    return {"fingerprints": prints, "hashes": hashes}


def was_seen(model: Model, data: SliceDataModule) -> np.ndarray:
    """Mark the slices that the model learned from, or learned from a near-copy of."""
    known = model.seen["fingerprints"].numpy()
    copied = find_copies(data.grouping.fingerprints, known, data.device) >= 0
    table = data.slices.table
    return copied | (table["pixel_hash"].isin(model.seen["hashes"]) & ~table["blank"]).to_numpy()
