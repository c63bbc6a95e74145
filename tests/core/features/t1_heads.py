"""Drawn T1 heads whose tissues are known."""

import nibabel
import numpy as np
from scipy.spatial.transform import Rotation

# Air, CSF, grey matter, white matter, bone, scalp.
T1 = np.array([0, 28, 70, 100, 12, 150])
PD = np.array([0, 100, 100, 85, 12, 110])
SLAB = (80, 96, 14)


def draw(shape=SLAB, spacing=(2, 2, 2), ventricles=1.0, degrees=(0, 0, 0), shift=(0, 0, 0)):
    """Labels on axes towards the right, front and top: 1 to 3 for tissues, 4 bone, 5 scalp."""
    places = (np.indices(shape).reshape(3, -1).T - (np.array(shape) - 1) / 2) * spacing - shift
    x, y, z = Rotation.from_euler("xyz", degrees, degrees=True).apply(places, inverse=True).T
    wide = 56 - 0.08 * y
    under = 60 * (1 - np.sqrt((x / wide) ** 2 + (y / 70) ** 2 + (z / 52) ** 2))
    cortex = 7 + 3 * np.cos(abs(x) / 5) * np.sin(y / 6 + z / 9)
    labels = np.select(
        [under > cortex, under > 0, under > -2, under > -8, under > -14], [3, 2, 1, 4, 5]
    )
    labels[((abs(x) - 24) / 7) ** 2 + ((y - 14) / 12) ** 2 + ((z + 8) / 9) ** 2 < 1] = 2
    across = (abs(x) - 10 + 0.15 * y) / (5 * ventricles)
    labels[across**2 + ((y + 10) / 28) ** 2 + ((z - 4) / (9 * ventricles)) ** 2 < 1] = 1
    return labels.reshape(shape)


def scan(labels, contrast=T1, bias=0.0, seed=0):
    """The image of some labels, with noise, and a field that grows towards the front."""
    field = np.exp(bias * np.linspace(-1, 1, labels.shape[1]))[:, None]
    noise = np.random.default_rng(seed).normal(0, 2, labels.shape)
    return np.abs(contrast[labels] * field + noise).astype(np.float32)


def save(path, values, spacing=(2, 2, 2)):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, np.diag([*spacing, 1.0])), path)
    return path
