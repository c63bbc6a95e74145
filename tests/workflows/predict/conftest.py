import numpy as np
import pandas as pd
import pytest
from PIL import Image

import slicewise
from slicewise_core.data.phantoms import draw_study, write_bids

FEATURES = "slicewise_core.features"


@pytest.fixture(scope="session")
def ward(tmp_path_factory):
    """Small studies in `known.csv`, and in `new.csv` those that a prediction has to cope with."""
    folder, rng = tmp_path_factory.mktemp("ward"), np.random.default_rng(0)
    studies = {
        f"sub-{number}": {
            name: volume[3:13, ::2, ::2] for name, volume in draw_study(number % 2, rng).items()
        }
        for number in range(28)
    }
    studies["sub-25"]["T1w"][:2] = studies["sub-25"]["FLAIR"][:2] = 0
    for volume in studies["sub-26"].values():
        volume[:] = rng.integers(256, size=volume.shape)
    write_bids(folder, studies)
    Image.fromarray(studies["sub-1"]["FLAIR"][4]).save(folder / "picture.png")
    for name in ("cut", "lost", "nobody's"):
        (folder / f"{name}.nii").write_bytes(b"cut short")

    def scans(number, subject):
        for name in ("T1w", "FLAIR"):
            yield f"sub-{number}/anat/sub-{number}_{name}.nii", subject, name, 30 + number

    columns = ["path", "subject", "sequence", "age"]
    known = pd.DataFrame([row for n in range(24) for row in scans(n, n)], columns=columns)
    known["label"] = np.where(known["subject"] % 2, "<i>tumour", "normal")
    known.to_csv(folder / "known.csv", index=False)
    new = [*scans(24, "Ann"), *scans(25, "../<b>ann"), *scans(26, "index"), next(scans(27, "ann"))]
    new += [("cut.nii", "ann", "FLAIR", 57), ("lost.nii", "=lost", "T1w", "")]
    new += [("nobody's.nii", "", "T1w", "")]
    pd.DataFrame(new, columns=columns).to_csv(folder / "new.csv", index=False)
    return folder


@pytest.fixture(scope="session")
def fit_svm(ward, tmp_path_factory):
    def fit(extractor, arguments, **settings):
        steps = ["sklearn.preprocessing.StandardScaler", "sklearn.svm.LinearSVC"]
        parts = {
            "extractor": {"class_path": f"{FEATURES}.{extractor}", "init_args": arguments},
            "steps": [{"class_path": step} for step in steps],
        }
        config = {"model": {"class_path": "lightning_modules.EstimatorHead", "init_args": parts}}
        out = tmp_path_factory.mktemp("svm")
        settings |= {"data.test_fraction": 0, "data.val_fraction": 0.25}
        slicewise.fit(config, ward / "known.csv", out=out, settings=settings)
        return out / "model.ckpt"

    return fit


@pytest.fixture(scope="session")
def checkpoint(fit_svm):
    """An SVM on two sequences and the age, with top-k pooling."""
    settings = {"data.covariates": ["age"], "model.pooling": "top-k"}
    return fit_svm("brain.BrainFeatures", {"families": ["histogram"]}, **settings)
