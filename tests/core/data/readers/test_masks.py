import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK
from nibabel.processing import resample_from_to
from PIL import Image

from slicewise_core.data.options import View
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError

LESION = np.zeros((20, 24, 8), np.uint8)
LESION[3:8, 12:19, 2:5] = 1
AFFINE = nibabel.affines.from_matvec(np.diag([-1.0, -1.0, 4.0]), [10, 12, -16])
MASK = nibabel.Nifti1Image(LESION, AFFINE)


def opened(folder, mask, scan=None):
    """The scan is 9 on the lesion and 1 elsewhere."""
    nibabel.save(scan or nibabel.Nifti1Image(LESION * 8 + 1, AFFINE), folder / "scan.nii")
    if not isinstance(mask, str):
        nibabel.save(mask, folder / "mask.nii")
        mask = "mask.nii"
    (folder / "list.csv").write_text(f"path,mask\nscan.nii,{mask}\n")
    return SliceSet.open(folder / "list.csv", labelled=False)


def assert_on_the_lesion(slices):
    (batch,) = slices.batches(View(None, raw=True, masks=True))
    np.testing.assert_array_equal(batch.masks, batch.pixels == 9)


def layers(*arrays, axis=-1):
    return nibabel.Nifti1Image(np.stack(arrays, axis), AFFINE)


CORE = LESION * (np.arange(8) == 3)
WAYS = {
    "turned": MASK.as_reoriented([[2, -1], [0, 1], [1, -1]]),
    "cropped": MASK.slicer[2:9, 11:, 1:6],
    "finer": resample_from_to(
        MASK, ((60, 72, 8), AFFINE @ np.diag([1 / 3, 1 / 3, 1, 1])), order=0, mode="nearest"
    ),
    "moved": nibabel.Nifti1Image(np.roll(LESION, -2, 0), MASK.slicer[2:].affine),
    "identity": nibabel.Nifti1Image(LESION, np.eye(4)),
    "spacing only": nibabel.Nifti1Image(LESION, np.diag([1, 1, 4, 1])),
    "no header": nibabel.Nifti1Image(LESION, None),
    "one-hot": layers(1 - LESION, LESION - CORE, CORE),
    "one-hot, background last": layers(LESION, 1 - LESION),
    "one-hot, layers first": layers(1 - LESION, LESION, axis=0),
    "nested layers": layers(0 * LESION, CORE, LESION),
    "probabilities": layers(np.float32(0.9 - 0.8 * LESION), np.float32(0.1 + 0.8 * LESION)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_mask_lands_on_the_lesion(tmp_path, way):
    mask = WAYS[way]
    assert_on_the_lesion(
        opened(tmp_path, nibabel.Nifti1Image(np.float32(mask.dataobj), mask.affine))
    )


def test_slicers_layers_itks_vectors_and_a_bare_array(tmp_path):
    part = MASK.slicer[2:9, 11:, 1:6]
    header = {
        "space": "RAS",
        "space origin": part.affine[:3, 3],
        "kinds": ["list", *["domain"] * 3],
    }
    header["space directions"] = np.vstack([np.full(3, np.nan), part.affine[:3, :3].T])
    stack = np.stack([CORE * 2, (LESION - CORE) * 3, CORE])[:, 2:9, 11:, 1:6]
    nrrd.write(str(tmp_path / "a.seg.nrrd"), stack, header)
    np.save(tmp_path / "b.npy", LESION)
    assert_on_the_lesion(opened(tmp_path, "a.seg.nrrd"))
    assert_on_the_lesion(opened(tmp_path, "b.npy"))
    one_hot = np.stack([(1 - LESION).T, (LESION - CORE).T, CORE.T], -1).astype(np.uint8)
    for scale in (1, 255):
        image = SimpleITK.GetImageFromArray(one_hot * np.uint8(scale), isVector=True)
        SimpleITK.WriteImage(image, tmp_path / "c.mha")
        assert_on_the_lesion(opened(tmp_path, "c.mha"))


@pytest.mark.parametrize("colours", [[(0, 0, 0), (1, 0, 0)], [(0, 0, 255), (255, 0, 0)]])
def test_a_picture_may_be_one_hot(tmp_path, colours):
    shown = LESION[:, :, 3].T
    Image.fromarray(np.uint8(colours)[shown]).save(tmp_path / "mask.png")
    scan = nibabel.Nifti1Image(LESION[:, :, 3] * 8 + 1, AFFINE)
    assert_on_the_lesion(opened(tmp_path, "mask.png", scan))


def test_an_array_in_another_order_is_refused(tmp_path):
    np.save(tmp_path / "mask.npy", LESION.T)
    with pytest.raises(SlicewiseError, match="does not say where"):
        opened(tmp_path, "mask.npy")


def test_a_scan_that_lost_its_header_still_takes_its_mask(tmp_path):
    assert_on_the_lesion(opened(tmp_path, MASK, nibabel.Nifti1Image(LESION * 8 + 1, np.eye(4))))


@pytest.mark.parametrize(
    ("values", "affine", "message"),
    [
        (LESION[2:9], np.eye(4), "does not say where"),
        (LESION[2:9], None, "does not say where"),
        (LESION[2:9], AFFINE, "another shape"),
        (LESION, nibabel.affines.from_matvec(AFFINE[:3, :3], [90, 12, -16]), "outside its scan"),
    ],
)
def test_a_mask_whose_place_is_unknown_is_refused(tmp_path, values, affine, message):
    with pytest.raises(SlicewiseError, match=rf"mask\.nii: .*{message}"):
        opened(tmp_path, nibabel.Nifti1Image(values, affine))
