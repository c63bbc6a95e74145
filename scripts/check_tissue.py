"""Check `alzheimer`'s work on volumes: its tissue maps, and scans that lie differently.

    python scripts/check_tissue.py dice MANIFEST REFERENCES
    python scripts/check_tissue.py turn MANIFEST OUT [--crop]

`dice` compares each scan's tissues with the map of the same name in the folder REFERENCES (1 CSF,
2 grey, 3 white matter). `turn` writes a copy of the manifest whose scans are turned by up to 10°
about each axis and shifted by up to 10 mm along each. Scans are NIfTI files.
"""

import argparse
from itertools import product
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import pandas as pd
from scipy import ndimage
from scipy.spatial.transform import Rotation

from slicewise_core.features.morphometry import tissue_maps
from slicewise_core.ops.tissue import TISSUES

MOST_DEGREES, MOST_MM = 10, 10


def dice(manifest: Path, references: Path) -> pd.DataFrame:
    """Return the manifest, with each scan's Dice for each tissue."""
    table, scores = pd.read_csv(manifest), []
    for path in table["path"]:
        found = tissue_maps(manifest.parent / path).labels
        reference: Any = nibabel.load(references / Path(path).name)
        pairs = [(found == label, reference.get_fdata() == label) for label in (1, 2, 3)]
        scores.append([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])
    return table.join(pd.DataFrame(scores, columns=TISSUES))


def turned(image: Any, rng: np.random.Generator, crop: bool) -> nibabel.Nifti1Image:
    """Move the head within its array, by linear interpolation. The header does not tell of it."""
    spacing, shape = np.array(image.header.get_zooms()), np.array(image.shape)
    turn = Rotation.from_euler("xyz", rng.uniform(-1, 1, 3) * MOST_DEGREES, degrees=True)
    forward = turn.as_matrix() * spacing / spacing[:, None]
    shift = rng.uniform(-1, 1, 3) * MOST_MM / spacing
    corners = np.array(list(product((-0.5, 0.5), repeat=3))) * shape @ forward.T + shift
    size = shape if crop else 2 * np.ceil(abs(corners).max(0)).astype(int)
    back = np.linalg.inv(forward)
    offset = (shape - 1) / 2 - back @ ((size - 1) / 2 + shift)
    values = ndimage.affine_transform(image.get_fdata(), back, offset, tuple(size), "f4", order=1)
    return nibabel.Nifti1Image(values, image.affine)


def write_turned(manifest: Path, out: Path, crop: bool) -> None:
    """Write the moved scans, and their manifest, into a new folder."""
    table, rng = pd.read_csv(manifest, dtype=str), np.random.default_rng(0)
    names = [f"{number:04d}.nii.gz" for number in range(len(table))]
    out.mkdir(parents=True)
    for path, name in zip(table["path"], names, strict=True):
        nibabel.save(turned(nibabel.load(manifest.parent / path), rng, crop), out / name)
    table.assign(path=names).to_csv(out / "manifest.csv", index=False)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=["dice", "turn"])
    parser.add_argument("manifest", type=Path)
    parser.add_argument("folder", type=Path, help="The reference maps, or where to write.")
    parser.add_argument(
        "--crop", action="store_true", help="Keep the array's size, and lose what leaves it."
    )
    args = parser.parse_args()
    if args.check == "turn":
        return write_turned(args.manifest, args.folder, args.crop)
    table = dice(args.manifest, args.folder)
    print(table[list(TISSUES)].agg(["mean", "median", "min"]).round(3))
    if "fold" in table:
        print(table.groupby("fold")[list(TISSUES)].mean().round(3))


if __name__ == "__main__":
    main()
