"""Brain extraction, tissues and alignment, on drawn heads."""

import nibabel
import numpy as np
import pytest
import torch
from nibabel.orientations import axcodes2ornt, ornt_transform
from scipy import ndimage

from slicewise_core.errors import SlicewiseError
from slicewise_core.features.morphometry import TissueVolumes, tissue_maps
from slicewise_core.features.morphometry.regions import NAMES, measure_regions
from slicewise_core.features.morphometry.template import Template
from slicewise_core.features.morphometry.tissues import find_brain
from slicewise_core.features.morphometry.voxels import to_cubes
from tests.core.features.t1_heads import PD, draw, save, scan

LABELS = draw()
IN_MAP = np.char.startswith(NAMES, "csf_share")


def brain_of(values):
    return find_brain(values.T, (2, 2, 2))


def dice(found, true):
    return 2 * (found & true).sum() / (found.sum() + true.sum())


@pytest.fixture(scope="module")
def plain():
    return brain_of(scan(LABELS))


@pytest.fixture(scope="module")
def template(plain):
    moved = draw(ventricles=1.3, degrees=(0, 0, 6), shift=(5, -4, 0))
    return Template.of([plain, brain_of(scan(moved))])


def test_a_whole_head_is_measured_through_a_bias_field_on_its_own_grid(tmp_path):
    spacing = (1.5, 2, 3)
    labels = draw((104, 92, 48), spacing, degrees=(8, 0, 5), shift=(3, 0, 0))
    upright = nibabel.load(save(tmp_path / "ras.nii", scan(labels, bias=0.3), spacing))
    turn = ornt_transform(axcodes2ornt("RAS"), axcodes2ornt("PIL"))
    nibabel.save(stored := upright.as_reoriented(turn), tmp_path / "pil.nii")
    maps = tissue_maps(tmp_path / "pil.nii")

    assert maps.labels.shape == stored.shape
    np.testing.assert_allclose(maps.affine, stored.affine)
    found = nibabel.as_closest_canonical(maps.to_nifti()).get_fdata()
    assert not found[labels == 5].any()
    for label, name in ((2, "grey"), (3, "white")):
        assert dice(found == label, labels == label) > 0.9
        true = (labels == label).sum() * np.prod(spacing) / 1000
        assert maps.millilitres[name] == pytest.approx(true, rel=0.08)


def stripped_z_scores(values):
    inside = np.isin(LABELS, (1, 2, 3))
    return inside * (values - values[inside].mean()) / values[inside].std()


@pytest.mark.parametrize(
    "change",
    [
        lambda values: values * 37 - 1000,
        lambda values: values * np.isin(LABELS, (1, 2, 3)),
        lambda values: np.pad(values, 5),
        stripped_z_scores,
    ],
    ids=["rescaled", "stripped", "padded", "stripped z-scores"],
)
def test_scale_skull_and_padding_leave_the_volumes(change, plain):
    found = brain_of(change(scan(LABELS))).millilitres()
    np.testing.assert_allclose(found[1:], plain.millilitres()[1:], rtol=0.04)


def test_resampling_keeps_volumes():
    rng = np.random.default_rng(0)
    for spacing in rng.uniform(0.5, 5, (8, 3)):
        blob = np.pad(rng.random((20, 20, 20)), 8)
        kept = to_cubes(blob, spacing).sum() * 8
        assert kept == pytest.approx(blob.sum() * spacing.prod(), rel=0.02)


@pytest.mark.parametrize(
    ("values", "spacing", "reason"),
    [
        (scan(LABELS, PD), 2, "lacks T1 contrast"),
        (scan(LABELS), np.nan, "no voxel size"),
        (scan(LABELS), 0.002, "under 20 mm"),
        (scan(LABELS), 4, "no brain"),
        (scan(LABELS), 20, "mm apart"),
        (scan(LABELS)[..., :4], 2, "under 8 slices"),
        (np.zeros((40, 40, 20)), 2, "blank"),
        (1.0 - (LABELS > 0), 2, "no brain"),
        (scan(np.zeros((50, 50, 20), int)), 2, "no brain|no brighter"),
    ],
)
def test_what_is_no_t1_head_is_refused_with_its_reason(values, spacing, reason):
    with pytest.raises(SlicewiseError, match=reason):
        find_brain(values.T, [spacing] * 3)


def test_the_module_measures_a_batch(plain):
    volumes = torch.from_numpy(scan(LABELS).T.copy())[None, None]
    csf, grey, white, brain, fraction = TissueVolumes()(volumes, None, torch.full((1, 3), 2.0))[0]
    np.testing.assert_allclose([csf, grey, white], plain.millilitres(), rtol=1e-5)
    np.testing.assert_allclose([brain, fraction], [grey + white, brain / (brain + csf)], rtol=1e-5)


def test_regions_add_up_and_lie_where_they_are_named(plain, template):
    labels = draw(degrees=(0, 0, -8))
    labels[46:54, 66:72] = 1  # Right, and in front.
    brain = brain_of(scan(labels))
    found, usual = (
        dict(zip(NAMES, measure_regions(each, template), strict=True)) for each in (brain, plain)
    )
    volumes = [name for name in NAMES if name.endswith("_ml")]
    by_tissue = np.reshape([found[name] for name in volumes], (3, -1))
    np.testing.assert_allclose(by_tissue.sum(1), brain.millilitres(), rtol=1e-4)
    assert max(volumes, key=lambda name: found[name] - usual[name]).startswith("csf_right_front")


def test_the_map_follows_anatomy_and_not_position(plain, template):
    usual = measure_regions(plain, template)[IN_MAP]
    moved = scan(draw(degrees=(5, -4, 10), shift=(-8, 9, 3)))
    faded = ndimage.shift(np.pad(scan(LABELS), 4), 0.5)
    others = moved, faded, scan(LABELS)[:, ::-1], scan(draw(ventricles=1.4))
    values = [measure_regions(brain_of(each), template) for each in others]
    *same, ill = (np.linalg.norm(each[IN_MAP] - usual) for each in values)
    assert max(same) < ill / 3
    degrees = [each[NAMES.index("alignment_degrees")] for each in values]
    assert degrees[2] == pytest.approx(180, abs=8)


def test_a_brain_that_cannot_be_aligned_is_refused(template):
    labels = LABELS.copy()
    labels[:44] = 0
    with pytest.raises(SlicewiseError, match=r"aligned|was found in it"):
        measure_regions(brain_of(scan(labels)), template)
