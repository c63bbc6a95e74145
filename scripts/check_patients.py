"""Score verdicts on patients whose lesion fills only some of their slices.

The manifest lists volumes with `subject`, `sequence`, `mask` and `fold`, and all of its patients
have a lesion. A healthy study is made of a patient's lesion-free slices. The tasks:

  slices    learn from slice labels; test on whole studies and on healthy ones
  studies   learn from study labels; each patient gives a healthy study and one with a small lesion
  unpaired  the same, but each patient gives only one of the two
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import slicewise
from slicewise_core.memory import reuse_freed_memory

LESION_SHARE = 0.2


def studies(task: str, has_lesion: np.ndarray, number: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the label and the slices of each study that a patient gives."""
    healthy, lesion = np.flatnonzero(~has_lesion), np.flatnonzero(has_lesion)
    if task != "slices":
        count = round(len(healthy) * LESION_SHARE / (1 - LESION_SHARE))
        lesion = np.random.default_rng(number).permutation(lesion)[:count]
    if task != "unpaired" or number % 2:
        yield "normal", healthy
    if task != "unpaired" or not number % 2:
        yield "tumour", np.union1d(healthy, lesion)


def write_studies(manifest: Path, task: str, folder: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Write the studies, and return manifests of them and of the given volumes' single slices."""
    made: list[dict[str, Any]] = []
    labelled: list[dict[str, Any]] = []
    patients = pd.read_csv(manifest).groupby(["fold", "subject"])
    for number, ((fold, subject), scans) in enumerate(patients):
        mask: Any = nibabel.load(manifest.parent / scans["mask"].iloc[0])
        has_lesion = mask.get_fdata().any(axis=(0, 1))
        for scan in scans.itertuples():
            path = (manifest.parent / scan.path).absolute()
            image: Any = nibabel.load(path)
            row = {"subject": subject, "sequence": scan.sequence, "part": fold}
            for index, label in enumerate(np.where(has_lesion, "tumour", "normal")):
                labelled.append(row | {"path": path, "slice": index, "label": label})
            for label, kept in studies(task, has_lesion, number):
                file = folder / f"{subject}-{label}-{scan.sequence}.nii"
                values = np.asarray(image.dataobj)[:, :, kept]
                nibabel.save(nibabel.Nifti1Image(values, image.affine), file)
                made.append(row | {"path": file, "study": label, "label": label})
    return pd.DataFrame(made), pd.DataFrame(labelled)


def test_fold(train: pd.DataFrame, test: pd.DataFrame, config: str, folder: Path) -> pd.DataFrame:
    """Fit on one manifest, and return the verdict on each study of another."""
    train.to_csv(folder / "train.csv", index=False)
    settings = {"data.test_fraction": 0, "trainer.enable_progress_bar": False}
    slicewise.fit(config, folder / "train.csv", out=folder / "run", settings=settings)
    test = test.assign(subject=test["subject"] + "-" + test["label"])
    test.drop(columns="label").to_csv(folder / "test.csv", index=False)
    model = slicewise.load(folder / "run" / "model.ckpt")
    print(model.recipe.pooling.describe(), "Focal classes:", model.recipe.focal, flush=True)
    verdicts = model.predict_subjects(folder / "test.csv")
    return verdicts.merge(test[["subject", "label"]].drop_duplicates())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("manifest", type=Path)
    parser.add_argument("task", choices=["slices", "studies", "unpaired"])
    parser.add_argument("--config", default="best")
    parser.add_argument("--out", type=Path, help="A CSV file for the verdicts.")
    given = parser.parse_args()
    reuse_freed_memory()

    with tempfile.TemporaryDirectory() as name:
        made, labelled = write_studies(given.manifest, given.task, Path(name))
        train, tables = labelled if given.task == "slices" else made, []
        for fold, test in made.groupby("part"):
            (folder := Path(name, str(fold))).mkdir()
            rest = train[train["part"] != fold].drop(columns="part")
            tables.append(test_fold(rest, test, given.config, folder).assign(fold=fold))
    verdicts = pd.concat(tables)
    if given.out:
        verdicts.to_csv(given.out, index=False)
    is_right = verdicts["prediction"] == verdicts["label"]  # No verdict counts as wrong.
    for score, label in (("Sensitivity", "tumour"), ("Specificity", "normal")):
        right = is_right[verdicts["label"] == label]
        print(f"{score}: {right.mean():.1%} ({right.sum()} of {len(right)})")
    area = roc_auc_score(verdicts["label"] == "tumour", verdicts["p_tumour"].fillna(0.5))
    print(f"AUC: {area:.3f}. Studies with no verdict: {(verdicts['prediction'] == '').sum()}.")


if __name__ == "__main__":
    main()
