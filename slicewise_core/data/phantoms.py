"""Synthetic head slices for the demo and the tests. They are drawings, not anatomy."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from slicewise_core.files import atomic_path, write_csv, write_json, write_text

CLASSES = ("alzheimer", "normal", "stroke", "tumour")

_DESCRIPTION, _BIDS_NAME = "dataset_description.json", "Slicewise's synthetic phantoms"
_BIDS_SHAPE = (16, 64, 64)
_BIDS_MILLIMETRES = (7.0, 3.5, 3.5)


def draw_subject(label: str, slices: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Draw (slices, size, size) thin neighbouring uint8 slices of one made-up head."""
    return _draw(label, 0.04 * (np.arange(slices) - slices / 2), size, rng)


def _draw(label: str, depths: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    z = depths[:, None, None]

    def radius(centre: Sequence[float] | np.ndarray, height: float, width: float) -> np.ndarray:
        return np.sqrt(((y - centre[0]) / height) ** 2 + ((x - centre[1]) / width) ** 2 + z**2)

    head = radius(rng.uniform(-0.03, 0.03, 2), rng.uniform(0.82, 0.92), rng.uniform(0.66, 0.78))
    # The folds are the subject's own, so that neighbours resemble each other and nobody else.
    waves = rng.normal(0, (9, 9, 5), (16, 3))
    folds = sum(np.sin(a * y + b * x + c * z + rng.uniform(0, 7)) for a, b, c in waves)
    image = np.select([head < 0.86, head < 0.92, head < 1], [110 + 7 * folds, 15, 225], 0.0)

    ventricle = rng.uniform(0.9, 1.1) * (2 if label == "alzheimer" else 1)
    for side in (-0.09, 0.09):
        image[radius((0, side * ventricle), 0.2 * ventricle, 0.055 * ventricle) < 1] = 25
    lesion = (rng.uniform(-0.25, 0.25), rng.choice([-1, 1]) * rng.uniform(0.28, 0.36))
    if label == "tumour":
        extent = rng.uniform(0.16, 0.22)
        image[radius(lesion, extent, extent) < 1] = 215
    if label == "stroke":
        image[radius(lesion, rng.uniform(0.28, 0.36), 0.15) < 1] = 55
    return np.clip(image + rng.normal(0, 4, image.shape) * (head < 1), 0, 255).astype(np.uint8)


def write_phantoms(
    folder: Path,
    *,
    subjects: int = 12,
    slices: int = 4,
    size: int = 96,
    classes: Sequence[str] = CLASSES,
    seed: int = 0,
    volumes: bool = False,
) -> Path:
    """Write `subjects` heads per class into class folders, and return their manifest's path.

    With `volumes`, each head is one multi-page TIFF, and not a PNG per slice.
    """
    rng = np.random.default_rng(seed)
    # Thick slices, and no two equally far from the head's middle: those would pass for copies.
    depths = min(0.14, 1 / slices) * (np.arange(slices) - slices // 2 + 0.2)
    rows = []
    for label in classes:
        (folder / label).mkdir(parents=True, exist_ok=True)
        for number in range(subjects):
            subject = f"{label}-{number:03d}"
            images = [*map(Image.fromarray, _draw(label, depths, size, rng))]
            for index, image in enumerate(images[:1] if volumes else images):
                path = f"{label}/{subject}.tif" if volumes else f"{label}/{subject}_{index}.png"
                image.save(folder / path, append_images=images[1:] if volumes else [])
                rows.append((path, label, subject))
    manifest = folder / "manifest.csv"
    write_csv(manifest, pd.DataFrame(rows, columns=["path", "label", "subject"]))
    return manifest


def draw_study(has_tumour: bool, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Draw the T1w and FLAIR volumes of one head. A tumour fills three or four of the slices."""
    count, size, _ = _BIDS_SHAPE
    depths = np.linspace(-0.5, 0.5, count) + rng.uniform(0.005, 0.025)
    t1 = _draw("normal", depths, size, rng).astype(float)
    # The scalp stays brighter than a tumour, which would else darken every slice of its volume.
    flair = np.interp(t1, (0, 60, 160, 255), (0, 30, 100, 255))
    if has_tumour:
        y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
        top, side = rng.uniform(-0.25, 0.25), rng.choice([-1, 1]) * rng.uniform(0.26, 0.34)
        across = np.hypot(y - top, x - side) / rng.uniform(0.17, 0.21)
        along = (depths[:, None, None] - rng.uniform(-0.3, 0.3)) / 0.12
        inside = np.hypot(across, along) < 1
        t1[inside], flair[inside] = 0.7 * t1[inside], flair[inside] + 95
    return {"T1w": t1.astype(np.uint8), "FLAIR": flair.astype(np.uint8)}


def write_bids(
    folder: Path, studies: Mapping[str, Mapping[str, np.ndarray]], labels: Sequence[str] = ()
) -> None:
    """Write volumes as a BIDS data set.

    Args:
        folder: Its root.
        studies: Each participant's volumes from `draw_study`, by ID.
        labels: Each one's diagnosis, for participants.tsv.
    """
    import nibabel

    write_json(folder / _DESCRIPTION, {"Name": _BIDS_NAME, "BIDSVersion": "1.9.0"})
    # The axes of a drawing run to the patient's top, back and left.
    affine = np.diag([*(np.array(_BIDS_MILLIMETRES) * (1, -1, -1))[::-1], 1])
    for subject, volumes in studies.items():
        for sequence, volume in volumes.items():
            with atomic_path(folder / subject / "anat" / f"{subject}_{sequence}.nii") as partial:
                nibabel.Nifti1Image(volume.T, affine).to_filename(partial)
    table = pd.DataFrame({"participant_id": list(studies)})
    table = table.assign(diagnosis=labels) if labels else table
    write_text(
        folder / "participants.tsv", table.to_csv(sep="\t", index=False, lineterminator="\n")
    )


def is_phantom_bids(folder: Path) -> bool:
    """Tell whether `write_bids` wrote a folder, which may then be written over."""
    description = folder / _DESCRIPTION
    return description.is_file() and _BIDS_NAME.encode() in description.read_bytes()
