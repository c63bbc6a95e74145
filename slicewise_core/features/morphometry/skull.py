"""Brain extraction: growing the brain out from its white matter, as far as the skull."""

import numpy as np
from scipy import ndimage

from slicewise_core.features.morphometry.voxels import (
    VOXEL_MM,
    blur,
    close,
    depth,
    fill,
    grow,
    main_pieces,
    nearest_in,
    shrink,
)

# Intensities, as shares of white matter's. Below lie fluid and bone; above, fat and marrow.
DARKEST_TISSUE, BRIGHTEST_TISSUE = 0.55, 1.35

_WIDEST_MARGIN = 1 - DARKEST_TISSUE
_WIDEST_SULCUS_MM = 20


def field_of_view(image: np.ndarray) -> np.ndarray:
    """Where a scan has data, and not the zeros that masking or resampling leaves."""
    return fill(close(image > 0, VOXEL_MM))


def without_faded_edge(image: np.ndarray, core: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Peel off a field of view the layers of brain that interpolation has mixed with zeros."""
    near = grow(core, 10)
    usual = image[near & seen].mean()
    for _ in range(5):
        inner = shrink(seen, VOXEL_MM)
        edge = image[near & seen & ~inner]
        if len(edge) < 500 or edge.mean() > 0.85 * usual:
            break
        seen = inner
    return seen


def with_surroundings(image: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Add the zeros around a brain that has no skull, but not those beyond a cut through it."""
    if not (edge := seen & ~shrink(seen, VOXEL_MM)).any():
        return seen
    # Only a cut lays white matter bare.
    is_cut = blur(edge & (image > 0.9), 8) > 0.15 * blur(edge, 8)
    return seen | ~is_cut[nearest_in(edge)]


def head_core(image: np.ndarray) -> np.ndarray:
    """The thick parts of what is bright: mostly brain, since the scalp is thin."""
    bright = image > 0.4 * np.median(image[image >= image.mean()])
    return main_pieces(shrink(bright, 4), 0.25)


def white_level(values: np.ndarray) -> float:
    """The commonest value in the brightest third of some brain tissue."""
    least, most = np.percentile(values, [65, 99.5])
    counts, edges = np.histogram(values, 256, (0, 1.5 * most))
    counts = ndimage.gaussian_filter1d(counts.astype(float), 3) * (edges[1:] >= least)
    return float(edges[counts.argmax() :][:2].mean())


def brain_mask(image: np.ndarray, core: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Find the brain, with the fluid in its ventricles and sulci and a voxel of that around it.

    Args:
        image: A T1 scan in which white matter is 1.
        core: Its `head_core`.
        seen: Its `field_of_view`. The result may reach past it.
    """
    # What lies at the edge of the field of view is continued past it, so that a head or a
    # ventricle which that edge cuts open is still closed.
    nearest = nearest_in(seen)
    under_skin = depth(_between(main_pieces(image > 0.3, 0.1)[nearest]))
    # Where tissues differ little, so does the skull from them, and the seeds' range is narrower.
    margin = np.clip(2.5 * (1 - np.percentile(image[core], 25)), 0.15, _WIDEST_MARGIN)
    solid, white = _ranges(image, margin)
    # Erosion cuts the thin bridges to the scalp and the eyes.
    seeds = _deep_pieces(main_pieces(shrink(solid, 4) & shrink(white, 2), 0.1), under_skin)
    solid, white = _ranges(image, _WIDEST_MARGIN)
    paths = shrink(solid, 2) | white
    cortex = (image > DARKEST_TISSUE - 0.1) & (image < BRIGHTEST_TISSUE)

    def grown(within: np.ndarray, steps: int) -> np.ndarray:
        gyri = ndimage.binary_dilation(seeds, iterations=steps, mask=paths & within)
        return ndimage.binary_dilation(gyri, iterations=2, mask=cortex & within)

    within = seen
    # A few steps reach nearly all the tissue that there is, unless there is a scalp.
    if grown(seen, 12)[image > DARKEST_TISSUE].mean() < 0.88:
        scalp = seen & ((under_skin <= 4) | (image > BRIGHTEST_TISSUE)) & ~grow(seeds, 8)
        within = _inside_skull(image, seeds, scalp)
    brain = fill(close(grown(within, 30)[nearest], _WIDEST_SULCUS_MM / 2))
    return brain | (grow(brain, VOXEL_MM) & (image < DARKEST_TISSUE))


def _ranges(image: np.ndarray, margin: float) -> tuple[np.ndarray, np.ndarray]:
    """What is within a margin of white matter's level, and the brighter part of that."""
    not_fat = image < min(1 + margin, BRIGHTEST_TISSUE)
    return not_fat & (image > 1 - margin), not_fat & (image > 1 - margin / 2)


def _between(mask: np.ndarray) -> np.ndarray:
    """What has the mask on both sides, across the head or along it."""
    spans = [
        np.logical_or.accumulate(mask, axis)
        & np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
        for axis in (1, 2)
    ]
    return spans[0] | spans[1]


def _deep_pieces(mask: np.ndarray, under_skin: np.ndarray) -> np.ndarray:
    """Drop pieces that lie far shallower than the deepest, as the fat of the neck does."""
    pieces, count = ndimage.label(mask)
    depths = np.array([0, *ndimage.mean(under_skin, pieces, range(1, count + 1))])
    return mask & (depths >= 0.5 * depths.max())[pieces]


def _inside_skull(image: np.ndarray, seeds: np.ndarray, scalp: np.ndarray) -> np.ndarray:
    """Flood from the white matter and from the scalp. They meet where it is darkest: in bone."""
    import SimpleITK as sitk  # Slow to import, and not needed for slices.

    heights = (255 - 160 * image).clip(0, 255).astype(np.uint8)
    markers = np.select([seeds, scalp], [1, 2]).astype(np.uint8)
    basins = sitk.MorphologicalWatershedFromMarkers(
        sitk.GetImageFromArray(heights), sitk.GetImageFromArray(markers), markWatershedLine=False
    )
    return sitk.GetArrayFromImage(basins) == 1
