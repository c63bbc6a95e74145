"""Slicewise's features, written with OpenCV, PyWavelets, scikit-image and SciPy, without torch.

As a script it is the peer of `slicewise features`: peers.py WORK LIST_OF_FILES OUT.parquet
"""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np
import pywt
from PIL import Image
from skimage.feature import graycomatrix, graycoprops

cv2.setNumThreads(1)  # One process per core is these libraries' fastest use of a machine.

ANGLES = np.arange(4) * np.pi / 4
PROPERTIES = ("contrast", "dissimilarity", "homogeneity", "ASM", "energy", "correlation", "entropy")
SHARES = np.array([2, 5, 10, 25, 50, 75, 90, 95, 98, 99.5]) / 100
HEAD = 128


@cache
def jet() -> np.ndarray:
    from matplotlib import colormaps

    return colormaps["jet"](range(256), bytes=True)[:, :3].T.copy()


def texture(codes: np.ndarray, levels: int) -> np.ndarray:
    counts = graycomatrix(codes, [1], ANGLES, levels, symmetric=True)
    return np.stack([graycoprops(counts, name)[0] for name in PROPERTIES], 1)


def moments(values: np.ndarray) -> list[float]:
    mean = values.mean()
    deviations = values - mean
    squares = deviations * deviations
    variance = squares.mean()
    if variance < 1e-12:
        return [mean, 0, 0, 0]
    third, fourth = (squares * deviations).mean(), (squares * squares).mean()
    return [mean, variance, third / variance**1.5, fourth / variance**2 - 3]


def pooled(image: np.ndarray, side: int) -> np.ndarray:
    return cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)


def cells(image: np.ndarray, side: int) -> np.ndarray:
    """Means over whole pixels, in cells that overlap where `side` does not divide the image."""
    low, high = (
        np.arange(side) * len(image) // side,
        -(-np.arange(1, side + 1) * len(image) // side),
    )
    sums = cv2.integral(image)
    strips = sums[high] - sums[low]
    return (strips[:, high] - strips[:, low]) / np.outer(high - low, high - low)


def ranked(image: np.ndarray) -> np.ndarray:
    return np.sort(image, None)[[-1, -2, -4, -8, -16, -32]]


def asymmetry(image: np.ndarray) -> np.ndarray:
    return np.abs(image - image[:, ::-1])[:, : image.shape[1] // 2]


def shape(region: np.ndarray) -> list[float]:
    found, step = cv2.moments(region.T.astype(np.uint8)), 2 / (len(region) - 1)
    if not (area := found["m00"]):
        return [0] * 10
    orders = ("20", "11", "02", "30", "21", "12", "03")
    central = [found[f"mu{pq}"] / area * step ** sum(map(int, pq)) for pq in orders]
    return [area / region.size, *(found[m] / area * step - 1 for m in ("m10", "m01")), *central]


def crop(grey: np.ndarray) -> tuple[np.ndarray, list[int]]:
    tissue, box, picks = grey > 20, [], []
    for axis in (1, 0):
        occupied = np.flatnonzero(np.count_nonzero(tissue, axis) > 0.02 * len(grey))
        low, high = (occupied[0], occupied[-1] + 1) if len(occupied) else (0, len(grey))
        box += [low, high]
        picks.append(low + (2 * np.arange(HEAD) + 1) * (high - low) // (2 * HEAD))
    return grey.take(picks[0], 0).take(picks[1], 1), box


def fesae_features(pixels: np.ndarray) -> np.ndarray:
    smooth, step = cv2.medianBlur(pixels, 3), max(len(pixels) // 56, 1)
    head, box = crop(smooth)
    channels = [cv2.LUT(head, table / np.float32(255)) for table in jet()]
    counts = cv2.calcHist([head], [0], None, [256], [0, 256]).ravel()
    tissue = counts[21:].cumsum()
    percentiles = 21 + tissue.searchsorted(SHARES.astype(np.float32) * tissue[-1])
    coarse_colours = (jet()[:, 4::8] // 32).repeat(8, 1)

    fine = pooled(head.astype(np.float32), 32) / np.float32(percentiles[4])
    scales = fine, pooled(fine, 16)
    transforms = [pywt.wavedec2(channel, "haar", level=2) for channel in channels]
    approximations = [pooled(transform[0], 16) for transform in transforms]
    strength = np.array(
        [
            [[pooled(np.abs(t[level][band]), 4) for t in transforms] for band in range(3)]
            for level in (1, 2)
        ]
    )
    blocks = [
        [moments(channel) for channel in channels],
        np.sqrt(counts.reshape(32, 8).sum(1) / head.size),
        percentiles,
        [cells(cv2.LUT(smooth[::step, ::step], table / np.float32(255)), 7) for table in jet()],
        texture(head >> 3, 32),
        [texture(cv2.LUT(head, table), 8) for table in coarse_colours],
        np.array(box) / len(pixels),
        [shape(fine > np.float32(level)) for level in (0.25, 0.7, 1.15, 1.4)],
        [ranked(each) for each in scales],
        [ranked(each - cv2.blur(each, (3, 3), borderType=cv2.BORDER_CONSTANT)) for each in scales],
        [ranked(asymmetry(each)) for each in scales],
        [pooled(each, 8) for each in approximations],
        [ranked(each) for each in approximations],
        [ranked(asymmetry(each)) for each in approximations],
        np.sqrt(strength.reshape(-1, 2, 2, 2, 2).mean((2, 4))),
        np.sqrt(strength.sum(1)),
    ]
    return np.concatenate([np.ravel(block) for block in blocks], dtype=np.float32)


def stacking_features(pixels: np.ndarray) -> np.ndarray:
    from scipy import stats

    values = pixels.ravel().astype(np.float64)
    first_order = values.mean(), values.var(), stats.skew(values), stats.kurtosis(values)
    return np.array([*first_order, values.std(), *texture(pixels, 256).mean(0)])


def on_stored(
    features: Callable[[np.ndarray], np.ndarray], store: Path, rows: Sequence[int]
) -> np.ndarray:
    """Workers map the slices from a file, so that sending them costs the peer nothing."""
    slices = np.load(store, mmap_mode="r")
    return np.array([features(np.array(slices[row % len(slices), 0])) for row in rows])


def read(path: str) -> np.ndarray:
    """Slicewise's intensity rule, and its resize, which OpenCV does not have."""
    grey = cv2.imread(path, cv2.IMREAD_GRAYSCALE)
    assert grey is not None, path
    below = cv2.calcHist([grey], [0], None, [256], [0, 256]).ravel().astype(np.int64).cumsum()
    low, high = below.searchsorted([grey.size // 1000, grey.size - 1 - grey.size // 1000], "right")
    table = ((np.arange(256) - low) * 255 / max(high - low, 1) + 0.501).clip(0, 255)
    stretched = Image.fromarray(cv2.LUT(grey, table.astype(np.uint8)))
    return np.array(stretched.resize((224, 224), Image.Resampling.BILINEAR))


def file_features(work: str, path: str) -> np.ndarray:
    return {"fesae": fesae_features, "stacking": stacking_features}[work](read(path))


if __name__ == "__main__":
    import pandas as pd

    work, manifest, out = sys.argv[1:]
    paths = pd.read_csv(manifest)["path"]
    if work == "fesae":
        jet()
    with ProcessPoolExecutor(int(os.environ["PEER_CORES"])) as pool:
        rows = pool.map(partial(file_features, work), paths, chunksize=32)
        table = pd.DataFrame(np.array(list(rows)))
    table.rename(columns=str).assign(path=paths).to_parquet(out)
