import nibabel
import numpy as np
import pytest
import SimpleITK
from PIL import Image
from scipy.ndimage import gaussian_filter

from slicewise_core.data.options import ReadOptions, View
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.source_options import SourceOptions
from slicewise_core.errors import SlicewiseError

pytestmark = pytest.mark.usefixtures("empty_cache")

AFFINE = nibabel.affines.from_matvec(np.diag([2.0, 2.0, 3.0]), [-16, -16, -9])
HAS = {"p1": "flair t1 t2", "p2": "t1 flair", "p3": "flair", "p4": "t1 flair"}


def noise(name, shape=(16, 18, 6)):
    rng = np.random.default_rng(list(name.encode()))
    return rng.integers(1, rng.integers(200, 4000), shape).astype(np.int16)


def save(file, values, affine=AFFINE):
    nibabel.save(nibabel.Nifti1Image(values, affine), file)


def listing(folder, *rows, header="path,label,subject,sequence,mask"):
    (folder / "list.csv").write_text("\n".join([header, *rows]))
    return folder / "list.csv"


def pixels_of(slices, view=View(None)):
    return np.concatenate([batch.pixels for batch in slices.batches(view)])


def alone(file, view=View(None)):
    return pixels_of(SliceSet.open(file, labelled=False), view)[:, 0]


@pytest.fixture
def manifest(tmp_path):
    rows = []
    for age, (subject, names) in enumerate(HAS.items(), 60):
        for name in names.split():
            save(tmp_path / f"{subject}_{name}.nii", noise(subject + name))
            rows.append(f"{subject}_{name}.nii,{'ab'[age % 2]},{subject},{name},{age}")
    return listing(tmp_path, *rows, header="path,label,subject,sequence,age")


@pytest.mark.parametrize("view", [View(None), View(None, raw=True), View(), View(32)])
def test_sequences_are_channels_each_scaled_alone_and_zero_if_missing(manifest, view):
    slices = SliceSet.open(manifest)
    assert slices.sequences == ("t1", "flair")
    assert slices.table["sequences"][::6].tolist() == ["t1,flair", "t1,flair", "flair", "t1,flair"]
    assert slices.present()[::6].sum(0).tolist() == [3, 4]
    pixels = pixels_of(slices, view)
    for number, (subject, names) in enumerate(HAS.items()):
        for channel, name in enumerate(slices.sequences):
            expected = (
                alone(manifest.with_name(f"{subject}_{name}.nii"), view) if name in names else 0
            )
            np.testing.assert_array_equal(pixels[6 * number :][:6, channel], expected)


def test_the_summary_counts_what_is_there_and_names_what_is_not(manifest):
    slices = SliceSet.open(manifest)
    assert slices.summary()[:3] == [
        "4 subjects, 4 studies, 7 scans, 24 slices.",
        "Sequences, with their studies: t1 (3), flair (4).",
        "Classes, with their studies: a (2), b (2).",
    ]
    assert "t2 scans" in slices.summary()[-1] and "p1_t2.nii" in slices.summary()[-1]
    assert slices.files_read() == set(manifest.parent.iterdir())
    assert slices.subset([13, 0]).covariates["age"].tolist() == ["62", "60"]


def test_one_channel_has_the_rows_and_keys_of_its_own_files(manifest):
    slices = SliceSet.open(manifest)
    pixels, flair, first = pixels_of(slices, View()), slices.channel("flair"), slices.channel()
    np.testing.assert_array_equal(pixels_of(flair, View()), pixels[:, 1:])
    np.testing.assert_array_equal(pixels_of(slices.channel("t1"), View()), pixels[:, :1])
    np.testing.assert_array_equal(slices.pixels([13, 2])[:, 0], pixels[[13, 2], [1, 0]])
    assert flair.table["path"][0] == "p1_flair.nii"
    lone = SliceSet.open(manifest.with_name("p1_flair.nii"), labelled=False)
    assert flair.table["key"][:6].equals(lone.table["key"])
    assert first.table["key"][12] == flair.table["key"][12] != slices.table["key"][12]
    assert (
        SliceSet.open(manifest, sequences=["flair", "t1"]).table["key"][0] != slices.table["key"][0]
    )


def test_sequences_are_picked_by_name(manifest):
    slices = SourceOptions(str(manifest), sequences=["T2w", "T1"]).open(labelled=True)
    assert slices.sequences == ("t2", "t1")
    assert slices.table["subject"].unique().tolist() == ["p1", "p2", "p4"]
    with pytest.raises(SlicewiseError, match=r"No scan is dwi.*t1, t2, flair"):
        SliceSet.open(manifest, sequences=["dwi", "t1"])
    each = SliceSet.open(manifest, sequences=["any"])
    assert (each.sequences, len(each)) == ((), 48)


def test_a_prediction_never_guesses_a_sequence(manifest):
    def predict(source, names):
        return SliceSet.open(source, sequences=names, labelled=False, on_bad="skip")

    slices = predict(manifest, ["t1", "dwi"])
    assert (slices.sequences, slices.present()[:, 1].any()) == (("t1", "dwi"), False)
    assert slices.failures == [("p3_flair.nii", "it is flair, and t1 or dwi is needed")]
    with pytest.raises(SlicewiseError, match=r"--data\.sequences"):
        predict(manifest, [])
    save(unnamed := manifest.with_name("scan.nii"), noise("scan"))
    assert predict(unnamed, ["t1"]).sequences == ("t1",)
    with pytest.raises(SlicewiseError, match=r"unknown.*in the file's name"):
        predict(unnamed, ["t1", "flair"])


