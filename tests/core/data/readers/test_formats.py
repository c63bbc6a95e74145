import gzip

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK

from slicewise_core.data.options import ReadOptions, View
from slicewise_core.data.readers.formats import is_scan, without_suffix
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError

VALUES = np.random.default_rng(0).integers(0, 900, (12, 12, 7)).astype(np.int16)
TILT = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, 0.1, -0.2), [5, -7, 9])
AFFINE = TILT @ np.diag([1.0, -1.25, 2.0, 1.0])


def opened(source, **options):
    return SliceSet.open(source, labelled=False, options=ReadOptions(**options))


def raw(source, **options):
    return next(opened(source, **options).batches(View(None, raw=True))).pixels[:, 0]


def save(file, values=VALUES, affine=AFFINE):
    nibabel.save(nibabel.Nifti1Image(values, affine), file)
    return file


@pytest.mark.parametrize(
    "name", ["b.hdr", "b.img.gz", "b.mgz", "b.mgh", "b.mha", "b.mhd", "b.nhdr", "b.nrrd"]
)
@pytest.mark.parametrize("packed", [False, True])
def test_every_container_gives_the_same_values_and_grid(tmp_path, name, packed):
    source, folder = save(tmp_path / "a.nii"), tmp_path / "other"
    folder.mkdir()
    if name in ("b.mha", "b.mhd", "b.nhdr", "b.nrrd"):
        SimpleITK.WriteImage(SimpleITK.ReadImage(source), folder / name, packed)
    else:
        save(folder / name)
    np.testing.assert_array_equal(raw(folder), raw(source))
    slices, expected = opened(folder), opened(source).grid(0)
    np.testing.assert_allclose(slices.grid(0).affine, expected.affine, atol=1e-4)
    np.testing.assert_allclose(slices.grid(0, stored=True).affine, AFFINE, atol=1e-4)
    spacing = slices.table[["slice_mm", "row_mm", "column_mm"]]
    np.testing.assert_allclose(spacing, [[2, 1.25, 1]] * 7, atol=1e-4)
    assert slices.files_read() == set(folder.iterdir())


def test_the_grid_says_where_each_pixel_lies(tmp_path):
    file = save(tmp_path / "a.nii")
    for plane in ("axial", "coronal", "sagittal"):
        values, grid = raw(file, plane=plane), opened(file, plane=plane).grid(0)
        indices = np.array(list(np.ndindex(grid.shape)))
        stored = nibabel.affines.apply_affine(np.linalg.inv(AFFINE) @ grid.affine, indices)
        np.testing.assert_array_equal(VALUES[tuple(stored.round().astype(int).T)], values.ravel())


def test_an_edit_to_either_half_of_a_pair_is_seen(tmp_path):
    nibabel.save(nibabel.AnalyzeImage(VALUES, None), tmp_path / "a.hdr")
    before = raw(tmp_path)
    assert "orientation is assumed" in opened(tmp_path).summary()[-1]
    (tmp_path / "a.img").write_bytes((VALUES + 1).tobytes("F"))
    np.testing.assert_array_equal(raw(tmp_path / "a.img"), before + 1)
    (tmp_path / "a.img").unlink()
    with pytest.raises(SlicewiseError, match=r"a\.img is missing"):
        opened(tmp_path)


def test_the_axes_of_a_numpy_file(tmp_path):
    expected = raw(save(tmp_path / "a.nii", affine=np.eye(4)))
    for array, slices in [
        (VALUES, expected),
        (expected, expected),
        (expected[0], expected[:1]),
        (np.dstack([expected[0]] * 3), expected[:1]),
        (np.stack([VALUES, -VALUES]), expected),
    ]:
        np.save(tmp_path / "a.npy", array)
        np.testing.assert_array_equal(raw(tmp_path / "a.npy"), slices)
    assert opened(tmp_path / "a.npy").table["row_mm"].isna().all()
    np.save(tmp_path / "a.npy", np.array([[{}, {}], [{}, {}]]))
    with pytest.raises(SlicewiseError, match="neither a slice nor a volume"):
        opened(tmp_path / "a.npy")


@pytest.mark.parametrize("suffix", [".nii", ".mgz", ".mha", ".nrrd"])
@pytest.mark.parametrize(
    ("shape", "spacing", "wanted", "count"),
    [
        ((12, 40, 40), (5, 1, 1), "axial", 12),
        ((12, 40, 40), (5, 1, 1), "coronal", 12),
        ((12, 40, 40), (5, 1.8, 1.8), "axial", 12),
        ((12, 40, 40), (5, 1.8, 1.8), "coronal", 40),
        ((5, 40, 40), (4, 4, 4), "axial", 5),
        ((30, 40, 44), (1.2, 0.5, 0.5), "axial", 44),
    ],
)
def test_spacing_decides_whether_a_volume_is_recut(tmp_path, suffix, shape, spacing, wanted, count):
    file = save(tmp_path / "a.nii", np.ones(shape, np.int16), np.diag([*spacing, 1]))
    if suffix in (".mha", ".nrrd"):
        SimpleITK.WriteImage(SimpleITK.ReadImage(file), file.with_suffix(suffix))
    elif suffix == ".mgz":
        nibabel.save(nibabel.load(file), file.with_suffix(suffix))
    slices = opened(file.with_suffix(suffix), plane=wanted)
    assert len(slices) == count
    assert ("Kept sagittal" in slices.summary()[-1]) == (count == shape[0])


