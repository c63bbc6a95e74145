"""Bias-field correction, by N4."""

import numpy as np

from slicewise_core.features.morphometry.voxels import VOXEL_MM

_SAMPLES = 8000
_KNOT_MM = 100
_ITERATIONS = 20


def correct_bias(image: np.ndarray, tissue: np.ndarray) -> np.ndarray:
    """Divide an image by the smooth field that makes the histogram of `tissue` sharpest."""
    import SimpleITK as sitk  # Slow to import, and not needed for slices.

    step = max(round((tissue.sum() / _SAMPLES) ** (1 / 3)), 1)
    whole, inside = (
        sitk.GetImageFromArray(each) for each in (image, (tissue & (image > 0)).astype(np.uint8))
    )
    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetNumberOfWorkUnits(1)  # So that sums are taken in one order on any machine.
    n4.SetMaximumNumberOfIterations([_ITERATIONS])
    spans = [max(round(side * VOXEL_MM / _KNOT_MM), 1) for side in whole.GetSize()]
    n4.SetNumberOfControlPoints([count + n4.GetSplineOrder() for count in spans])
    n4.Execute(sitk.Shrink(whole, [step] * 3), sitk.Shrink(inside, [step] * 3))
    field = sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(whole))
    return image * np.exp(-field, dtype=np.float32)
