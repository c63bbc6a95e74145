import gzip
import shutil
import struct

import dcm2niix
import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image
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


def group(**sequences):
    outer = Dataset()
    for name, tags in sequences.items():
        setattr(outer, name, [Dataset()])
        outer[name][0].update(tags)
    return outer


def test_enhanced_frames_have_their_own_position_and_slope(tmp_path):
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


def write_volumes(folder, volumes, each, order=None, **tags):
    """One series of several volumes. `each` gives a volume's own tags."""
    places = [(v, z) for v in range(len(volumes)) for z in range(len(volumes[v]))]
    for instance, (v, z) in enumerate(sorted(places, key=order), 1):
        own = {"SeriesInstanceUID": "1.2.3", "InstanceNumber": instance, "Modality": "MR"}
        own |= {"ImageOrientationPatient": UPRIGHT, "ImagePositionPatient": [3, 4, 5 * z]}
        own |= {"PixelSpacing": [2, 1.5], "SliceThickness": 5, **tags, **each(v)}
        write(folder / f"{z}_{v}.dcm", dataset_of(volumes[v][z], **own))


def volumes_in(source, **options):
    """Each scan's raw values, by the name of its first file."""
    slices = SliceSet.open(source, labelled=False, **options)
    values = {}
    for batch in slices.batches(View(None, raw=True)):
        values |= dict(zip(batch.rows, batch.pixels[:, 0], strict=True))
    scans = slices.table.sort_values("slice").groupby("scan")
    return {name: np.stack([values[row] for row in rows.index]) for name, rows in scans}


