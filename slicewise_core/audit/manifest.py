"""The manifest that an audit writes: the same set, in a form that trains without a leak."""

from pathlib import Path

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
    manifest = manifest.join(slices.covariates.drop(columns=list(manifest), errors="ignore"))
    if len(slices.sequences) > 1:
        return _by_sequence(manifest, slices)
    return manifest.assign(sequence=slices.sequences[0]) if slices.sequences else manifest


def _by_sequence(manifest: pd.DataFrame, slices: SliceSet) -> pd.DataFrame:
    """Repeat each row for each file, or folder of DICOM files, that holds one of its sequences."""
    verdicts = [name for name in ("label", "split") if name in manifest]
    # Single files of one DICOM series cannot be paired with another series, but folders can.
    files, scans = slices.table["file"], slices.table["scan"]
    folders = files.map(lambda file: str(Path(file).parent))
    is_series = scans.ne("") & files.groupby(scans).transform("nunique").gt(1)
    is_whole = is_series & manifest[verdicts].groupby(folders).transform("nunique").eq(1).all(
        axis=1
    )
    if is_whole.any():
        manifest = manifest.assign(slice=manifest["slice"].astype(str).mask(is_whole, ""))

    parts = []
    for name, present in zip(slices.sequences, slices.present().T, strict=True):
        paths = slices.channel(name).table["file"]
        paths = paths.mask(is_whole & (paths == files), folders)
        parts.append(manifest.assign(path=paths, sequence=name)[present])
    rows = pd.concat(parts).sort_index(kind="stable", ignore_index=True)

    # What holds several sequences or patients is listed once, and names them again when read.
    keys = [name for name in ("path", "slice", *verdicts) if name in rows]
    varies = rows.groupby(keys).transform("nunique") > 1
    rows[varies.columns] = rows[varies.columns].mask(varies, "")
    return rows.drop_duplicates(keys, ignore_index=True)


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
