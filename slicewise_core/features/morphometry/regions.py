"""What is measured of a brain once it is aligned: volumes by region, and a map of its CSF."""

from itertools import product

import numpy as np
from scipy import ndimage

from slicewise_core.errors import SlicewiseError
from slicewise_core.features.morphometry.alignment import Moving
from slicewise_core.features.morphometry.template import Template
from slicewise_core.features.morphometry.tissues import Brain
from slicewise_core.features.morphometry.voxels import VOXEL_ML, blur
from slicewise_core.ops.tissue import TISSUES

_PARTS = ("left", "right"), ("back", "middle", "front"), ("lower", "upper"), ("outer", "inner")
_MIDDLE_MM, _OUTER_MM = 30, 20
REGIONS = ["_".join(words) for words in product(*_PARTS)]

_STEP_MM, _BLUR_MM = 6, 3
_REACH_MM = np.array([72, 90, 72])
# How much the template's value counts at a place, beside a scan that shows all of the place.
_TEMPLATE_WEIGHT = 0.1

_LEAST_CORRELATION, _LEAST_COVERAGE, _MOST_MISSED = 0.75, 0.25, 0.3


def _lattice() -> np.ndarray:
    """(N, 3) places in one half of a rounded box that holds any brain."""
    up, front, side = (np.arange(-each, each + 1, _STEP_MM) for each in _REACH_MM)
    places = np.array(list(product(up, front, side[side >= 0])))
    return places[(abs(places / _REACH_MM) ** 3).sum(1) <= 1]


_PLACES = _lattice()
CHECKS = [f"alignment_{name}" for name in ("correlation", "degrees", "coverage", "missed")]
NAMES = [
    *(f"{tissue}_{region}_ml" for tissue in TISSUES for region in REGIONS),
    *CHECKS,
    *(
        f"csf_share_side{side}_{'back' if y < 0 else 'front'}{abs(y)}_"
        f"{'down' if z < 0 else 'up'}{abs(z)}"
        for z, y, side in _PLACES
    ),
]


def measure_regions(brain: Brain, template: Template) -> np.ndarray:
    """Return the values that `NAMES` names, or say why the brain cannot be aligned."""
    moving, tissues = Moving(brain), brain.tissues()
    pose, _, correlation = moving.align(template.target)
    seen, inside, csf = moving.resample((brain.seen, brain.mask, tissues[0]), pose, template.sure)
    coverage = inside.sum() / max(template.sure.sum(), 1)
    missed = 1 - inside.sum() / max(seen.sum(), 1)
    if correlation < _LEAST_CORRELATION:
        raise SlicewiseError(
            f"it could not be aligned to the training scans (correlation {correlation:.2f})"
        )
    if coverage < _LEAST_COVERAGE or missed > _MOST_MISSED:
        raise SlicewiseError(f"only {coverage:.0%} of the training scans' brain was found in it")
    regions = _regions(moving.places(np.argwhere(brain.mask), pose), template)
    volumes = [np.bincount(regions, each[brain.mask], len(REGIONS)) * VOXEL_ML for each in tissues]
    degrees = np.degrees(np.linalg.norm(pose[3:6]))
    checks = correlation, degrees, coverage, missed
    return np.concatenate([*volumes, checks, _csf_map(inside, csf, template)])


def _regions(places: np.ndarray, template: Template) -> np.ndarray:
    """The number among `REGIONS` of each place."""
    up, front, right = places.T
    is_inner = template.target.at(template.depth, places) > _OUTER_MM
    parts = right > 0, np.digitize(front, [-_MIDDLE_MM, _MIDDLE_MM]), up > 0, is_inner
    return np.ravel_multi_index(parts, [len(words) for words in _PARTS])


def _csf_map(inside: np.ndarray, csf: np.ndarray, template: Template) -> np.ndarray:
    """The share of CSF around each place, over both sides.

    It is taken as a difference from the template, so that where a scan shows no brain it gets
    the usual value, and a field of view is not mistaken for anatomy.
    """

    def around(values: np.ndarray) -> np.ndarray:
        indices = template.target.indices(_PLACES).T
        both = blur(values + values[..., ::-1], _BLUR_MM) / 2
        return ndimage.map_coordinates(both, indices, order=1)

    whole, excess = around(template.sure * 1.0), around(csf - inside * template.csf)
    shown = (around(inside) + _TEMPLATE_WEIGHT * whole) / (1 + _TEMPLATE_WEIGHT)
    shares = around(template.csf * template.sure) + whole * excess / np.maximum(shown, 1e-6)
    return np.where(whole > 0.05, shares, 0)