def test_each_volume_of_a_time_series_is_a_scan_and_the_file_is_decoded_once(tmp_path, monkeypatch):
    monkeypatch.setenv("SLICEWISE_CACHE_GB", "0")
    image = nibabel.Nifti1Image(np.stack([VALUES + n for n in range(20)], -1), AFFINE)
    nibabel.save(image, tmp_path / "a.nii.gz")
    first = raw(tmp_path)
    assert len(first) == 7 and "one volume is read" in opened(tmp_path).summary()[-1]
    image.header.set_xyzt_units("mm", "sec")
    nibabel.save(image, tmp_path / "a.nii.gz")
    np.testing.assert_array_equal(raw(tmp_path, channel="red"), first)
    slices, reads, proxy = opened(tmp_path), [], nibabel.arrayproxy.ArrayProxy
    unscaled = proxy.get_unscaled
    monkeypatch.setattr(proxy, "get_unscaled", lambda self: reads.append(1) or unscaled(self))
    (batch,) = slices.batches(View(None, raw=True))
    np.testing.assert_array_equal(
        batch.pixels[:, 0], np.concatenate([first + n for n in range(20)])
    )
    assert (slices.table["scan"].nunique(), len(reads)) == (20, 1)


def test_files_that_look_like_scans_are_named(tmp_path):
    for label in ("a", "b"):
        (tmp_path / label).mkdir()
        save(tmp_path / label / "1.nii")
    (tmp_path / "a/weights.h5").write_bytes(b"\x89HDF" + bytes(9000))
    assert "not read (1): a/weights.h5" in " ".join(SliceSet.open(tmp_path).summary())
    (tmp_path / "b/2.mnc").write_bytes(b"CDF\1")
    (tmp_path / "c").mkdir()
    (tmp_path / "c/3.mat").write_bytes(bytes(9000))
    with pytest.raises(SlicewiseError, match=r"(?s)2\.mnc: MINC.*3\.mat"):
        SliceSet.open(tmp_path)


def test_names_and_pairs(tmp_path):
    for name in ("a.hdr", "a.img", "b.IMG", "c.mhd", "c.raw", "notes.txt.gz", "a.mat"):
        (tmp_path / name).write_bytes(gzip.compress(b"text"))
    assert {f.name for f in tmp_path.iterdir() if is_scan(tmp_path, f.name)} == {
        "a.hdr",
        "b.IMG",
        "c.mhd",
    }
    names = ("a.b.NII.GZ", "1.2.dcm.gz", "1.2.3", "x.mgz")
    assert list(map(without_suffix, names)) == ["a.b", "1.2", "1.2.3", "x"]


def test_bombs_damage_and_far_data_files_are_named(tmp_path):
    start = "ObjectType = Image\nNDims = 3\nElementType = MET_SHORT\nDimSize = "
    (tmp_path / "bomb.mha").write_text(f"{start}2000 2000 2000\nElementDataFile = LOCAL\n")
    (tmp_path / "far.mhd").write_text(f"{start}2 2 2\nElementDataFile = ../a.raw\n")
    with (tmp_path / "bomb.npy").open("wb") as file:
        header = {"descr": "<i2", "fortran_order": False, "shape": (2000,) * 3}
        np.lib.format.write_array_header_1_0(file, header)
    image = SimpleITK.ReadImage(save(tmp_path / "good.nii"))
    SimpleITK.WriteImage(image, tmp_path / "cut.mha")
    SimpleITK.WriteImage(image, tmp_path / "cut-packed.mha", True)
    nrrd.write(str(tmp_path / "cut.nrrd"), VALUES)
    np.save(tmp_path / "cut.npy", VALUES)
    save(tmp_path / "cut.mgz")
    cut = sorted(file.name for file in tmp_path.glob("cut*"))
    for name in cut:
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-200])
    reasons = dict(SliceSet.open(tmp_path, labelled=False, on_bad="skip").failures)
    assert all("limit" in reasons.pop(name) for name in ("bomb.mha", "bomb.npy"))
    assert "outside its folder" in reasons.pop("far.mhd")
    assert sorted(reasons) == cut
