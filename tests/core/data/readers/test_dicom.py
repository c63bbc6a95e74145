import struct

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.encaps import encapsulate

from slicewise_core.data.options import ReadOptions, View
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError

AXIAL = np.random.default_rng(0).integers(-40, 300, (4, 40, 36)).clip(0, 255).astype(np.uint8)
AXIAL[1] //= 3
DEEP = AXIAL.astype(np.uint16) * 16
UPRIGHT = [1, 0, 0, 0, 1, 0]


def dataset_of(values, photometric="MONOCHROME2", **tags):
    dataset = Dataset()
    dataset.SOPClassUID = uid.MRImageStorage
    dataset.set_pixel_data(np.ascontiguousarray(values), photometric, min(12, 8 * values.itemsize))
    dataset.update(tags)
    return dataset


def write(file, dataset):
    file.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(file, enforce_file_format=True)


def write_series(folder, stack=DEEP, series="1.2.3", cosines=UPRIGHT, step=(0, 0, 5), **tags):
    """File names and instance numbers both disagree with the positions."""
    for n, (name, values) in enumerate(zip("cadb", stack, strict=True)):
        place = {"ImageOrientationPatient": cosines, "ImagePositionPatient": [n * x for x in step]}
        dataset = dataset_of(
            values, SeriesInstanceUID=series, InstanceNumber=9 - n, **place, **tags
        )
        write(folder / name, dataset)


def read(source, raw=False, **options):
    slices = SliceSet.open(source, labelled=False, options=ReadOptions(**options))
    pixels = next(slices.batches(View(None, raw))).pixels[:, 0]
    return pixels[np.argsort(slices.table["slice"].to_numpy(), kind="stable")]


def lossless_jpeg(values):
    """JPEG process 14 with the left neighbour as predictor, and a 4-bit code per category."""
    values = values.astype(int)
    predicted = np.column_stack([np.r_[2**11, values[:-1, 0]], values[:, :-1]])
    bits = ""
    for difference in (values - predicted).ravel().tolist():
        size = abs(difference).bit_length()
        extra = difference if difference > 0 else difference + 2**size - 1
        bits += f"{size << size | extra:0{4 + size}b}"
    bits += "1" * (-len(bits) % 8)
    scan = int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    frame = struct.pack(">HHBHH4B", 0xFFC3, 11, 12, *values.shape, 1, 1, 0x11, 0)
    table = b"\xff\xc4\0\x20\0" + bytes([0, 0, 0, 13, *[0] * 12, *range(13)])
    return b"\xff\xd8" + frame + table + b"\xff\xda\0\x08\1\1\0\1\0\0" + scan + b"\xff\xd9"


def test_every_encoding_of_a_slice_gives_the_same_pixels(tmp_path):
    write(tmp_path / "no-extension", dataset_of(DEEP[0]))
    write(tmp_path / "inverted.dcm", dataset_of(4095 - DEEP[0], "MONOCHROME1"))
    write(tmp_path / "signed.dcm", dataset_of(2040 - DEEP[0].astype(np.int16), "MONOCHROME1"))
    write(tmp_path / "slope.dcm", dataset_of(4095 - DEEP[0], RescaleSlope=-2, RescaleIntercept=5))
    write(tmp_path / "rgb.dcm", dataset_of(np.dstack([AXIAL[0]] * 3), "RGB"))
    write(tmp_path / "turned", dataset_of(DEEP[0].T, ImageOrientationPatient=[0, 1, 0, 1, 0, 0]))
    for syntax in (uid.RLELossless, uid.JPEG2000Lossless, uid.JPEGLSLossless):
        dataset = dataset_of(DEEP[0])
        dataset.compress(syntax)
        write(tmp_path / syntax, dataset)
    dataset = dataset_of(DEEP[0])
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    write(tmp_path / "deflated.dcm", dataset)
    dataset.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
    dataset.PixelData = encapsulate([lossless_jpeg(DEEP[0])])
    write(tmp_path / "lossless.dcm", dataset)
    bare = dataset_of(DEEP[0])
    del bare.file_meta
    pydicom.dcmwrite(tmp_path / "no-preamble", bare, implicit_vr=True)
    np.testing.assert_array_equal(read(tmp_path), [AXIAL[0]] * 12)
    np.testing.assert_array_equal(read(tmp_path / "slope.dcm", True)[0], 5 - 2.0 * (4095 - DEEP[0]))


