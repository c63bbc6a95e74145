"""Compare the radiomic features with IBSI's reference values for its digital phantom.

    python scripts/check_ibsi.py FOLDER

FOLDER holds phantom.nii.gz, mask.nii.gz and reference.csv.
"""

import argparse
from pathlib import Path
from typing import Any

import nibabel
import pandas as pd
import torch

from slicewise_core.features.radiomics import Radiomics, Radiomics3D

# IBSI's tags and our names for them, by family.
IBSI_TAGS = {
    ("cm_{}_{}_avg", "glcm"): """joint_max=MaximumProbability joint_avg=JointAverage
        joint_var=SumSquares joint_entr=JointEntropy diff_avg=DifferenceAverage
        diff_var=DifferenceVariance diff_entr=DifferenceEntropy sum_avg=SumAverage
        sum_var=ClusterTendency sum_entr=SumEntropy energy=JointEnergy contrast=Contrast
        dissimilarity=DifferenceAverage inv_diff=Id inv_diff_norm=Idn inv_diff_mom=Idm
        inv_diff_mom_norm=Idmn inv_var=InverseVariance corr=Correlation auto_corr=Autocorrelation
        clust_tend=ClusterTendency clust_shade=ClusterShade clust_prom=ClusterProminence
        info_corr1=Imc1 info_corr2=Imc2""",
    ("rlm_{}_{}_avg", "glrlm"): """sre=ShortRunEmphasis lre=LongRunEmphasis
        lgre=LowGrayLevelRunEmphasis hgre=HighGrayLevelRunEmphasis
        srlge=ShortRunLowGrayLevelEmphasis srhge=ShortRunHighGrayLevelEmphasis
        lrlge=LongRunLowGrayLevelEmphasis lrhge=LongRunHighGrayLevelEmphasis
        glnu=GrayLevelNonUniformity glnu_norm=GrayLevelNonUniformityNormalized
        rlnu=RunLengthNonUniformity rlnu_norm=RunLengthNonUniformityNormalized
        r_perc=RunPercentage gl_var=GrayLevelVariance rl_var=RunVariance rl_entr=RunEntropy""",
    ("szm_{}_{}", "glszm"): """sze=SmallAreaEmphasis lze=LargeAreaEmphasis
        lgze=LowGrayLevelZoneEmphasis hgze=HighGrayLevelZoneEmphasis
        szlge=SmallAreaLowGrayLevelEmphasis szhge=SmallAreaHighGrayLevelEmphasis
        lzlge=LargeAreaLowGrayLevelEmphasis lzhge=LargeAreaHighGrayLevelEmphasis
        glnu=GrayLevelNonUniformity glnu_norm=GrayLevelNonUniformityNormalized
        zsnu=SizeZoneNonUniformity zsnu_norm=SizeZoneNonUniformityNormalized z_perc=ZonePercentage
        gl_var=GrayLevelVariance zs_var=ZoneVariance zs_entr=ZoneEntropy""",
    ("ngt_{}_{}", "ngtdm"): """coarseness=Coarseness contrast=Contrast busyness=Busyness
        complexity=Complexity strength=Strength""",
    ("ngl_{}_{}", "gldm"): """lde=SmallDependenceEmphasis hde=LargeDependenceEmphasis
        lgce=LowGrayLevelEmphasis hgce=HighGrayLevelEmphasis
        ldlge=SmallDependenceLowGrayLevelEmphasis ldhge=SmallDependenceHighGrayLevelEmphasis
        hdlge=LargeDependenceLowGrayLevelEmphasis hdhge=LargeDependenceHighGrayLevelEmphasis
        glnu=GrayLevelNonUniformity dcnu=DependenceNonUniformity
        dcnu_norm=DependenceNonUniformityNormalized gl_var=GrayLevelVariance
        dc_var=DependenceVariance dc_entr=DependenceEntropy""",
    ("ngl_{}_{}", "firstorder"): "glnu_norm=Uniformity",
}
# These have values for the whole volume only.
VOLUME_TAGS = {
    ("morph_{}", "shape"): """volume=MeshVolume vol_approx=VoxelVolume area_mesh=SurfaceArea
        av=SurfaceVolumeRatio sphericity=Sphericity diam=Maximum3DDiameter
        pca_maj_axis=MajorAxisLength pca_min_axis=MinorAxisLength pca_least_axis=LeastAxisLength
        pca_elongation=Elongation pca_flatness=Flatness""",
    ("stat_{}", "firstorder"): """mean=Mean var=Variance skew=Skewness kurt=Kurtosis median=Median
        min=Minimum p10=10Percentile p90=90Percentile max=Maximum iqr=InterquartileRange range=Range
        mad=MeanAbsoluteDeviation rmad=RobustMeanAbsoluteDeviation energy=Energy
        rms=RootMeanSquared""",
    ("ih_{}", "firstorder"): "entropy=Entropy uniformity=Uniformity",
}


def check_ibsi(folder: Path) -> bool:
    """Compare the mean over the phantom's slices, and then its volume, with IBSI's values."""
    load: Any = nibabel.load
    files = [load(folder / f"{name}.nii.gz") for name in ("phantom", "mask")]
    image, mask = (torch.from_numpy(file.get_fdata().T.copy()) for file in files)
    spacing = torch.tensor([files[0].header.get_zooms()[::-1]])
    reference = pd.read_csv(folder / "reference.csv", sep=";", index_col="tag")

    flat, solid = (kind(raw=True, bin_width=1, levels=0) for kind in (Radiomics, Radiomics3D))
    slices = pd.Series(flat(image[:, None], mask[:, None] > 0).mean(0), flat.feature_names)
    volume = pd.Series(solid(image[None, None], mask[None, None] > 0, spacing)[0])
    volume.index = pd.Index(solid.feature_names)
    # Where PyRadiomics' definitions differ: IBSI takes the excess kurtosis, and a sample's variance
    # for the axes.
    volume["original_firstorder_Kurtosis"] -= 3
    voxels = int(mask.count_nonzero())
    volume[volume.index.str.endswith("AxisLength")] *= (voxels / (voxels - 1)) ** 0.5
    results = [
        compare(slices, reference, IBSI_TAGS, "2D"),
        compare(volume, reference, IBSI_TAGS | VOLUME_TAGS, "3D"),
    ]
    return all(results)


def compare(
    ours: pd.Series, reference: pd.DataFrame, tags: dict[tuple[str, str], str], dims: str
) -> bool:
    within = []
    for (pattern, family), pairs in tags.items():
        for short, name in (pair.split("=") for pair in pairs.split()):
            expected, tolerance = reference.loc[tag := pattern.format(short, dims)]
            value = float(f"{ours[f'original_{family}_{name}']:.3g}")  # IBSI gives three digits.
            within.append(abs(value - expected) <= tolerance)
            if not within[-1]:
                print(f"  {tag}: {value}, expected {expected} ± {tolerance}")
    print(f"IBSI phantom, {dims}: {sum(within)} of {len(within)} values within tolerance")
    return all(within)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    raise SystemExit(not check_ibsi(parser.parse_args().folder))