@pytest.mark.parametrize("seed", range(3))
def test_a_sequence_on_another_grid_is_resampled_as_itk_does(tmp_path, seed):
    rng = np.random.default_rng(seed)
    turn = nibabel.eulerangles.euler2mat(*rng.uniform(-0.3, 0.3, 3)) @ np.diag([-1.1, 1.3, 2])
    other = nibabel.affines.from_matvec(turn, turn @ [-14, -12, -5])
    save(tmp_path / "t1.nii", gaussian_filter(rng.normal(50, 99, (30, 26, 12)), 1), other)
    save(tmp_path / "mask.nii", np.uint8(noise("mask", (30, 26, 12)) % 2), other)
    for name in ("dwi", "adc"):
        save(tmp_path / f"{name}.nii", noise(name))
    rows = ["t1.nii,a,p,t1,mask.nii", "dwi.nii,a,p,dwi,", "adc.nii,a,p,adc,"]
    slices = SliceSet.open(listing(tmp_path, *rows))
    (batch,) = slices.batches(View(None, raw=True, masks=True))
    np.testing.assert_allclose(slices.grid(0, stored=True).affine, AFFINE)

    def by_itk(name, method):
        moving, fixed = (SimpleITK.ReadImage(tmp_path / f"{n}.nii") for n in (name, "dwi"))
        least = float(SimpleITK.GetArrayViewFromImage(moving).min())
        result = SimpleITK.Resample(moving, fixed, SimpleITK.Transform(), method, least)
        return SimpleITK.GetArrayFromImage(result)[:, ::-1, ::-1]

    np.testing.assert_allclose(batch.pixels[:, 0], by_itk("t1", SimpleITK.sitkLinear), atol=0.01)
    np.testing.assert_array_equal(batch.masks[:, 0], by_itk("mask", SimpleITK.sitkNearestNeighbor))
    assert slices.table["mask"][0] == str(tmp_path / "mask.nii")


def test_scans_that_cannot_be_one_study_are_refused(tmp_path):
    save(tmp_path / "a.nii", noise("a"))
    save(tmp_path / "b.nii", noise("b"), nibabel.affines.from_matvec(AFFINE[:3, :3], [99, 0, 0]))
    with pytest.raises(SlicewiseError, match=r"b\.nii: it cannot be laid on a\.nii"):
        SliceSet.open(listing(tmp_path, "a.nii,x,p,t1,", "b.nii,x,p,t2,"))
    save(tmp_path / "b.nii", noise("b"))
    with pytest.raises(SlicewiseError, match="different labels"):
        SliceSet.open(listing(tmp_path, "a.nii,x,p,t1,", "b.nii,y,p,t2,"))


def test_the_channels_of_a_file_can_be_named(tmp_path):
    volumes = [noise(name) for name in "abc"]
    save(tmp_path / "a.nii", np.stack(volumes, -1))
    colours = np.stack([volume[..., 0] % 256 for volume in volumes], -1).astype(np.uint8)
    Image.fromarray(colours).save(tmp_path / "b.tif")

    def read(name, *channels):
        options = ReadOptions(channels=list(channels))
        return SliceSet.open(tmp_path / name, options=options, labelled=False)

    for name, expected in [
        ("a.nii", np.stack(volumes).transpose(3, 0, 2, 1)[..., ::-1, ::-1]),
        ("b.tif", colours.transpose(2, 0, 1)[None]),
    ]:
        slices = read(name, "FLAIR", "", "t1c")
        assert slices.sequences == ("t1ce", "flair")
        np.testing.assert_array_equal(pixels_of(slices, View(None, True)), expected[:, [2, 0]])
        with pytest.raises(SlicewiseError, match="3 channels, but 2 are named"):
            read(name, "t1", "t2")


def test_pictures_join_only_as_a_subjects_sequences(tmp_path):
    rows = []
    for name, number in np.ndindex(2, 3):
        path = f"{'ab'[number % 2]}/t{name + 1}_{number}.png"
        (tmp_path / path).parent.mkdir(exist_ok=True)
        Image.fromarray(noise(path, (9, 9)).astype(np.uint8)).save(tmp_path / path)
        rows.append(f"{path},{path[0]},p{number},t{name + 1},")
    plain = SliceSet.open(tmp_path)
    assert (plain.sequences, len(plain)) == ((), 6)
    slices = SliceSet.open(listing(tmp_path, *rows))
    assert (slices.sequences, len(slices)) == (("t1", "t2"), 3)
    np.testing.assert_array_equal(pixels_of(slices)[1, 1], alone(tmp_path / "b/t2_1.png")[0])


@pytest.mark.parametrize(("gigabytes", "again"), [("0", 7), ("0.002", 5), ("10", 0)])
def test_a_pass_decodes_each_volume_at_most_once(manifest, decodes, monkeypatch, gigabytes, again):
    monkeypatch.setenv("SLICEWISE_CACHE_GB", gigabytes)
    slices = SliceSet.open(manifest)
    first = pixels_of(slices, View())
    decodes.clear()
    np.testing.assert_array_equal(pixels_of(slices, View()), first)
    assert len(decodes) == len(set(decodes)) <= again