def test_a_series_is_ordered_by_position_and_scaled_as_a_whole(tmp_path):
    write_series(tmp_path, PatientID="007")
    table = SliceSet.open(tmp_path, labelled=False).table
    assert table.sort_values("slice")["path"].tolist() == list("cadb")
    assert set(table["subject"]) == {"007"}
    np.testing.assert_array_equal(read(tmp_path), AXIAL)
    np.testing.assert_array_equal(read(tmp_path, slices="1:3"), AXIAL[1:3])


@pytest.mark.parametrize("plane", ["axial", "coronal", "sagittal"])
def test_a_series_and_its_nifti_agree(tmp_path, plane):
    write_series(tmp_path / "series")
    nibabel.save(nibabel.Nifti1Image(DEEP.T, np.diag([-1, -1, 5, 1])), tmp_path / "a.nii")
    expected = read(tmp_path / "a.nii", plane=plane)
    np.testing.assert_array_equal(read(tmp_path / "series", plane=plane), expected)
    (tmp_path / "list.csv").write_text("path,slice\nseries,2\n")
    np.testing.assert_array_equal(read(tmp_path / "list.csv", plane=plane), expected[2:3])


def test_a_thin_sagittal_series_keeps_its_plane(tmp_path):
    write_series(tmp_path, cosines=[0, 1, 0, 0, 0, -1], step=(-5, 0, 0))
    np.testing.assert_array_equal(read(tmp_path), AXIAL)


def test_enhanced_frames_have_their_own_position_and_slope(tmp_path):
    def group(**sequences):
        outer = Dataset()
        for name, tags in sequences.items():
            setattr(outer, name, [Dataset()])
            outer[name][0].update(tags)
        return outer

    order = [2, 0, 3, 1]
    dataset = dataset_of(np.stack([DEEP[n] >> n for n in order]))
    dataset.SharedFunctionalGroupsSequence = [
        group(PlaneOrientationSequence={"ImageOrientationPatient": UPRIGHT})
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        group(
            PlanePositionSequence={"ImagePositionPatient": [0, 0, n]},
            PixelValueTransformationSequence={"RescaleSlope": 2**n},
        )
        for n in order
    ]
    write(tmp_path / "a.dcm", dataset)
    np.testing.assert_array_equal(read(tmp_path, raw=True), DEEP)


@pytest.mark.parametrize(
    ("ids", "subjects"),
    [
        (["ANON1", "ANON2", "ANON1"], 2),
        (["Anonymous", "anonymous", "P9"], 3),
        (["", "", ""], 3),
        (["study-x"] * 3, 3),
    ],
)
def test_placeholder_ids_and_shared_uids_do_not_join_patients(tmp_path, ids, subjects):
    for folder, patient in zip(("sick/1", "sick/2", "well/3"), ids, strict=True):
        write_series(tmp_path / folder, PatientID=patient)
    table = SliceSet.open(tmp_path).table
    assert table["subject"].nunique() == subjects
    assert table["slice"].tolist() == [1, 3, 0, 2] * 3


def test_every_bad_file_of_a_series_is_named_and_the_rest_kept(tmp_path):
    write_series(tmp_path)
    for name in "ab":
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-100])
    slices = SliceSet.open(tmp_path, labelled=False, on_bad="skip")
    assert [failure.path for failure in slices.failures] == ["a", "b"]
    assert slices.table["path"].tolist() == ["c", "d"]


def test_a_huge_file_is_refused_by_its_header(tmp_path):
    write(tmp_path / "a.dcm", dataset_of(DEEP[0], Rows=60_000, Columns=60_000))
    with pytest.raises(SlicewiseError, match="limit of 36,000,000 pixels"):
        read(tmp_path)
