"""Radiomics in millimetres, against values that PyRadiomics 3.0.1 gave for the same inputs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from slicewise_core.data.phantoms import draw_subject
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.radiomics import Radiomics, Radiomics3D, measurement

REFERENCE = json.loads(Path(__file__).with_name("pyradiomics_millimetres.json").read_text())


def draw(shape, seed=0):
    """Noisy values, and a ragged ellipsoid that reaches the edges."""
    rng = np.random.RandomState(seed)
    axes = np.meshgrid(*(np.linspace(-1, 1, side) * (side > 1) for side in shape), indexing="ij")
    radius = np.sqrt(sum(axis**2 for axis in axes))
    values = np.round(200 - 90 * radius + rng.normal(0, 40, shape))
    return values, radius + rng.normal(0, 0.25, shape) < 0.8


def batch(array, device="cpu"):
    return torch.tensor(array, device=device)[None, None]


@pytest.mark.parametrize("case", REFERENCE.values(), ids=REFERENCE)
def test_values_are_those_of_pyradiomics(case, device):
    values, mask = draw(case["shape"])
    if "only_slice" in case:
        mask[np.arange(len(mask)) != case["only_slice"]] = False
    radiomics = (Radiomics3D if values.ndim == 3 else Radiomics)(raw=True, **case["settings"])
    spacing = torch.tensor([case["spacing"]], dtype=torch.float64, device=device)
    features = radiomics(batch(values, device), batch(mask, device), spacing)[0].tolist()
    found = dict(zip(radiomics.feature_names, features, strict=True))
    assert len(found) == case["count"]
    assert {name: found[name] for name in case["values"]} == pytest.approx(case["values"], rel=1e-5)


@pytest.mark.parametrize("resample_mm", [None, 1.5])
def test_a_row_depends_on_neither_its_batch_nor_its_bucket(resample_mm, monkeypatch, device):
    drawn = [draw((6, 9, 8), seed) for seed in range(3)]
    values, masks = (torch.cat([batch(each[part], device) for each in drawn]) for part in (0, 1))
    masks[1, :, :3] = masks[2, ..., 4:] = False
    spacing = torch.tensor([[1, 1, 1], [3, 1, 0.5], [2, 2, 1]], device=device)
    radiomics = Radiomics3D(resample_mm=resample_mm)
    together = radiomics(values, masks, spacing)
    monkeypatch.setattr(measurement, "_bucket_size", lambda _: 1)
    torch.testing.assert_close(radiomics(values, masks, spacing), together, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("resample_mm", [None, 0.7, 30])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 5), (4, 7, 6)])
def test_degenerate_volumes_and_masks_give_finite_values(shape, resample_mm, device):
    one, two = torch.zeros(2, *shape, dtype=torch.bool)
    one[0, 0, 0] = two[0, 0, 0] = two[-1, -1, -1] = True
    masks = torch.stack([one & False, one, two, one | True])[:, None].to(device)
    values = batch(draw(shape)[0], device).expand_as(masks)
    radiomics = Radiomics3D(filters=["gradient"], resample_mm=resample_mm)
    assert radiomics(values, masks).isfinite().all()
    assert radiomics(values[:1] * 0).isfinite().all()


def test_without_a_mask_the_largest_bright_piece_is_measured():
    volume = batch(draw_subject("tumour", 5, 64, np.random.default_rng(0)))
    radiomics = Radiomics3D(levels=0)
    found = dict(zip(radiomics.feature_names, radiomics(volume)[0].tolist(), strict=True))
    assert found["original_firstorder_Median"] == pytest.approx(215, abs=3)
    assert found["original_shape_VoxelVolume"] > 200


def test_a_grid_that_is_too_fine_is_refused():
    with pytest.raises(SlicewiseError, match="Raise resample_mm"):
        Radiomics3D(resample_mm=1e-3)(*map(batch, draw((5, 6, 7))))
    with pytest.raises(SlicewiseError, match="positive"):
        Radiomics3D(resample_mm=0)