THREE = [DEEP, DEEP[::-1] // 2, DEEP[:, ::-1] // 3]


@pytest.mark.parametrize("order", [None, lambda place: place[::-1]], ids=["by volume", "by slice"])
@pytest.mark.parametrize(
    "each",
    [
        lambda v: {"EchoNumbers": v + 1, "EchoTime": 15 * (v + 1)},
        lambda v: {"DiffusionBValue": 500.0 * v},
        lambda v: {"TemporalPositionIdentifier": v + 1},
        lambda v: {"AcquisitionNumber": v + 1},
        lambda v: {"ImageType": ["ORIGINAL", "PRIMARY", ["M", "P", "R"][v], "ND"]},
        lambda v: {},
    ],
    ids=["echo", "b-value", "time point", "acquisition", "phase", "instance numbers only"],
)
def test_no_slice_mixes_two_volumes_and_each_keeps_its_file(tmp_path, each, order):
    write_volumes(tmp_path, THREE, each, order)
    found = volumes_in(tmp_path)
    np.testing.assert_array_equal([found[f"0_{v}.dcm"] for v in range(3)], THREE)
    table = SliceSet.open(tmp_path, labelled=False).table
    assert table["path"].tolist() == [f"{z}_{v}.dcm" for v in range(3) for z in range(4)]
    assert table["hint"].nunique() == 1 and table["hint"][0]
    assert table[["slice_mm", "row_mm", "column_mm"]].iloc[0].tolist() == [5, 2, 1.5]


def test_an_interrupted_time_series_keeps_its_whole_volumes(tmp_path):
    write_volumes(tmp_path, [*THREE[:2], THREE[2][:2]], lambda v: {"AcquisitionNumber": v + 1})
    found = volumes_in(tmp_path)
    np.testing.assert_array_equal([found["0_0.dcm"], found["0_1.dcm"]], THREE[:2])
    assert len(SliceSet.open(tmp_path, labelled=False)) == 10


@pytest.mark.parametrize("seed", range(4))
def test_an_oblique_series_gives_the_slices_and_grid_of_dcm2niix(tmp_path, seed):
    rng = np.random.default_rng(seed)
    axes = np.linalg.qr(rng.normal(size=(3, 3)))[0].round(6)
    stacks = rng.integers(0, 4000, (2, 14, 16, 18), np.uint16)
    stacks[:, :, :2] = 4095
    for v, z in np.ndindex(2, 14):
        tags = {"EchoNumbers": v + 1, "EchoTime": 9 + v, "InstanceNumber": z + 1, "Modality": "MR"}
        tags |= {"ImageOrientationPatient": axes[:2].ravel().tolist(), "PixelSpacing": [1, 1.25]}
        tags |= {"ImagePositionPatient": (axes[2] * z * 1.5 + 7).round(4).tolist()}
        dataset = dataset_of(stacks[v, z], SeriesInstanceUID="1.2", RescaleSlope=2, **tags)
        dataset.RescaleIntercept = 0
        write(tmp_path / "dicom" / f"{v}_{z}", dataset)
    (tmp_path / "nifti").mkdir()
    dcm2niix.main(["-o", str(tmp_path / "nifti"), str(tmp_path / "dicom")], capture_output=True)
    ours, theirs = (SliceSet.open(tmp_path / name, labelled=False) for name in ("dicom", "nifti"))
    assert sorted(ours.table["pixel_hash"]) == sorted(theirs.table["pixel_hash"])
    np.testing.assert_allclose(ours.grid(0).affine, theirs.grid(0).affine, atol=0.01)


def test_a_mosaic_is_unpacked(tmp_path):
    tiles = np.concatenate([DEEP[:, :36] // n for n in range(1, 5)])
    sheet = np.block([list(row) for row in tiles.reshape(4, 4, 36, 36)])
    tags = {"ImageType": ["ORIGINAL", "PRIMARY", "M", "MOSAIC"], "Manufacturer": "SIEMENS"}
    tags |= {"Modality": "MR", "PixelSpacing": [1, 1], "SliceThickness": 5}
    tags |= {"ImageOrientationPatient": UPRIGHT, "ImagePositionPatient": [0, 0, 0]}
    write(tmp_path / "a.dcm", dataset_of(sheet, AcquisitionMatrix=[36, 0, 0, 36], **tags))
    np.testing.assert_array_equal(read(tmp_path, raw=True), tiles)
    assert (
        SliceSet.open(tmp_path, labelled=False).covariates["scanner_manufacturer"][0] == "SIEMENS"
    )
    write(tmp_path / "a.dcm", dataset_of(sheet, **tags))
    with pytest.raises(SlicewiseError, match="mosaic"):
        read(tmp_path)


def test_the_echoes_of_an_enhanced_file_are_volumes(tmp_path):
    places = [(v, z) for z in (2, 0, 3, 1) for v in range(3)]
    dataset = dataset_of(np.stack([THREE[v][z] for v, z in places]))
    dataset.PerFrameFunctionalGroupsSequence = [
        group(
            PlanePositionSequence={"ImagePositionPatient": [0, 0, 5 * z]},
            PlaneOrientationSequence={"ImageOrientationPatient": UPRIGHT},
            MREchoSequence={"EffectiveEchoTime": 10.0 * (v + 1)},
        )
        for v, z in places
    ]
    write(tmp_path / "a.dcm", dataset)
    np.testing.assert_array_equal(list(volumes_in(tmp_path).values()), THREE)


def test_gzip_a_second_copy_and_a_uid_per_file_change_nothing(tmp_path):
    write_volumes(tmp_path, [DEEP], lambda v: {})
    for file in list(tmp_path.iterdir()):
        dataset = pydicom.dcmread(file)
        dataset.SeriesInstanceUID = uid.generate_uid()
        write(file, dataset)
        file.with_suffix(".dcm.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    shutil.copy(tmp_path / "1_0.dcm.gz", tmp_path / "again")
    np.testing.assert_array_equal(list(volumes_in(tmp_path).values()), [DEEP])
    assert (
        "copies of DICOM files (1): again" in SliceSet.open(tmp_path, labelled=False).summary()[-1]
    )


def test_padding_takes_the_least_value(tmp_path):
    padded = DEEP.astype(np.int16) // 4
    padded[:, :9] = -2000
    write_volumes(tmp_path, [padded], lambda v: {})
    for file in tmp_path.iterdir():
        dataset = pydicom.dcmread(file)
        dataset.add_new("PixelPaddingValue", "SS", -2000)
        write(file, dataset)
    np.testing.assert_array_equal(read(tmp_path, raw=True), padded.clip(0))


def test_eight_bit_twelve_bit_and_signed_jpeg(tmp_path):
    signed = DEEP[0].astype(np.int16) - 2048
    for name, syntax, values, settings in [
        ("baseline", uid.JPEGBaseline8Bit, AXIAL[0], {"level": 100}),
        ("lossy", uid.JPEGExtended12Bit, DEEP[0], {"level": 100}),
        ("signed", uid.JPEGLosslessSV1, signed, {"lossless": True}),
    ]:
        dataset = dataset_of(values)
        dataset.file_meta.TransferSyntaxUID = syntax
        bits = dataset.BitsStored
        stored = values.view(f"u{values.itemsize}") & (2**bits - 1)
        packed = imagecodecs.jpeg8_encode(stored, bitspersample=bits, **settings)
        dataset.PixelData = encapsulate([packed])
        write(tmp_path / name, dataset)
        np.testing.assert_allclose(read(tmp_path / name, raw=True)[0], values, atol=2)


def test_what_is_not_a_scan_is_counted_and_left_out(tmp_path):
    study = tmp_path / "study"
    write_series(study)
    write(study / "scout", dataset_of(DEEP[0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]))
    write(study / "survey", dataset_of(DEEP[0], SeriesDescription="3 Plane Loc"))
    write(study / "page", dataset_of(DEEP[0], SOPClassUID=uid.SecondaryCaptureImageStorage))
    report = dataset_of(DEEP[0], SOPClassUID=uid.BasicTextSRStorage)
    del report.PixelData, report.Rows, report.Columns
    write(study / "report", report)
    slices = SliceSet.open(study, labelled=False)
    assert sorted(slices.table["path"]) == list("abcd")
    text = " ".join(slices.summary())
    assert all(f in text for f in ("(2): scout, survey", "captures (1): page", "(1): report"))
    assert slices.files_read() == set(study.iterdir())
    # On its own, a secondary capture is a picture that someone converted.
    np.testing.assert_array_equal(read(study / "page")[0], AXIAL[0])
    with pytest.raises(SlicewiseError, match="among localisers"):
        read(study / "scout")


def test_files_are_labelled_and_masked_one_by_one(tmp_path):
    write_series(tmp_path)
    masks = AXIAL > 99
    for name, mask in zip("cadb", masks, strict=True):
        Image.fromarray(mask).save(tmp_path / f"{name}.png")
    manifest = tmp_path / "list.csv"
    manifest.write_text("path,label,mask\na,x,a.png\nb,y,b.png\nc,x,c.png\n")
    slices = SliceSet.open(manifest)
    (batch,) = slices.batches(View(None, raw=True, masks=True))
    assert slices.table["label"].tolist() == list("xyx")
    np.testing.assert_array_equal(batch.pixels[:, 0], DEEP[[1, 3, 0]])
    np.testing.assert_array_equal(batch.masks[:, 0], masks[[1, 3, 0]])


def test_frames_with_no_position_are_a_volume_and_may_be_a_mask(tmp_path):
    write(tmp_path / "a.dcm", dataset_of(DEEP))
    write(tmp_path / "m.dcm", dataset_of(np.uint8(AXIAL > 99)))
    (tmp_path / "list.csv").write_text("path,mask\na.dcm,m.dcm\n")
    (batch,) = SliceSet.open(tmp_path / "list.csv", labelled=False).batches(View(None, masks=True))
    np.testing.assert_array_equal(batch.pixels[:, 0], AXIAL)
    np.testing.assert_array_equal(batch.masks[:, 0], AXIAL > 99)


def test_the_series_of_an_anonymous_study_share_a_hint_and_no_subject(tmp_path):
    for study, series in np.ndindex(2, 2):
        tags = {"PatientID": "anonymous", "StudyInstanceUID": f"1.{study}"}
        write_volumes(
            tmp_path / "ab"[study],
            THREE[series : series + 1],
            lambda v: {},
            SeriesInstanceUID=f"1.{study}.{series}",
            **tags,
        )
        for file in list((tmp_path / "ab"[study]).glob("?_0.dcm")):
            file.rename(file.with_name(f"{series}{file.name}"))
    table = SliceSet.open(tmp_path).table
    assert table[["subject", "hint", "scan"]].nunique().tolist() == [1, 2, 4]


def test_tags_give_a_study_its_sequences(tmp_path):
    for visit in "12":
        tags = {"PatientID": "P7", "StudyInstanceUID": f"1.{visit}"}
        for n, name in enumerate(["AX T2 FLAIR", "t1_se_tra"]):
            folder = tmp_path / f"{visit}{n}"
            write_series(folder, THREE[n], f"1.{visit}.{n}", SeriesDescription=name, **tags)
    sagittal = {"cosines": [0, 1, 0, 0, 0, -1], "step": (5, 0, 0), "SeriesDescription": "SAG T1"}
    write_series(tmp_path / "22", series="1.9", **sagittal, **tags)
    slices = SliceSet.open(tmp_path, labelled=False)
    assert "another plane (1): 22/a" in " ".join(slices.summary())
    assert slices.sequences == ("t1", "flair")
    assert slices.table["study"].tolist() == ["1.1"] * 4 + ["1.2"] * 4
    pixels = next(slices.batches(View(None, raw=True))).pixels
    expected = np.stack([THREE[1], THREE[0]], 1)[slices.table["slice"]]
    np.testing.assert_array_equal(pixels, expected)


def test_every_b_value_gets_a_sample_beside_the_other_sequences(tmp_path):
    tags = {"PatientID": "P7", "StudyInstanceUID": "1.1"}
    diffusion = {"SeriesDescription": "ep2d_diff", "SeriesInstanceUID": "1.5"}
    write_volumes(
        tmp_path / "s", THREE[1:], lambda v: {"DiffusionBValue": 1e3 * v}, **tags, **diffusion
    )
    write_volumes(tmp_path / "s/t", THREE[:1], lambda v: {}, SeriesDescription="T2 TSE", **tags)
    slices = SliceSet.open(tmp_path / "s", labelled=False)
    assert (slices.sequences, slices.table["scan"].nunique()) == (("t2", "dwi"), 2)
    pixels = next(slices.batches(View(None, raw=True))).pixels
    np.testing.assert_array_equal(pixels[:, 0], np.concatenate([DEEP, DEEP]))
    np.testing.assert_array_equal(pixels[:, 1], np.concatenate(THREE[1:]))
