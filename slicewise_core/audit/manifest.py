"""The manifest that an audit writes: the same set, in a form that trains without a leak."""

import numpy as np
import pandas as pd

from slicewise_core.data.slices import SliceSet
from slicewise_core.splitting.groups import Grouping
from slicewise_core.splitting.overlap import shares_value


def training_manifest(slices: SliceSet, grouping: Grouping) -> pd.DataFrame:
    """List every slice, once for each of its sequences. `subject` holds only the IDs given."""
    table = slices.table
    manifest = pd.DataFrame({"path": table["file"], "label": table["label"]})
    manifest["group"] = grouping.groups
    if table["is_volume"].any():
        manifest["slice"] = table["slice"]
    for column in ("subject", "study", "mask"):
        if table[column].ne("").any():
            manifest[column] = table[column]
    if (split := _sealed_split(table, grouping.groups)) is not None:
        manifest["split"] = split
    if slices.sequences:
        manifest = _by_sequence(manifest, slices)
    others = slices.covariates.drop(columns=list(manifest), errors="ignore")
    return manifest.join(others).reset_index(drop=True)


def _by_sequence(manifest: pd.DataFrame, slices: SliceSet) -> pd.DataFrame:
    """Repeat each row, under its own index, for each file that holds one of its sequences."""
    rows = pd.concat(
        manifest.assign(path=slices.channel(name).table["file"], sequence=name)[present]
        for name, present in zip(slices.sequences, slices.present().T, strict=True)
    ).sort_index(kind="stable")
    # A file that holds several sequences is listed once; the options that read it name them.
    places = rows[["path"]].reset_index()
    rows.loc[places.duplicated(keep=False).to_numpy(), "sequence"] = ""
    return rows[~places.duplicated().to_numpy()]


def _sealed_split(table: pd.DataFrame, groups: np.ndarray) -> np.ndarray | None:
    """Blank the split of the slices that leak, which makes training drop them.

    Returns `None` if there is no test part, or if that would cost a class half its training part.
    """
    split = table["split"].to_numpy(dtype=object, copy=True)
    if not (split == "test").any():
        return None
    was_training = pd.Series(split == "train")
    for part, held_out in (("val", ["test"]), ("train", ["test", "val"])):
        rows = np.flatnonzero(split == part)
        split[rows[shares_value(groups, rows, np.flatnonzero(np.isin(split, held_out)))]] = ""
    before, after = (
        training.groupby(table["label"]).sum()
        for training in (was_training, pd.Series(split == "train"))
    )
    return split if (after > before / 2).all() else None
