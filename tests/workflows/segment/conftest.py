import nibabel
import numpy as np
import pandas as pd
import pytest

import slicewise

# Stored with the slices first and two axes reversed, so that a mask on the wrong grid shows.
AFFINE = np.array([[0, 0, -2, 30], [0, 1.5, 0, -20], [-5, 0, 0, 10], [0, 0, 0, 1.0]])
TINY = {
    "model.network": {
        "encoder": "test_resnet",
        "weights": "random",
        "size": 32,
        "decoder_channels": [16, 16],
        "precision": "float32",
    },
    "model.tuning": {
        "epochs": 2,
        "slices_per_epoch": 160,
        "batch_size": 8,
        "learning_rate": 0.02,
        "augmentation": 0,
        "scanner": 0,
    },
    "trainer.accelerator": "cpu",
}


def write_patients(folder, names, seed):
    """Two sequences of a head with a lesion (label 1) that has a core (label 4), and no classes."""
    rng, rows = np.random.default_rng(seed), []
    z, y, x = np.indices((6, 36, 32))
    for name in names:
        centre, radius = rng.uniform(11, 21, 2), rng.uniform(5, 8)
        distance = np.sqrt((y - centre[0]) ** 2 + (x - centre[1]) ** 2 + (4 * z - 8) ** 2)
        mask = np.select([distance < 0.6 * radius, distance < radius], [4, 1], 0)
        head = 60 + 30 * rng.random(mask.shape)
        (folder / name).mkdir(parents=True)
        scans = {"flair": head + 150 * (mask > 0), "t1ce": head + 150 * (mask == 4), "mask": mask}
        for kind, values in scans.items():
            image = nibabel.Nifti1Image(values.astype("i2"), AFFINE)
            nibabel.save(image, folder / name / f"{kind}.nii.gz")
        rows += [(f"{name}/{s}.nii.gz", name, s, f"{name}/mask.nii.gz") for s in ("flair", "t1ce")]
    table = pd.DataFrame(rows, columns=["path", "subject", "sequence", "mask"])
    table.to_csv(folder / "manifest.csv", index=False)
    return folder / "manifest.csv"


@pytest.fixture(scope="session")
def tiny():
    return TINY


@pytest.fixture(scope="session")
def patients(tmp_path_factory):
    return write_patients(tmp_path_factory.mktemp("patients"), [f"p{n}" for n in range(8)], seed=0)


@pytest.fixture(scope="session")
def strangers(tmp_path_factory):
    return write_patients(tmp_path_factory.mktemp("new"), [f"s{n}" for n in range(6)], seed=1)


@pytest.fixture(scope="session")
def unet_run(patients, tmp_path_factory):
    out = tmp_path_factory.mktemp("unet-run")
    slicewise.fit("unet", patients, out=out, settings=TINY)
    return out
