"""Made-up heads whose only distinguishing mark is their texture, and edits of them."""

import cv2
import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from slicewise_core.data.slices import SliceSet
from slicewise_core.splitting.groups import assign_groups

CPU = torch.device("cpu")
Y, X = np.mgrid[-1:1:96j, -1:1:96j]
RADIUS = np.hypot(Y / 0.9, X / 0.75)


def scan(seed, count, step=1):
    """Slices of a head that has everyone's outline, as if registered, and a texture of its own."""
    noise = np.random.default_rng(seed).normal(size=(count * step, 96, 96))
    texture = gaussian_filter(noise, (1.5, 2, 2), mode="constant")[::step]
    brain = 120 + 35 * texture / texture.std()
    return list(
        np.select([RADIUS < 0.88, RADIUS < 1], [brain, 230], 0).clip(0, 255).astype(np.uint8)
    )


def cohort(patients, count, step=1):
    images = [image for seed in range(patients) for image in scan(seed, count, step)]
    return images, np.repeat(np.arange(patients), count)


def grouped(images, subjects="", device=CPU):
    slices = SliceSet.from_arrays(images)
    slices.table["subject"] = subjects
    return slices, assign_groups(slices, device)


def group(images, subjects="", device=CPU):
    return grouped(images, subjects, device)[1]


def augment(image, rng):
    """Flip, turn, zoom, shear, shift and crop an image, then change its tone and add noise."""
    warp = cv2.getRotationMatrix2D((48, 48), rng.uniform(0, 360), rng.uniform(0.85, 1.2))
    warp += rng.uniform(-1, 1, (2, 3)) * (0.05, 0.05, 6)
    flipped = image[:, :: rng.choice([1, -1])].copy()
    moved = cv2.warpAffine(flipped, warp, (96, 96), borderMode=cv2.BORDER_REPLICATE)
    cropped = moved[rng.integers(10) :, : 96 - rng.integers(10)]
    toned = 255 * (cropped / 255) ** rng.uniform(0.7, 1.4) * rng.uniform(0.5, 1.1)
    return (toned + rng.normal(0, 2, toned.shape)).clip(0, 255).astype(np.uint8)
