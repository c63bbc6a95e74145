"""Measure patient grouping on a manifest whose subjects are known, by hiding them.

    python scripts/check_grouping.py path/to/manifest.csv

The subsamples assume that the manifest lists each subject's slices in their order in the scan.
"""

import argparse
import io
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps
from sklearn.metrics import pair_confusion_matrix
from sklearn.neighbors import KNeighborsClassifier

from slicewise_core.data.slices import SliceSet
from slicewise_core.devices import default_device
from slicewise_core.splitting.groups import Grouping, assign_groups, find_copies, fingerprints
from slicewise_core.splitting.splits import folds


def as_jpeg(image: Image.Image, quality: int) -> Image.Image:
    content = io.BytesIO()
    image.save(content, format="JPEG", quality=quality)
    return Image.open(content)


EDITS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG, quality 30": lambda image: as_jpeg(image, 30),
    "half size, JPEG": lambda image: as_jpeg(image.reduce(2), 75),
    "stretched to 300 × 200": lambda image: image.resize((300, 200)),
    "mirrored": ImageOps.mirror,
    "upside down": ImageOps.flip,
    "1.3 times as bright": lambda image: image.point(lambda level: min(1.3 * level, 255)),
    "twice as bright": lambda image: image.point(lambda level: min(2 * level, 255)),
    "gamma 0.6": lambda image: image.point(lambda level: 255 * (level / 255) ** 0.6),
}


def hide_subjects(slices: SliceSet, rows: np.ndarray) -> SliceSet:
    hidden = slices.subset(rows)
    hidden.table[["path", "subject", "split", "fold"]] = ""
    return hidden


def check_pairs(slices: SliceSet, device: torch.device, rng: np.random.Generator) -> None:
    subjects = slices.table["subject"]
    position = subjects.groupby(subjects).cumcount()
    samples = {
        "all slices": position >= 0,
        "every second slice": position % 2 == 0,
        "every third slice": position % 3 == 0,
        "every fourth slice": position % 4 == 0,
        "two slices each": position < 2,
        "one slice each": position == 0,
        "a random half": rng.random(len(slices)) < 0.5,
        "ten subjects": subjects.isin(rng.permutation(subjects.unique())[:10]),
    }
    results = {}
    for name, chosen in samples.items():
        rows = rng.permutation(np.flatnonzero(chosen))
        start = time.process_time()
        groups = assign_groups(hide_subjects(slices, rows), device).groups
        seconds = time.process_time() - start
        (_, false), (missed, found) = pair_confusion_matrix(subjects.iloc[rows], groups)
        results[name] = {
            "slices": len(rows),
            "subjects": subjects.iloc[rows].nunique(),
            "groups": len(set(groups)),
            "precision": found / (found + false) if found else np.nan,
            "recall": found / (found + missed) if found + missed else np.nan,
            "CPU seconds": seconds,
        }
    print(pd.DataFrame.from_dict(results, orient="index").round(3).to_string(), end="\n\n")


def check_random_labels(
    hidden: SliceSet, subjects: pd.Series, grouping: Grouping, rng: np.random.Generator
) -> None:
    """With a coin toss per patient as the label, any score above 50% is a leak."""
    codes, names = pd.factorize(subjects)
    labels = rng.choice(["heads", "tails"], len(names))[codes]
    hidden.table["label"] = labels
    features = grouping.fingerprints.astype(np.float32)
    for grouped in (True, False):
        right = 0
        splits = folds(hidden, grouping, n_folds=5, val_fraction=0, grouped=grouped, seed=0)
        for split in splits.values():
            model = KNeighborsClassifier(1).fit(features[split.train], labels[split.train])
            right += (model.predict(features[split.test]) == labels[split.test]).sum()
        print(f"Random labels, 1-NN, grouped={grouped}: {right / len(labels):.1%}")


def check_copies(
    slices: SliceSet, prints: np.ndarray, device: torch.device, rng: np.random.Generator
) -> None:
    rows = rng.permutation(len(slices))[:200]
    images = [Image.fromarray(pixels[0]) for pixels in slices.pixels(rows)]
    for name, edit in EDITS.items():
        edited = SliceSet.from_arrays([np.asarray(edit(image)) for image in images])
        found = find_copies(fingerprints(edited, device), prints, device)
        print(f"Copies found, {name}: {(found == rows).mean():.1%}")
    mistaken = find_copies(prints[rows], np.delete(prints, rows, axis=0), device) >= 0
    print(f"Other slices taken for copies: {mistaken.mean():.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    slices, device = SliceSet.open(arguments.manifest), default_device()
    if slices.table["subject"].eq("").any():
        parser.error("every row of the manifest needs a subject")
    rng = np.random.default_rng(arguments.seed)

    check_pairs(slices, device, rng)
    hidden = hide_subjects(slices, np.arange(len(slices)))
    grouping = assign_groups(hidden, device)
    check_random_labels(hidden, slices.table["subject"], grouping, rng)
    check_copies(slices, grouping.fingerprints, device, rng)
    print("Known subjects merged:", assign_groups(slices, device).summary["merged_subjects"])


if __name__ == "__main__":
    main()
