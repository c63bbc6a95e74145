import os
import subprocess
import sys

import nibabel
import numpy as np
import pytest
from PIL import Image

from slicewise_core.data.cache import Cache
from slicewise_core.data.options import ReadOptions, View
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def arrays(tmp_path):
    """Nine slices of three shapes, saved as a/0_p0.png to b/8_p4.png."""
    rng = np.random.default_rng(0)
    arrays = [rng.integers(9, 200, (20 + n % 3, 30), np.uint8) for n in range(9)]
    for n, array in enumerate(arrays):
        folder = tmp_path / "ab"[n > 4]
        folder.mkdir(exist_ok=True)
        Image.fromarray(array).save(folder / f"{n}_p{n // 2}.png")
    return arrays


def everything(slices, view):
    return np.concatenate([batch.pixels for batch in slices.batches(view)])


@pytest.mark.parametrize("size", [16, 150, 224])
def test_files_and_arrays_give_the_same_pixels_in_order(tmp_path, arrays, empty_cache, size):
    in_memory = SliceSet.from_arrays(arrays)
    expected = everything(in_memory, View(size))
    assert not list(empty_cache.iterdir())
    slices = SliceSet.open(tmp_path)
    batches = list(slices.batches(View(size), pixels_per_batch=4 * size * size))
    assert [batch.rows.tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    np.testing.assert_array_equal(np.concatenate([batch.pixels for batch in batches]), expected)
    np.testing.assert_array_equal(slices.pixels([7, 0, 7], size), expected[[7, 0, 7]])
    np.testing.assert_array_equal(everything(slices.subset([5, 2]), View(size)), expected[[5, 2]])
    assert slices.table["pixel_hash"].equals(in_memory.table["pixel_hash"])
    assert slices.pixels([], size).shape == (0, 1, size, size)


@pytest.mark.parametrize("pixels_per_batch", [1, 1300, 10**6])
def test_own_sizes_are_bucketed_and_each_row_comes_once(tmp_path, arrays, pixels_per_batch):
    batches = list(SliceSet.open(tmp_path).batches(View(None, raw=True), pixels_per_batch))
    assert sorted(row for batch in batches for row in batch.rows) == list(range(9))
    for batch in batches:
        assert batch.pixels.dtype == np.float32
        assert len(batch.rows) == 1 or batch.pixels.size <= pixels_per_batch
        np.testing.assert_array_equal(batch.pixels[:, 0], [arrays[row] for row in batch.rows])


def test_files_are_decoded_once_and_a_second_run_decodes_nothing(tmp_path, arrays, decodes):
    for _ in range(2):
        slices = SliceSet.open(tmp_path)
        everything(slices, View())
        slices.pixels([3, 1], 64)
        assert len(decodes) == 9


def test_a_shuffled_volume_is_decoded_once_per_view(tmp_path, decodes):
    volume = np.random.default_rng(0).integers(0, 99, (8, 8, 60), np.uint8)
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), tmp_path / "a.nii")
    slices = SliceSet.open(tmp_path, labelled=False)
    for row in (5, 40, 7):
        slices.pixels([row], 128)
    everything(slices, View(None))
    assert len(decodes) == 3


def test_lost_pixels_are_decoded_again_unless_the_file_changed(tmp_path, arrays):
    slices = SliceSet.open(tmp_path)
    before = everything(slices, View())
    Cache().clear()
    np.testing.assert_array_equal(everything(slices, View()), before)
    Cache().clear()
    Image.fromarray(arrays[1]).save(tmp_path / "a/0_p0.png")
    with pytest.raises(SlicewiseError, match=r"0_p0\.png: it changed"):
        everything(slices, View())


@pytest.mark.parametrize("gigabytes", ["0", "0.0002"])
def test_a_cache_smaller_than_the_data_changes_nothing(tmp_path, arrays, monkeypatch, gigabytes):
    monkeypatch.setenv("SLICEWISE_CACHE_GB", gigabytes)
    expected = everything(SliceSet.from_arrays(arrays), View())
    np.testing.assert_array_equal(everything(SliceSet.open(tmp_path), View()), expected)


def test_the_key_follows_content_mask_and_options_but_not_the_name(tmp_path, arrays):
    def key(**options):
        slices = SliceSet.open(tmp_path, options=ReadOptions(**options))
        return slices.table["key"][0]

    first = key()
    (tmp_path / "a/0_p0.png").rename(tmp_path / "a/0.png")
    assert key() == first
    keys = [first, key(channel="red")]
    for name, array in [("0_mask", arrays[0]), ("0_mask", arrays[3]), ("0", arrays[3])]:
        Image.fromarray(array).save(tmp_path / f"a/{name}.png")
        keys.append(key())
    assert len(set(keys)) == 5


