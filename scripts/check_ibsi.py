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

from slicewise_core.features.radiomics import Radiomics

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


def check_ibsi(folder: Path) -> bool:
    """Compare the mean over the phantom's slices with IBSI's slice-wise reference values."""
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    raise SystemExit(not check_ibsi(parser.parse_args().folder))
