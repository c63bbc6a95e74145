"""Other radiomics libraries, each asked for our features or for its nearest to them.

It imports nothing of Slicewise, since some of them need another Python. As a script:

    radiomics_peers.py files SPEC.json MANIFEST OUT.parquet   the peer of `slicewise features`
    radiomics_peers.py serve SPEC.json CASES.npz OUT.npy      a turn for each count on its input
"""

import json
import logging
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

# Maps a slice or a volume, its mask and its spacing to features.
Measure = Callable[[np.ndarray, np.ndarray, np.ndarray], list[float]]

BIN_WIDTH, WAVELET = 25, "coif1"
_REACH = 4  # Of that wavelet, in voxels.


def _like_pyradiomics(extractor: Any, execute: Callable[..., Any], names: list[str]) -> Measure:
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    wanted: dict[str, list[str]] = {}
    for image, family, name in (full.split("_") for full in names):
        if image == "original":
            wanted.setdefault(family, []).append(name)
    extractor.enableImageTypeByName("Wavelet")
    extractor.disableAllFeatures()
    extractor.enableFeaturesByName(**wanted)

    def measure(values: np.ndarray, mask: np.ndarray, spacing: np.ndarray) -> list[float]:
        # On uint8, PyRadiomics' bin edges overflow; on float32 its wavelets lose digits.
        pair = [*map(SimpleITK.GetImageFromArray, (values.astype(float), mask.astype(np.uint8)))]
        for each in pair:
            each.SetSpacing(spacing[::-1].tolist())
        found = execute(*pair)
        return [float(found[name]) for name in names]

    return measure


def pyradiomics(names: list[str], device: str) -> Measure:
    from radiomics.featureextractor import RadiomicsFeatureExtractor

    extractor = RadiomicsFeatureExtractor(additionalInfo=False)
    return _like_pyradiomics(extractor, extractor.execute, names)


def flash(names: list[str], device: str) -> Measure:
    from flash_radiomics import RadiomicsFeatureExtractor

    extractor = RadiomicsFeatureExtractor(backend=device, num_threads=1, additionalInfo=False)

    def execute(*pair: Any) -> Any:  # Its own `execute` would also write an HDF5 file.
        return extractor.extract_from_preprocessed(extractor.preprocess_case(*pair))

    return _like_pyradiomics(extractor, execute, names)


def pictologics(names: list[str], device: str) -> Measure:
    """IBSI's fuller set of features, on the same nine images."""
    from pictologics import Image, RadiomicsPipeline

    def step(name: str, **params: Any) -> dict[str, Any]:
        return {"step": name, "params": params}

    pipeline = RadiomicsPipeline(load_standard=False)
    images = ["original", *map("".join, product("LH", repeat=3))]
    for image in images:
        families = ["intensity", "histogram", "texture"] + ["morphology"] * (image == "original")
        band = step("filter", type="wavelet", wavelet=WAVELET, level=1, decomposition=image)
        # Its bins need a fixed start, below any value of the image.
        start = -5 * BIN_WIDTH * (image not in ("original", "LLL"))
        bins = step("discretise", method="FBS", bin_width=BIN_WIDTH, min_val=start)
        steps = [band, bins, step("extract_features", families=families)]
        pipeline.add_config(image, steps[image == "original" :])

    def measure(values: np.ndarray, mask: np.ndarray, spacing: np.ndarray) -> list[float]:
        pair = (Image(each, tuple(spacing), (0, 0, 0)) for each in (values, mask.view(np.uint8)))
        found = pipeline.run(*pair, config_names=images)
        pipeline.clear_log()
        return [value for image in images for value in found[image]]

    return measure


def fastrad(names: list[str], device: str) -> Measure:
    """It has no wavelets, so PyWavelets makes the bands, of the region's box alone."""
    import pywt
    import torch
    from fastrad import FeatureExtractor, FeatureSettings, Mask, MedicalImage

    texture = ["firstorder", "glcm", "glrlm", "glszm", "gldm", "ngtdm"]
    on_original, on_band = (
        FeatureExtractor(FeatureSettings(classes, BIN_WIDTH, device))
        for classes in (["shape", *texture], texture)
    )

    def measure(values: np.ndarray, mask: np.ndarray, spacing: np.ndarray) -> list[float]:
        box = tuple(slice(max(at.min() - _REACH, 0), at.max() + _REACH) for at in mask.nonzero())
        even = [(0, side % 2) for side in mask[box].shape]
        values, mask = np.pad(values[box], even, "edge"), np.pad(mask[box], even)
        region, found = Mask(torch.from_numpy(mask).float(), tuple(spacing)), []
        for image in (values, *pywt.swtn(values, WAVELET, 1)[0].values()):
            scan = MedicalImage(torch.from_numpy(image), tuple(spacing))
            found += (on_original if image is values else on_band).extract(scan, region).values()
        return found

    return measure


PEERS = {
    "radiomics": pyradiomics,
    "flash_radiomics": flash,
    "pictologics": pictologics,
    "fastrad": fastrad,
}


@cache
def _peer(spec: str) -> Measure:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    package, names, device = json.loads(Path(spec).read_text())
    return PEERS[package](names, device)


@cache
def _cases(store: str) -> list[np.ndarray]:
    return list(np.load(store).values())


def _on_stored(spec: str, store: str, row: int) -> list[float]:
    return _peer(spec)(*_cases(store)[3 * row : 3 * row + 3])


def _on_files(spec: str, path: str, mask: str) -> list[float]:
    from PIL import Image

    values, region = (np.asarray(Image.open(each).convert("L")) for each in (path, mask))
    return _peer(spec)(values, region > 0, np.ones(2))


def serve(spec: str, store: str, out: str) -> None:
    """Each worker has its imports, compiled code and cases ready before the first turn ends."""
    answers, sys.stdout = sys.stdout, sys.stderr
    context, cores = multiprocessing.get_context("spawn"), int(os.environ["PEER_CORES"])
    with ProcessPoolExecutor(cores, context, _on_stored, (spec, store, 0)) as pool:
        for count in sys.stdin:
            np.save(out, list(pool.map(partial(_on_stored, spec, store), range(int(count)))))
            print("done", file=answers, flush=True)


def files(spec: str, manifest: str, out: str) -> None:
    import pandas as pd

    listed = pd.read_csv(manifest)
    with ProcessPoolExecutor(int(os.environ["PEER_CORES"])) as pool:
        rows = pool.map(partial(_on_files, spec), listed["path"], listed["mask"], chunksize=8)
        pd.DataFrame(list(rows)).rename(columns=str).to_parquet(out)


if __name__ == "__main__":
    {"serve": serve, "files": files}[sys.argv[1]](*sys.argv[2:])
