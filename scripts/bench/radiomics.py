"""The radiomic features beside PyRadiomics and flash-radiomics."""

import logging
import math
from collections.abc import Iterator
from concurrent.futures import Executor
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.timing import Contest, Entrant, devices
from slicewise_core.data.options import ReadOptions
from slicewise_core.data.slices import SliceSet
from slicewise_core.devices import pixels_per_batch
from slicewise_core.features.radiomics import Radiomics, Radiomics3D
from slicewise_core.ops.head import head_mask

# A slice or a volume, its mask, and its spacing.
Case = tuple[np.ndarray, np.ndarray, np.ndarray]

# By the number of dimensions.
EXTRACTORS = {2: Radiomics(raw=True, millimetres=True), 3: Radiomics3D(raw=True)}


def read_cases(source: Path, dims: int) -> list[Case]:
    options, view = ReadOptions(volumes=dims == 3), EXTRACTORS[dims].view
    slices = SliceSet.open(source, options=options, sequences=["any"], labelled=False)
    spacing = np.nan_to_num(slices.spacing(view), nan=1)
    return [
        (pixels, mask, spacing[row])
        for batch in slices.batches(view)
        if batch.masks is not None
        for row, pixels, mask in zip(batch.rows, batch.pixels[:, 0], batch.masks[:, 0], strict=True)
        if mask.any() and np.ptp(mask.nonzero(), axis=1).all()  # PyRadiomics refuses thin ones.
    ]


def with_head_mask(case: Case) -> Case:
    scaled = torch.from_numpy(case[0] / case[0].max() * 255)
    return case[0], head_mask(scaled[None, None])[0, 0].numpy(), case[2]


@cache
def peer_extractor(package: str, backend: str, dims: int) -> Any:
    """A peer that computes our features and no others."""
    if package == "radiomics":
        from radiomics.featureextractor import RadiomicsFeatureExtractor

        make: Any = RadiomicsFeatureExtractor
    else:
        import flash_radiomics

        make = partial(flash_radiomics.RadiomicsFeatureExtractor, backend=backend, num_threads=1)
    logging.disable(logging.WARNING)
    wanted: dict[str, list[str]] = {}
    for image, family, name in (full.split("_") for full in EXTRACTORS[dims].feature_names):
        if image == "original":
            wanted.setdefault(family, []).append(name)
    extractor = make(additionalInfo=False)
    extractor.enableImageTypeByName("Wavelet")
    extractor.disableAllFeatures()
    extractor.enableFeaturesByName(**wanted)
    return extractor


def peer_features(package: str, backend: str, case: Case) -> list[float]:
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    # On uint8, PyRadiomics' bin edges overflow; on float32 its wavelets lose digits.
    image = SimpleITK.GetImageFromArray(case[0].astype(np.float64))
    mask = SimpleITK.GetImageFromArray(case[1].astype(np.uint8))
    for each in (image, mask):
        each.SetSpacing(case[2][::-1].tolist())
    extractor = peer_extractor(package, backend, case[0].ndim)
    if package == "radiomics":
        found = extractor.execute(image, mask)
    else:  # Its `execute` would also write an HDF5 file.
        found = extractor.extract_from_preprocessed(extractor.preprocess_case(image, mask))
    return [float(found[name]) for name in EXTRACTORS[case[0].ndim].feature_names]


def run_peer(pool: Executor, package: str, backend: str, cases: list[Case]) -> np.ndarray:
    return np.array(list(pool.map(partial(peer_features, package, backend), cases)))


def run_slicewise(device: torch.device, cases: list[Case]) -> np.ndarray:
    extractor = EXTRACTORS[cases[0][0].ndim]
    features = np.empty((len(cases), len(extractor.feature_names)))
    budget = pixels_per_batch(device, extractor.bytes_per_pixel)
    for shape in {case[0].shape for case in cases}:
        alike = [row for row, case in enumerate(cases) if case[0].shape == shape]
        step = max(budget // math.prod(shape), 1)
        for rows in (alike[start : start + step] for start in range(0, len(alike), step)):
            pixels, masks, spacing = (
                torch.from_numpy(np.stack([cases[row][part] for row in rows])).to(device)
                for part in range(3)
            )
            features[rows] = extractor(pixels[:, None], masks[:, None], spacing).cpu().numpy()
    return features


def contests(manifest: Path, counts: list[int], pool: Executor) -> Iterator[Contest]:
    """Time the 2D set on a manifest of slices, or the 3D set on one of volumes."""
    if not find_spec("radiomics"):
        raise SystemExit("Install pyradiomics; see docs/performance.md.")
    whole = SliceSet.open(manifest, labelled=False).table["is_volume"].all()
    tumours = read_cases(manifest, 3 if whole else 2)
    kinds = {"3D" if whole else "tumour": tumours}
    if not whole:
        kinds["whole-head"] = list(map(with_head_mask, tumours))
    # flash-radiomics defines about half of the features differently, so it is only timed.
    flash = partial(Entrant, in_workers=True, checked=False)
    for kind, every in kinds.items():
        for count in counts:
            cases = [every[row] for row in np.arange(count) * len(every) // count]
            peers = [
                Entrant(
                    "PyRadiomics", partial(run_peer, pool, "radiomics", "cpu"), in_workers=True
                ),
            ]
            for device in devices():
                if find_spec("flash_radiomics"):
                    name = "flash-radiomics" + " on CUDA" * (device.type == "cuda")
                    run = partial(run_peer, pool, "flash_radiomics", device.type)
                    peers = [*peers, flash(name, run)]
                ours = Entrant("Slicewise", partial(run_slicewise, device))
                size = cases[0][0].shape[-2]
                yield Contest(
                    f"Radiomics, {kind}",
                    size,
                    cases,
                    device,
                    ours,
                    peers,
                    rtol=1e-4,
                    atol=1e-10,
                    warm_up=256,
                )
