"""What a model has seen, so that a later test can tell."""

from typing import Any

import numpy as np
import torch

from datamodules import SliceDataModule
from slicewise.runs.model import Model
from slicewise_core.splitting.groups import find_copies


def remember(data: SliceDataModule, refitted: bool, earlier: Model | None) -> dict[str, Any]:
    """A `Model.seen` for this run, and for the weights that it started from."""
    rows = np.concatenate([data.split.train, data.split.val])
    prints = torch.from_numpy(data.grouping.fingerprints[rows])
    hashes = data.slices.table["pixel_hash"].iloc[rows].tolist()
    fitted = torch.from_numpy(np.isin(rows, data.split.train) | refitted)
    if earlier:
        prints = torch.cat([earlier.seen["fingerprints"], prints])
        hashes = earlier.seen["hashes"] + hashes
        fitted = torch.cat([earlier.seen["fitted"], fitted])
    return {"fingerprints": prints, "hashes": hashes, "fitted": fitted}


def was_seen(model: Model, data: SliceDataModule, count_validation: bool = True) -> np.ndarray:
    """Mark the slices that the model learned from, or learned from a near-copy of."""
    counted = model.seen["fitted"].numpy() | count_validation
    known = model.seen["fingerprints"].numpy()[counted]
    copied = find_copies(data.grouping.fingerprints, known, data.device) >= 0
    table = data.slices.table
    identical = table["pixel_hash"].isin(np.array(model.seen["hashes"])[counted])
    return copied | (identical & ~table["blank"]).to_numpy()
