"""The radiomic features beside PyRadiomics and flash-radiomics."""

import logging
from collections.abc import Iterator
from concurrent.futures import Executor
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.timing import Contest, Entrant, devices
from slicewise_core.data.slices import SliceSet
from slicewise_core.devices import pixels_per_batch
from slicewise_core.features.radiomics import Radiomics
from slicewise_core.ops.head import head_mask

Case = tuple[np.ndarray, np.ndarray]

EXTRACTOR = Radiomics(raw=True)


def read_cases(source: Path) -> list[Case]:
    slices = SliceSet.open(source, labelled=False)
    batches = slices.batches(EXTRACTOR.view)
    return [
        (pixels, mask)
        for batch in batches
        if batch.masks is not None
        for pixels, mask in zip(batch.pixels[:, 0], batch.masks[:, 0], strict=True)
        if mask.any(0).sum() > 1 and mask.any(1).sum() > 1  # PyRadiomics refuses the others.
    ]


def with_head_mask(case: Case) -> Case:
    scaled = torch.from_numpy(case[0] / case[0].max() * 255)
    return case[0], head_mask(scaled[None, None])[0, 0].numpy()


@cache
def peer_extractor(package: str, backend: str) -> Any:
    """A peer that computes our 474 features and no others."""
    if package == "radiomics":
        from radiomics.featureextractor import RadiomicsFeatureExtractor

        make: Any = RadiomicsFeatureExtractor
    else:
        import flash_radiomics

        make = partial(flash_radiomics.RadiomicsFeatureExtractor, backend=backend, num_threads=1)
    logging.disable(logging.WARNING)
    wanted: dict[str, list[str]] = {}
    for image, family, name in (full.split("_") for full in EXTRACTOR.feature_names):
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
    extractor = peer_extractor(package, backend)
    if package == "radiomics":
        found = extractor.execute(image, mask)
    else:  # Its `execute` would also write an HDF5 file.
        found = extractor.extract_from_preprocessed(extractor.preprocess_case(image, mask))
    return [float(found[name]) for name in EXTRACTOR.feature_names]


def run_peer(pool: Executor, package: str, backend: str, cases: list[Case]) -> np.ndarray:
    return np.array(list(pool.map(partial(peer_features, package, backend), cases)))


def run_slicewise(device: torch.device, cases: list[Case]) -> np.ndarray:
    features = np.empty((len(cases), len(EXTRACTOR.feature_names)))
    budget = pixels_per_batch(device, EXTRACTOR.bytes_per_pixel)
    for shape in {pixels.shape for pixels, _ in cases}:
        alike = [row for row, (pixels, _) in enumerate(cases) if pixels.shape == shape]
        step = max(budget // (shape[0] * shape[1]), 1)
        for rows in (alike[start : start + step] for start in range(0, len(alike), step)):
            pixels, masks = (
                torch.from_numpy(np.stack([cases[row][part] for row in rows]))[:, None].to(device)
                for part in (0, 1)
            )
            features[rows] = EXTRACTOR(pixels, masks).cpu().numpy()
    return features


def contests(manifest: Path, counts: list[int], pool: Executor) -> Iterator[Contest]:
    if not (find_spec("radiomics") and find_spec("flash_radiomics")):
        raise SystemExit("Install pyradiomics and flash-radiomics; see docs/performance.md.")
    tumours = read_cases(manifest)
    # flash-radiomics defines about half of the features differently, so it is only timed.
    flash = partial(Entrant, in_workers=True, checked=False)
    for kind, every in (("tumour", tumours), ("whole-head", list(map(with_head_mask, tumours)))):
        for count in counts:
            cases = [every[row] for row in np.arange(count) * len(every) // count]
            peers = [
                Entrant(
                    "PyRadiomics", partial(run_peer, pool, "radiomics", "cpu"), in_workers=True
                ),
                flash("flash-radiomics", partial(run_peer, pool, "flash_radiomics", "cpu")),
            ]
            for device in devices():
                if device.type == "cuda":
                    on_gpu = partial(run_peer, pool, "flash_radiomics", "cuda")
                    peers = [*peers, flash("flash-radiomics on CUDA", on_gpu)]
                ours = Entrant("Slicewise", partial(run_slicewise, device))
                size = cases[0][0].shape[0]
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
