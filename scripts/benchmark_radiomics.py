"""Check the radiomic features against IBSI and PyRadiomics, then time them beside both peers.

    python scripts/benchmark_radiomics.py MANIFEST --ibsi FOLDER

MANIFEST lists slices with their masks. FOLDER holds the IBSI digital phantom as phantom.nii.gz
and mask.nii.gz, and reference.csv. docs/radiomics.md says how to install the peers.
Run it on an idle machine: torch's threads wait for each other whenever one of them loses its core.
"""

import argparse
import logging
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from slicewise_core.data.slices import SliceSet
from slicewise_core.features.radiomics import Radiomics
from slicewise_core.ops.head import head_mask

Case = tuple[np.ndarray, np.ndarray]
Run = Callable[[list[Case]], np.ndarray]

RELATIVE_TOLERANCE = 1e-4
ZERO = 1e-10  # Below this, a value is rounding error around zero.
EXTRACTOR = Radiomics(raw=True)

# IBSI's tags and our names for them, by family.
IBSI_TAGS = {
    ("cm_{}_2D_avg", "glcm"): """joint_max=MaximumProbability joint_avg=JointAverage
        joint_var=SumSquares joint_entr=JointEntropy diff_avg=DifferenceAverage
        diff_var=DifferenceVariance diff_entr=DifferenceEntropy sum_avg=SumAverage
        sum_var=ClusterTendency sum_entr=SumEntropy energy=JointEnergy contrast=Contrast
        dissimilarity=DifferenceAverage inv_diff=Id inv_diff_norm=Idn inv_diff_mom=Idm
        inv_diff_mom_norm=Idmn inv_var=InverseVariance corr=Correlation auto_corr=Autocorrelation
        clust_tend=ClusterTendency clust_shade=ClusterShade clust_prom=ClusterProminence
        info_corr1=Imc1 info_corr2=Imc2""",
    ("rlm_{}_2D_avg", "glrlm"): """sre=ShortRunEmphasis lre=LongRunEmphasis
        lgre=LowGrayLevelRunEmphasis hgre=HighGrayLevelRunEmphasis
        srlge=ShortRunLowGrayLevelEmphasis srhge=ShortRunHighGrayLevelEmphasis
        lrlge=LongRunLowGrayLevelEmphasis lrhge=LongRunHighGrayLevelEmphasis
        glnu=GrayLevelNonUniformity glnu_norm=GrayLevelNonUniformityNormalized
        rlnu=RunLengthNonUniformity rlnu_norm=RunLengthNonUniformityNormalized
        r_perc=RunPercentage gl_var=GrayLevelVariance rl_var=RunVariance rl_entr=RunEntropy""",
    ("szm_{}_2D", "glszm"): """sze=SmallAreaEmphasis lze=LargeAreaEmphasis
        lgze=LowGrayLevelZoneEmphasis hgze=HighGrayLevelZoneEmphasis
        szlge=SmallAreaLowGrayLevelEmphasis szhge=SmallAreaHighGrayLevelEmphasis
        lzlge=LargeAreaLowGrayLevelEmphasis lzhge=LargeAreaHighGrayLevelEmphasis
        glnu=GrayLevelNonUniformity glnu_norm=GrayLevelNonUniformityNormalized
        zsnu=SizeZoneNonUniformity zsnu_norm=SizeZoneNonUniformityNormalized z_perc=ZonePercentage
        gl_var=GrayLevelVariance zs_var=ZoneVariance zs_entr=ZoneEntropy""",
    ("ngt_{}_2D", "ngtdm"): """coarseness=Coarseness contrast=Contrast busyness=Busyness
        complexity=Complexity strength=Strength""",
    ("ngl_{}_2D", "gldm"): """lde=SmallDependenceEmphasis hde=LargeDependenceEmphasis
        lgce=LowGrayLevelEmphasis hgce=HighGrayLevelEmphasis
        ldlge=SmallDependenceLowGrayLevelEmphasis ldhge=SmallDependenceHighGrayLevelEmphasis
        hdlge=LargeDependenceLowGrayLevelEmphasis hdhge=LargeDependenceHighGrayLevelEmphasis
        glnu=GrayLevelNonUniformity dcnu=DependenceNonUniformity
        dcnu_norm=DependenceNonUniformityNormalized gl_var=GrayLevelVariance
        dc_var=DependenceVariance dc_entr=DependenceEntropy""",
    ("ngl_{}_2D", "firstorder"): "glnu_norm=Uniformity",
}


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