def test_masks_of_any_scale_and_none(tmp_path, arrays):
    square = np.zeros((20, 30), np.uint8)
    square[5:15, 6:21] = 1
    Image.fromarray(square).save(tmp_path / "one.png")
    Image.fromarray(square * 255).save(tmp_path / "lossy.jpg")
    Image.fromarray(square.astype(bool)).save(tmp_path / "bits.png")
    Image.fromarray(square * 0).save(tmp_path / "empty.png")
    masks = ["one.png", "", "lossy.jpg", "bits.png", "empty.png"]
    manifest = tmp_path / "manifest.csv"
    manifest.write_text("path,label,mask\n" + "".join(f"a/0_p0.png,x,{m}\n" for m in masks))
    slices = SliceSet.open(manifest)
    masked, unmasked = slices.batches(View(None, masks=True))
    np.testing.assert_array_equal(masked.masks[:, 0], [square, square, square, square * 0])
    assert (unmasked.rows.tolist(), unmasked.masks) == ([1], None)
    resized = next(slices.batches(View(60, masks=True))).masks[0, 0]
    np.testing.assert_array_equal(resized, square.repeat(3, 0).repeat(2, 1))

    manifest.write_text("path,label,mask\na/1_p0.png,x,one.png\n")
    with pytest.raises(SlicewiseError, match=r"one\.png: it is 30 × 20 × 1, but its scan"):
        SliceSet.open(manifest)


def test_every_bad_file_is_named_at_once_and_skipped_only_on_request(tmp_path, arrays):
    (tmp_path / "cut.png").write_bytes((tmp_path / "a/0_p0.png").read_bytes()[:200])
    Image.fromarray(arrays[0]).save(tmp_path / "cut.jpg", quality=99)
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-150])
    (tmp_path / "empty.png").touch()
    (tmp_path / "text.png").write_text("<html>")
    bad = ["cut.png", "cut.jpg", "empty.png", "text.png", "missing.png"]
    manifest = tmp_path / "list.csv"
    manifest.write_text("path,label\n" + "".join(f"{name},x\n" for name in [*bad, "a/0_p0.png"]))
    with pytest.raises(SlicewiseError, match="(?s)" + ".*".join([*bad, "skip_bad"])):
        SliceSet.open(manifest)
    slices = SliceSet.open(manifest, on_bad="skip")
    assert [failure.path for failure in slices.failures] == bad
    assert slices.table["path"].tolist() == ["a/0_p0.png"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, names are always Unicode")
def test_a_name_that_is_not_text_is_a_bad_file(tmp_path, arrays):
    (tmp_path / "a/0_p0.png").rename(tmp_path / os.fsdecode(b"a/caf\xe9.png"))
    ((path, reason),) = SliceSet.open(tmp_path, on_bad="skip").failures
    assert (path, "rename" in reason) == ("a/caf?.png", True)


def test_a_subject_column_beats_the_pattern(tmp_path, arrays):
    manifest = tmp_path / "list.csv"
    manifest.write_text("path,label,subject\na/0_p0.png,x,007\na/2_p1.png,x,\nb/5_p2.png,y,\n")
    slices = SliceSet.open(manifest, subject_pattern=r"a/\d_(p\d)")
    assert slices.table["subject"].tolist() == ["007", "p1", ""]
    for pattern, message in [("(", "not a regular expression"), ("zz", "matches no path")]:
        with pytest.raises(SlicewiseError, match=message):
            SliceSet.open(manifest, subject_pattern=pattern)


def test_arrays_may_be_colour_or_volumes_but_not_rows():
    grey = np.random.default_rng(0).random((8, 9))
    table = SliceSet.from_arrays([grey, np.dstack([grey] * 3), np.stack([grey] * 2)]).table
    assert table["slice"].tolist() == [0, 0, 0, 1]
    assert table["pixel_hash"].nunique() == 1
    with pytest.raises(SlicewiseError, match="list of numeric arrays"):
        SliceSet.from_arrays(grey)


def test_plain_images_need_no_heavy_import(tmp_path, arrays):
    script = (
        "import sys; from slicewise_core.data.slices import SliceSet\n"
        "list(SliceSet.open(sys.argv[1]).batches())\n"
        "assert not {'torch', 'pydicom', 'nibabel', 'nrrd', 'openpyxl'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 0
