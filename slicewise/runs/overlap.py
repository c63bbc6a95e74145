"""What a model has seen, kept in a file beside its checkpoint so that a later test can tell."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from datamodules import SliceDataModule
from lightning_modules import Recipe
from slicewise_core.checkpoints import load_tensors, save_tensors
from slicewise_core.splitting.groups import find_copies

Seen = dict[str, Any]


def remember(data: SliceDataModule, refitted: bool, earlier: Seen | None) -> Seen:
    """Record the slices of this run, and those of the weights that it started from."""
    rows = np.concatenate([data.split.train, data.split.val])
    prints = torch.from_numpy(data.grouping.fingerprints[rows])
    hashes = data.slices.table["pixel_hash"].iloc[rows].tolist()
    fitted = torch.from_numpy(np.isin(rows, data.split.train) | refitted)
    if earlier:
        prints = torch.cat([earlier["fingerprints"], prints])
        hashes = earlier["hashes"] + hashes
        fitted = torch.cat([earlier["fitted"], fitted])
    return {"fingerprints": prints, "hashes": hashes, "fitted": fitted}


def was_seen(seen: Seen, data: SliceDataModule, count_validation: bool = True) -> np.ndarray:
    """Mark the slices that the model learned from, or learned from a near-copy of."""
    counted = seen["fitted"].numpy() | count_validation
    known = seen["fingerprints"].numpy()[counted]
    copied = find_copies(data.grouping.fingerprints, known, data.device) >= 0
    table = data.slices.table
    identical = table["pixel_hash"].isin(np.array(seen["hashes"])[counted])
    return copied | (identical & ~table["blank"]).to_numpy()


def save_seen(checkpoint: Path, recipe: Recipe, seen: Seen) -> None:
    """Write the record beside a checkpoint, which itself holds no picture of a patient."""
    save_tensors(checkpoint.with_suffix(".seen"), {"data_digest": recipe.data_digest, "seen": seen})


def load_seen(checkpoint: Path, recipe: Recipe) -> Seen | None:
    """Find the record of a checkpoint's own training data, beside it or in the folder above.

    `ModelCheckpoint` writes into a subfolder of the run.
    """
    near = (folder / "model.seen" for folder in checkpoint.absolute().parents[:2])
    for file in (checkpoint.with_suffix(".seen"), *near):
        if (
            file.is_file()
            and (content := load_tensors(file)).get("data_digest") == recipe.data_digest
        ):
            return content["seen"]
    return None
