import os
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from slicewise_core.data import stamps
from slicewise_core.data.cache import Cache
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Only there are stamps trusted.")


def write(path, seed):
    """Bitmaps of one shape are of one size, so that only the time of change tells them apart."""
    pixels = np.random.default_rng(seed).integers(0, 256, (224, 224), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    os.utime(path, (10**9, 10**9))
    time.sleep(0.02)  # A tick of the file system's clock.
    return pixels


@pytest.fixture
def folder(tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr(stamps, "_SETTLED_NS", 10**7)
    for number in range(3):
        write(tmp_path / f"{number}.bmp", number)
    return tmp_path


@pytest.fixture
def reads(monkeypatch):
    names, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(
        Path, "read_bytes", lambda path: names.append(path.name) or read_bytes(path)
    )
    return names


def pixels_of(folder):
    return SliceSet.open(folder, labelled=False).pixels(range(3))[:, 0]


def test_a_warm_run_reads_no_file(folder, reads):
    first = pixels_of(folder)
    assert sorted(reads) == ["0.bmp", "1.bmp", "2.bmp"]
    np.testing.assert_array_equal(pixels_of(folder), first)
    assert len(reads) == 3


@pytest.mark.parametrize("how", ["in place", "renamed over", "link redirected"])
def test_an_edit_that_keeps_size_and_date_is_seen(how, folder, reads, tmp_path_factory):
    target, other = folder / "1.bmp", tmp_path_factory.mktemp("other") / "new.bmp"
    edited = write(other, 7)
    pixels_of(folder)
    if how == "in place":
        write(target, 7)
    elif how == "renamed over":
        other.replace(target)
    else:
        target.unlink()
        target.symlink_to(other)
    reads.clear()
    np.testing.assert_array_equal(pixels_of(folder)[1], edited)
    assert reads == ["1.bmp"]


@pytest.mark.parametrize(("limit", "value"), [("_SETTLED_NS", 10**12), ("_COARSE_NS", 1)])
def test_a_fresh_file_or_a_coarse_clock_is_not_trusted(limit, value, folder, reads, monkeypatch):
    monkeypatch.setattr(stamps, limit, value)
    pixels_of(folder), pixels_of(folder)
    assert len(reads) == 6


def test_a_known_file_is_read_when_the_cache_has_lost_the_rest(folder, monkeypatch):
    expected, get_many = pixels_of(folder), Cache.get_many

    def only_stamps(cache, keys):
        return {key: value for key, value in get_many(cache, keys).items() if value[:2] == b'["'}

    monkeypatch.setattr(Cache, "get_many", only_stamps)
    np.testing.assert_array_equal(pixels_of(folder), expected)


def test_a_file_that_has_gone_is_named(folder):
    (manifest := folder / "list.csv").write_text("path\n0.bmp\n1.bmp\n2.bmp\n")
    pixels_of(manifest)
    (folder / "2.bmp").unlink()
    with pytest.raises(SlicewiseError, match=r"2\.bmp"):
        pixels_of(manifest)
