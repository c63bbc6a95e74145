import gzip
from itertools import permutations, product

import nibabel
import nrrd
import numpy as np
import pytest
from PIL import Image

from slicewise_core.data.options import ReadOptions, View
from slicewise_core.data.readers.geometry import select_slices
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError

# Axial slices as viewed: upwards, then front to back, then the patient's right to left.
AXIAL = np.random.default_rng(0).integers(-40, 300, (5, 12, 9)).clip(0, 255).astype(np.uint8)
LPS = np.diag([-1.0, -1.0, 3.0, 1.0])


def read(file, raw=False, **options):
    slices = SliceSet.open(file, labelled=False, options=ReadOptions(**options))
    return next(slices.batches(View(None, raw))).pixels[:, 0]


def save(file, axial=AXIAL):
    file.parent.mkdir(exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(axial.T, LPS), file)
    return file


def test_all_48_storage_orders_give_the_same_slices(tmp_path):
    image = nibabel.Nifti1Image(AXIAL.T, LPS)
    for n, turn in enumerate(product(permutations(range(3)), product((1, -1), repeat=3))):
        turned = image.as_reoriented(np.array(turn).T)
        nibabel.save(turned, tmp_path / f"{n}.nii")
        header = {"space": "RAS", "space directions": turned.affine[:3, :3].T}
        nrrd.write(str(tmp_path / f"{n}.nrrd"), np.asarray(turned.dataobj), header)
    np.testing.assert_array_equal(read(tmp_path), np.tile(AXIAL, (96, 1, 1)))


def test_other_planes_have_the_top_of_the_head_up(tmp_path):
    file = save(tmp_path / "a.nii.gz")
    np.testing.assert_array_equal(read(file, plane="coronal")[0], AXIAL[::-1, -1, :])
    np.testing.assert_array_equal(read(file, plane="sagittal")[0], AXIAL[::-1, :, -1])


@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2", "ascii"])
@pytest.mark.parametrize("space", [{}, {"space": "left-posterior-superior"}])
def test_nrrd_encodings(tmp_path, encoding, space):
    header = {"encoding": encoding} | space | ({"space directions": np.eye(3)} if space else {})
    nrrd.write(str(tmp_path / "a.nrrd"), AXIAL.T.astype(np.int16), header)
    np.testing.assert_array_equal(read(tmp_path), AXIAL)


def test_a_z_scored_volume_is_scaled_as_a_whole(tmp_path):
    dimmed = AXIAL.copy()
    dimmed[2] //= 4
    scored = ((dimmed - dimmed.mean()) / dimmed.std()).astype(np.float32)
    file = save(tmp_path / "a.nii.gz", scored)
    np.testing.assert_array_equal(read(file), dimmed)
    np.testing.assert_array_equal(read(file, raw=True), scored)
    np.testing.assert_array_equal(read(file, slices="2"), dimmed[2:3])


def test_nifti_2_with_a_slope_and_a_tilt(tmp_path):
    tilt = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.3, 0.2, -0.3))
    image = nibabel.Nifti2Image(AXIAL.T, tilt @ LPS)
    image.header.set_slope_inter(2, -7)
    nibabel.save(image, tmp_path / "a.nii.gz")
    np.testing.assert_array_equal(read(tmp_path, raw=True), AXIAL * 2.0 - 7)


def test_of_four_dimensions_the_channel_picks_one(tmp_path):
    file = save(tmp_path / "a.nii.gz", np.stack([AXIAL, 255 - AXIAL]))
    np.testing.assert_array_equal(read(file), AXIAL)
    np.testing.assert_array_equal(read(file, channel="green"), 255 - AXIAL)


