"""Python calls, from uint8 slices on the host to features on the host."""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from pathlib import Path

import kornia
import numpy as np
import ptwt
import torch
from torch import Tensor

from bench import peers
from bench.timing import CORES, Contest, Entrant
from slicewise_core.devices import pixels_per_batch
from slicewise_core.features.fesae import FESAEFeatures
from slicewise_core.features.glcm_statistics import GlcmStatistics
from slicewise_core.ops.glcm import FOUR_ANGLES, glcm, pixel_pairs
from slicewise_core.ops.median import median_filter
from slicewise_core.ops.wavelet import dwt2

EXTRACTORS = {
    "fesae": (
        "FESAE features",
        FESAEFeatures,
        peers.fesae_features,
        "OpenCV + PyWavelets + scikit-image",
    ),
    "stacking": (
        "Twelve features",
        GlcmStatistics,
        peers.stacking_features,
        "scikit-image + SciPy",
    ),
}
LEVELS = 32


@torch.inference_mode()
def in_batches(
    work: Callable[[Tensor], Tensor],
    bytes_per_pixel: int,
    slices: Tensor,
    device: torch.device,
    rows: range,
) -> np.ndarray:
    """Apply `work` to `rows`, which wrap around the end of `slices`."""
    step = max(pixels_per_batch(device, bytes_per_pixel) // slices[0].numel(), 1)
    results, start = [], rows.start
    while start < rows.stop:
        batch = slices[start % len(slices) :][: min(step, rows.stop - start)]
        results.append(work(batch.to(device, non_blocking=True)))
        start += len(batch)
    return torch.cat(results).cpu().numpy()


def in_pool(
    pool: Executor, features: Callable[[np.ndarray], np.ndarray], store: Path, rows: range
) -> np.ndarray:
    work = partial(peers.on_stored, features, store)
    if len(rows) == 1:
        return work(rows)
    shares = np.array_split(rows, min(len(rows), 4 * CORES))
    return np.concatenate(list(pool.map(work, shares)))


def _summary(approximation: Tensor, details: list, counts: Tensor) -> Tensor:
    """A few values of each result: enough to compare, and too few to cost time."""
    bands = [approximation, *(band for level in details for band in level)]
    middles = [band[:, 0, band.shape[-2] // 2] for band in bands]
    return torch.cat([*middles, counts[..., 8, :].flatten(1)], 1)


def our_ops(slices: Tensor) -> Tensor:
    smooth = median_filter(slices)
    return _summary(*dwt2(smooth), glcm(smooth >> 3, levels=LEVELS, symmetric=False))


def plain_ops(slices: Tensor) -> Tensor:
    smooth = kornia.filters.median_blur(slices.float(), 3, border_type="replicate")
    approximation, *details = ptwt.wavedec2(smooth, "haar", mode="symmetric", level=2)
    codes, cells = smooth.long() >> 3, len(slices) * LEVELS**2
    starts = torch.arange(0, cells, LEVELS**2, device=slices.device).view(-1, 1, 1, 1)
    counts = [
        (starts + first * LEVELS + second).flatten().bincount(minlength=cells)
        for first, second in (pixel_pairs(codes, offset) for offset in FOUR_ANGLES)
    ]
    return _summary(
        approximation, details, torch.stack([each.view(-1, LEVELS, LEVELS) for each in counts], 1)
    )


def contest(work: str, store: Path, count: int, device: torch.device, pool: Executor) -> Contest:
    slices = torch.from_numpy(np.load(store))
    slices = slices.pin_memory() if device.type == "cuda" else slices
    if work == "ops":
        title = "Median, DWT and GLCM"
        ours = partial(in_batches, our_ops, 24, slices, device)
        plain = partial(in_batches, plain_ops, 64, slices, device)
        peer = Entrant("kornia + ptwt + bincount", plain)
    else:
        title, make, features, name = EXTRACTORS[work]
        extractor = make(size=slices.shape[-1]).to(device)
        ours = partial(in_batches, extractor, extractor.bytes_per_pixel, slices, device)
        peer = Entrant(name, partial(in_pool, pool, features, store), in_workers=count > 1)
    return Contest(
        title, slices.shape[-1], range(count), device, Entrant("Slicewise", ours), [peer]
    )
