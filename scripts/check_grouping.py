"""Measure groups and blocks on a manifest whose subjects are known, by hiding them.

    python scripts/check_grouping.py path/to/manifest.csv

Every slice is treated as a loose picture, whatever file it came from.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
from sklearn.metrics import pair_confusion_matrix
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import scale
from sklearn.svm import SVC

from slicewise_core.data.slices import SliceSet
from slicewise_core.devices import default_device
from slicewise_core.features.fesae import FESAEFeatures
from slicewise_core.splitting.groups import Grouping, assign_groups
from slicewise_core.splitting.stratify import stratified_parts

Random = np.random.Generator
REPEATS = 6
ORIGINALS, COPIES = 200, 4


def move(
    image: np.ndarray, rng: Random, turn: float, shift: float, zoom: float, shear: float, fill: int
) -> np.ndarray:
    """Flip either way, then apply a random affine map within these limits."""
    height, width = image.shape
    centre = np.array([width, height]) / 2
    warp = cv2.getRotationMatrix2D((0, 0), rng.uniform(-turn, turn), 1)[:, :2]
    warp = warp @ (np.eye(2) + rng.uniform(-1, 1, (2, 2)) * [[zoom, shear], [shear, zoom]])
    offset = centre - warp @ centre + 2 * centre * rng.uniform(-shift, shift, 2)
    flipped = image[:: rng.choice([1, -1]), :: rng.choice([1, -1])].copy()
    return cv2.warpAffine(flipped, np.c_[warp, offset], (width, height), borderMode=fill)


def crop(image: np.ndarray, rng: Random) -> np.ndarray:
    top, bottom, left, right = (rng.uniform(0, 0.12, 4) * len(image)).astype(int)
    return image[top : image.shape[0] - bottom, left : image.shape[1] - right]


def jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    content = cv2.imencode(".jpg", as_bytes(image), [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return np.asarray(cv2.imdecode(content, cv2.IMREAD_GRAYSCALE))


def as_bytes(image: np.ndarray) -> np.ndarray:
    return image.clip(0, 255).astype(np.uint8)


def like_keras(image: np.ndarray, rng: Random) -> np.ndarray:
    moved = move(image, rng, 30, 0.15, 0.15, 0.1, cv2.BORDER_REPLICATE)
    return jpeg(moved * rng.uniform(0.3, 1.2), 75)


def like_roboflow(image: np.ndarray, rng: Random) -> np.ndarray:
    stretched = cv2.resize(crop(np.rot90(image, int(rng.integers(4))), rng), (416, 416))
    moved = move(stretched, rng, 15, 0, 0, 0.15, cv2.BORDER_CONSTANT)
    toned = cv2.GaussianBlur(255 * (moved / 255) ** rng.uniform(0.75, 1.3), (0, 0), 1)
    is_speck = rng.random(toned.shape) < rng.uniform(0, 0.03)
    return jpeg(np.where(is_speck, rng.choice([0, 255], toned.shape), toned), 85)


def like_albumentations(image: np.ndarray, rng: Random) -> np.ndarray:
    moved = move(image, rng, 180, 0.06, 0.1, 0, cv2.BORDER_REFLECT_101)
    toned = cv2.createCLAHE(2).apply(moved) if rng.random() < 0.3 else moved
    noise = rng.normal(rng.uniform(-25, 25), rng.uniform(0, 8), moved.shape)
    return as_bytes(toned * rng.uniform(0.8, 1.2) + noise)


def resaved(image: np.ndarray, rng: Random) -> np.ndarray:
    side = int(rng.integers(128, 300))
    return jpeg(cv2.resize(crop(image, rng), (side, side)), int(rng.integers(30, 70)))


STYLES: dict[str, Callable[[np.ndarray, Random], np.ndarray]] = {
    "like Keras": like_keras,
    "like Roboflow": like_roboflow,
    "like Albumentations": like_albumentations,
    "cropped and saved again": resaved,
}


def group(images: np.ndarray | list[np.ndarray]) -> Grouping:
    return assign_groups(SliceSet.from_arrays(list(images)), default_device())


def pairs(truth: np.ndarray, found: np.ndarray) -> str:
    (_, false), (missed, right) = pair_confusion_matrix(truth, found)
    return f"precision {right / max(right + false, 1):.3f}, recall {right / (right + missed):.3f}"


def fesae_kernel(images: np.ndarray) -> np.ndarray:
    extractor = FESAEFeatures()
    features = torch.cat([extractor(batch) for batch in torch.tensor(images[:, None]).split(64)])
    return rbf_kernel(scale(features.double().numpy()))


def accuracy(kernel: np.ndarray, labels: np.ndarray, units: np.ndarray, seed: int) -> float:
    """Of an SVM, over five folds that keep `units` whole."""
    folds, right = stratified_parts(labels, units, [1] * 5, np.random.default_rng(seed)), 0
    for fold in range(5):
        train, test = folds != fold, folds == fold
        model = SVC(C=10, kernel="precomputed").fit(kernel[np.ix_(train, train)], labels[train])
        right += (model.predict(kernel[np.ix_(test, train)]) == labels[test]).sum()
    return right / len(labels)


def check_scores(images: np.ndarray, labels: np.ndarray, subjects: np.ndarray) -> None:
    """With a coin toss per patient as the label, any score above 50% is a leak."""
    start = time.process_time()
    grouping = group(images)
    print(f"{len(images):,} slices grouped in {time.process_time() - start:.0f} CPU seconds")
    kernel, coins = fesae_kernel(images), np.arange(subjects.max() + 1) % 2
    for name, units in (
        ("IDs", subjects),
        ("groups", grouping.groups),
        ("blocks", grouping.blocks),
    ):
        scores = [
            [
                accuracy(kernel, target, units, seed)
                for target in (labels, np.random.default_rng(seed).permutation(coins)[subjects])
            ]
            for seed in range(REPEATS)
        ]
        true, tossed = np.mean(scores, axis=0)
        print(
            f"{len(set(units)):,} {name}: {pairs(subjects, units)}; "
            f"true labels {true:.1%}, tossed {tossed:.1%}"
        )


def check_lone_slices(images: np.ndarray, labels: np.ndarray, subjects: np.ndarray) -> None:
    scores = []
    for seed in range(REPEATS):
        rows = pd.Series(subjects).sample(frac=1, random_state=seed).drop_duplicates().index
        kernel, blocks = fesae_kernel(images[rows]), group(images[rows]).blocks
        scores += [
            [accuracy(kernel, labels[rows], units, split) for units in (subjects[rows], blocks)]
            for split in range(REPEATS)
        ]
    by_id, by_block = np.mean(scores, axis=0)
    print(f"One slice of each patient: {by_id:.1%} by ID, {by_block:.1%} by block")


def check_copies(images: np.ndarray, subjects: np.ndarray, rng: Random) -> None:
    """Augment each patient's middle slice."""
    rows = pd.Series(subjects).groupby(subjects).indices.values()
    originals = images[[own[len(own) // 2] for own in rows][:ORIGINALS]]
    truth = np.arange(len(originals)).repeat(COPIES)
    for name, style in STYLES.items():
        grouping = group([style(originals[number], rng) for number in truth])
        copies, groups = pairs(truth, grouping.copies), pairs(truth, grouping.groups)
        print(f"{name}: copies {copies}; groups {groups}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--sequence", help="of a manifest that has several; else the first")
    arguments = parser.parse_args()
    slices = SliceSet.open(arguments.manifest).channel(arguments.sequence)
    if slices.table["subject"].eq("").any():
        parser.error("every row of the manifest needs a subject")
    images = slices.pixels(np.arange(len(slices)))[:, 0]
    labels, subjects = (pd.factorize(slices.table[name])[0] for name in ("label", "subject"))

    check_scores(images, labels, subjects)
    check_lone_slices(images, labels, subjects)
    check_copies(images, subjects, np.random.default_rng(0))
    merged = assign_groups(slices, default_device()).summary["merged_subjects"]
    print("Known subjects merged:", merged)


if __name__ == "__main__":
    main()