def test_a_lone_slice_equals_its_png_in_any_plane(tmp_path):
    picture = AXIAL[0]
    Image.fromarray(picture).save(tmp_path / "a.png")
    colours = np.ascontiguousarray(np.dstack([picture.T] * 3))
    coronal = np.array([[-1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
    ways = [
        (picture.T, LPS),
        (picture.T[..., None], LPS),
        (picture.T[..., None], coronal),
        (picture.T[::-1, ::-1, None], np.eye(4)),
        (colours.view([("R", "u1"), ("G", "u1"), ("B", "u1")]), LPS),
        (picture, np.eye(4)),
        (picture, None),
    ]
    for n, (array, affine) in enumerate(ways):
        nibabel.save(nibabel.Nifti1Image(array, affine), tmp_path / f"{n}.nii")
    nrrd.write(str(tmp_path / "a.nrrd"), picture.T)
    for plane in ("axial", "sagittal"):
        np.testing.assert_array_equal(read(tmp_path, plane=plane), [picture] * (len(ways) + 2))


def test_the_file_is_the_scan_and_blank_ends_are_not_trained_on(tmp_path):
    padded = np.pad(AXIAL, ((2, 1), (0, 0), (0, 0)))
    padded[4] = 0
    save(tmp_path / "sick" / "a.nii", padded)
    table = SliceSet.open(tmp_path).table
    assert table["slice"].tolist() == [2, 3, 4, 5, 6]
    assert table["blank"].tolist() == [False, False, True, False, False]
    assert set(table["scan"]) == {"sick/a.nii"}
    assert len(SliceSet.open(tmp_path, labelled=False)) == 8
    assert len(SliceSet.open(tmp_path, options=ReadOptions(slices="0:"))) == 8


def test_a_manifest_picks_slices_and_a_mask_follows_its_own_header(tmp_path):
    save(tmp_path / "a.nii")
    mask = nibabel.Nifti1Image((AXIAL.T > 99).astype(np.uint8) * 4, LPS)
    nibabel.save(nibabel.as_closest_canonical(mask), tmp_path / "m.nii.gz")
    manifest = tmp_path / "manifest.csv"
    manifest.write_text("path,label,mask,slice\na.nii,x,m.nii.gz,3\na.nii,y,m.nii.gz,1\n")
    (batch,) = SliceSet.open(manifest).batches(View(None, masks=True))
    np.testing.assert_array_equal(batch.pixels[:, 0], AXIAL[[3, 1]])
    np.testing.assert_array_equal(batch.masks[:, 0], AXIAL[[3, 1]] > 99)
    manifest.write_text("path,label,slice\na.nii,x,5\n")
    with pytest.raises(SlicewiseError, match="no slice 5, only 0 to 4"):
        SliceSet.open(manifest)


def test_slice_selections():
    expected = {"all": range(8), "3": [3], "-1": [7], "50%": [4], "100%": [7], "8": []}
    expected |= {"1:7:2": [1, 3, 5], "25%:75%": [2, 3, 4, 5], ":2": [0, 1], "::4": [0, 4]}
    for selection, positions in expected.items():
        assert list(select_slices(selection, 8)) == list(positions)
    for selection in ("", "middle", "1:2:0", "1-4"):
        with pytest.raises(SlicewiseError, match="25%:75%"):
            select_slices(selection, 8)


def test_bombs_and_damage_are_named(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    (tmp_path / "bomb.nii.gz").write_bytes(gzip.compress(header.binaryblock))
    start = "NRRD0004\ntype: uchar\ndimension: 3\nencoding: gzip\nsizes: "
    (tmp_path / "bomb.nrrd").write_text(f"{start}2000 2000 2000\n\n")
    (tmp_path / "liar.nrrd").write_bytes(f"{start}2 2 2\n\n".encode() + gzip.compress(bytes(2**25)))
    (tmp_path / "apart.nrrd").write_text(f"{start}2 2 2\ndata file: other.raw\n\n")
    for name in ("cut.nii", "cut.nii.gz"):
        (tmp_path / name).write_bytes(save(tmp_path / name).read_bytes()[:-30])
    save(tmp_path / "good.nii")
    reasons = dict(SliceSet.open(tmp_path, labelled=False, on_bad="skip").failures)
    assert all("limit" in reasons.pop(name) for name in ("bomb.nii.gz", "bomb.nrrd", "liar.nrrd"))
    assert "other.raw is missing" in reasons.pop("apart.nrrd")
    assert list(reasons) == ["cut.nii", "cut.nii.gz"]
