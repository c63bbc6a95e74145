"""A scan's brain mask and tissue maps, on its own grid."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slicewise_core.data.options import ReadOptions
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.volumes import as_stored
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.morphometry.extractors import TissueVolumes
from slicewise_core.features.morphometry.tissues import find_brain
from slicewise_core.features.morphometry.voxels import from_cubes
from slicewise_core.ops.tissue import TISSUES


@dataclass(frozen=True)
class TissueMaps:
    """What `alzheimer` finds in a scan. Arrays have the file's own axes, as nibabel reads them.

    Attributes:
        shares: (3, X, Y, Z), the share of CSF, grey matter and white matter in each voxel.
        affine: From a voxel's index to millimetres towards the right, front and top.
        millilitres: The volume of `csf`, `grey` and `white`.
    """

    shares: np.ndarray
    affine: np.ndarray
    millilitres: dict[str, float]

    @property
    def brain(self) -> np.ndarray:
        """The brain mask, with its fluid."""
        return self.shares.sum(0) >= 0.5

    @property
    def labels(self) -> np.ndarray:
        """Each voxel's main tissue: 0 outside the brain, 1 CSF, 2 grey and 3 white matter."""
        return (self.shares.argmax(0) + 1).astype(np.uint8) * self.brain

    def to_nifti(self) -> Any:
        """The `labels` as a nibabel image, to lay over the scan in a viewer."""
        import nibabel

        return nibabel.Nifti1Image(self.labels, self.affine)


def tissue_maps(scan: str | Path) -> TissueMaps:
    """Find the brain and its tissues in one T1 volume.

    Args:
        scan: A volume's file, or the folder of a DICOM series.
    """
    slices = SliceSet.open(scan, options=ReadOptions(volumes=True), labelled=False)
    if len(slices) > 1 or len(slices.sequences) > 1:
        raise SlicewiseError(f"{scan} holds several volumes. Give one T1 volume.")
    values, spacing = TissueVolumes().load(slices, 0)
    try:
        brain = find_brain(values, spacing)
    except SlicewiseError as error:
        raise SlicewiseError(f"Cannot measure {scan}: {error}.") from error
    grid = slices.grid(0, stored=True)
    shares = [as_stored(from_cubes(each, spacing, values.shape), grid) for each in brain.tissues()]
    affine = np.diag([*grid.spacing, 1]) if grid.affine is None else grid.affine
    volumes = dict(zip(TISSUES, brain.millilitres().tolist(), strict=True))
    return TissueMaps(np.stack(shares), affine, volumes)
