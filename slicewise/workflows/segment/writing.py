"""Masks and overlays as files."""

from pathlib import Path

import numpy as np
from PIL import Image

from slicewise_core.data.readers.geometry import Grid
from slicewise_core.data.threads import map_ahead
from slicewise_core.files import atomic_path


def write_images(targets: list[Path], images: np.ndarray) -> None:
    """Write each of some grey or colour pictures as a PNG."""

    def write(job: tuple[Path, np.ndarray]) -> None:
        with atomic_path(job[0]) as partial:
            Image.fromarray(job[1]).save(partial, compress_level=1)

    list(map_ahead(write, zip(targets, np.ascontiguousarray(images), strict=True)))


def write_nifti(target: Path, labels: np.ndarray, grid: Grid, stored: Grid) -> None:
    """Write a volume's labels with the shape, the order of axes and the affine of its scan's file.

    Args:
        target: A .nii.gz file.
        labels: (slices, H, W).
        grid: Where those lie.
        stored: The same grid, as the scan's file has it.
    """
    import nibabel

    if grid.affine is not None and stored.affine is not None:
        turn = nibabel.io_orientation(np.linalg.solve(stored.affine, grid.affine))
        labels = nibabel.apply_orientation(labels, turn)
    # A scan that states no position gets a mask that states none, and so lies voxel on voxel.
    is_placed = stored.placed or stored.dicom
    image = nibabel.Nifti1Image(labels, stored.affine if is_placed else None)
    if is_placed:
        image.set_qform(stored.affine, "scanner")
        image.set_sform(stored.affine, "scanner")
    if np.isfinite(stored.spacing).all():
        image.header.set_zooms(stored.spacing)
        image.header.set_xyzt_units("mm")
    with atomic_path(target, ".nii.gz") as partial:
        nibabel.save(image, partial)
