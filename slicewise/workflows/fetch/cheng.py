"""Jun Cheng's brain tumour set, from its MATLAB files to PNG files and a manifest."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from slicewise_core.files import write_csv

# Their numbers on figshare: four zips of 1.mat to 3064.mat, and cvind.mat with each slice's fold.
ARCHIVES = (3381290, 3381296, 3381293, 3381302)
FOLDS = 7005344

_LABELS = {1: "meningioma", 2: "glioma", 3: "pituitary"}


def convert(slices: Path, folds_file: Path, target: Path) -> None:
    """Write `images/`, `masks/` and `manifest.csv` into `target`.

    Args:
        slices: The folder of `<number>.mat` files.
        folds_file: The publisher's `cvind.mat`.
        target: A folder that does not exist yet.
    """
    import h5py  # MATLAB 7.3 files are HDF5.

    with h5py.File(folds_file) as file:
        folds = file["cvind"][()].ravel().astype(int)
    for folder in ("images", "masks"):
        (target / folder).mkdir(parents=True)
    rows = []
    for number, fold in enumerate(folds, 1):
        with h5py.File(slices / f"{number}.mat") as file:
            # MATLAB stores columns first.
            record = {name: values[()].T for name, values in file["cjdata"].items()}
        image, visit = record["image"].astype(np.int32), "".join(map(chr, record["PID"].ravel()))
        row = {
            "path": f"images/{number}.png",
            "label": _LABELS[int(record["label"].item())],
            # IDs such as MR040240 and MR040240B are taken for visits of one patient.
            "subject": re.sub(r"(?<=\d)[A-Za-z]$", "", visit),
            "study": visit,
            "mask": f"masks/{number}.png",
            "fold": fold,
        }
        unsigned = (image - min(image.min(), 0)).astype(np.uint16)
        Image.fromarray(unsigned).save(target / row["path"], compress_level=1)
        Image.fromarray(record["tumorMask"] > 0).convert("L").save(target / row["mask"])
        rows.append(row)
    manifest = pd.DataFrame(rows)
    # The publisher's folds part such visits, so each patient goes where most of its slices are.
    manifest["fold"] = manifest.groupby("subject")["fold"].transform(lambda own: own.mode()[0])
    write_csv(target / "manifest.csv", manifest)