def check_ibsi(folder: Path) -> bool:
    """Compare the mean over the phantom's slices with IBSI's slice-wise reference values."""
    import nibabel

    load: Any = nibabel.load
    image, mask = (
        torch.from_numpy(load(folder / f"{name}.nii.gz").get_fdata().T.copy())[:, None]
        for name in ("phantom", "mask")
    )
    extractor = Radiomics(raw=True, bin_width=1, levels=0)
    ours = dict(zip(extractor.feature_names, extractor(image, mask > 0).mean(0), strict=True))
    reference = pd.read_csv(folder / "reference.csv", sep=";", index_col="tag")
    within = []
    for (pattern, family), pairs in IBSI_TAGS.items():
        for tag, name in (pair.split("=") for pair in pairs.split()):
            expected, tolerance = reference.loc[pattern.format(tag)]
            value = float(f"{ours[f'original_{family}_{name}']:.3g}")  # IBSI gives three digits.
            within.append(abs(value - expected) <= tolerance)
            if not within[-1]:
                print(f"  {pattern.format(tag)}: {value}, expected {expected} ± {tolerance}")
    print(f"IBSI phantom: {sum(within)} of {len(within)} slice-wise values within tolerance")
    return all(within)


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


def run_peer(pool: ProcessPoolExecutor, *peer: str) -> Run:
    return lambda cases: np.array(list(pool.map(partial(peer_features, *peer), cases)))


def run_slicewise(device: str, cases: list[Case]) -> np.ndarray:
    """From host arrays to host features, so the copy back also waits for the device."""
    features = np.empty((len(cases), len(EXTRACTOR.feature_names)))
    for shape in {pixels.shape for pixels, _ in cases}:
        rows = [row for row, (pixels, _) in enumerate(cases) if pixels.shape == shape]
        pixels, masks = (
            torch.from_numpy(np.stack([cases[row][part] for row in rows]))[:, None].to(device)
            for part in (0, 1)
        )
        features[rows] = EXTRACTOR(pixels, masks).cpu().numpy()
    return features


def check_agreement(title: str, cases: list[Case], runs: dict[str, Run]) -> bool:
    """Compare everything with PyRadiomics. This is also the warm-up."""
    results = {name: run(cases) for name, run in runs.items()}
    expected, agrees = results.pop("PyRadiomics"), True
    for name, found in results.items():
        error = abs(found - expected) / np.maximum(abs(expected), ZERO / RELATIVE_TOLERANCE)
        good = (error <= RELATIVE_TOLERANCE).all(0)
        print(
            f"{name}, {len(cases)} {title} masks: {good.sum()} of {len(good)} features agree "
            f"with PyRadiomics on every slice; worst relative error {error.max():.1e}"
        )
        agrees &= bool(good.all()) or not name.startswith("Slicewise")
    return agrees


def time_runs(title: str, cases: list[Case], runs: dict[str, Run], repeats: int) -> None:
    """Take turns, so that a busy moment does not fall on one contender alone."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            start = time.perf_counter()
            run(cases)
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        leads = "; ".join(
            f"{other / median:.1f}× {peer}"
            for peer, other in medians.items()
            if name.startswith("Slicewise") and not peer.startswith("Slicewise")
        )
        print(f"| {title} | {len(cases)} | {name} | {1e3 * median / len(cases):.2f} | {leads} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest", type=Path, help="slices with a mask column")
    parser.add_argument("--ibsi", type=Path, help="the folder of the IBSI digital phantom")
    parser.add_argument("--slices", type=int, nargs="+", default=[1, 64], help="counts to time")
    parser.add_argument("--repeats", type=int, default=3, help="0 checks agreement only")
    args = parser.parse_args()
    if args.ibsi and not check_ibsi(args.ibsi):
        raise SystemExit("The features differ from IBSI's.")
    if not (find_spec("radiomics") and find_spec("flash_radiomics")):
        raise SystemExit("Install pyradiomics and flash-radiomics; see docs/radiomics.md.")
    tumours = read_cases(args.manifest)
    if not tumours:
        raise SystemExit(f"{args.manifest} has no masks.")
    heads = [with_head_mask(case) for case in tumours[:: max(1, len(tumours) // 32)]]
    work = {"tumour": tumours, "whole-head": heads}

    # One single-threaded process per core is the peers' fastest use of a machine.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    torch.set_num_threads(cores or 1)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        runs: dict[str, Run] = {
            "PyRadiomics": run_peer(pool, "radiomics", "cpu"),
            "flash-radiomics": run_peer(pool, "flash_radiomics", "cpu"),
            "Slicewise": partial(run_slicewise, "cpu"),
        }
        if torch.cuda.is_available():
            runs["flash-radiomics CUDA"] = run_peer(pool, "flash_radiomics", "cuda")
            runs["Slicewise CUDA"] = partial(run_slicewise, "cuda")
        agreements = [check_agreement(title, cases, runs) for title, cases in work.items()]
        if not all(agreements):
            raise SystemExit("The features differ from PyRadiomics', so they were not timed.")
        if not args.repeats:
            return
        print(f"\n{cores} cores, medians of {args.repeats} runs\n")
        print("| Masks | Slices | Tool | ms per slice | Speed |\n|---|---|---|---|---|")
        for title, cases in work.items():
            for count in args.slices:
                spread = np.arange(count) * len(cases) // count
                time_runs(title, [cases[row] for row in spread], runs, args.repeats)
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated() / 2**20
        print(f"\nSlicewise's peak on {torch.cuda.get_device_name()}: {peak:,.0f} MiB")


if __name__ == "__main__":
    main()
