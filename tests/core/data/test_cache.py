import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from slicewise_core.data.cache import STORE_NAME, Cache, digest
from slicewise_core.errors import SlicewiseError

pytestmark = pytest.mark.usefixtures("empty_cache")


def entries(prefix, count, size=1000):
    return {f"{prefix}{n}": np.random.default_rng(n).bytes(size) for n in range(count)}


def test_round_trip_of_more_keys_than_one_query_takes():
    items = entries("a", 1200, 10) | {"empty": b""}
    Cache().put_many(items)
    assert Cache().get_many([*items, "absent"]) == items


def test_digest_knows_where_parts_end():
    assert digest("ab", "c") != digest("a", "bc")
    assert digest("é") == digest("é".encode())


def test_the_least_recently_used_go_at_the_cap(monkeypatch):
    monkeypatch.setenv("SLICEWISE_CACHE_GB", "0.001")
    cache = Cache()
    for key, value in entries("a", 40, 50_000).items():
        cache.put_many({key: value})
        assert cache.get_many(["a0"])
        assert cache.size() <= 1_000_000
    assert set(cache.get_many(["a0", "a1", "a2", "a38", "a39"])) == {"a0", "a38", "a39"}


def test_a_cap_of_zero_writes_nothing_and_a_bad_cap_is_named(monkeypatch, empty_cache):
    monkeypatch.setenv("SLICEWISE_CACHE_GB", "0")
    Cache().put_many({"a": b""})
    assert not list(empty_cache.iterdir())
    monkeypatch.setenv("SLICEWISE_CACHE_GB", "lots")
    with pytest.raises(SlicewiseError, match="SLICEWISE_CACHE_GB"):
        Cache()


def test_a_flipped_byte_loses_one_entry(empty_cache):
    items, store = entries("a", 3), empty_cache / STORE_NAME
    Cache().put_many(items)
    store.write_bytes(store.read_bytes().replace(items["a1"][:20], bytes(20)))
    assert set(Cache().get_many(list(items))) == {"a0", "a2"}


@pytest.mark.parametrize("seed", range(24))
def test_a_damaged_store_gives_nothing_wrong_and_recovers(seed, empty_cache):
    items, store = entries("a", 30, 3000), empty_cache / STORE_NAME
    Cache().put_many(items)
    content, rng = bytearray(store.read_bytes()), np.random.default_rng(seed)
    if seed % 4 == 0:
        del content[rng.integers(len(content)) :]
    else:
        start = 16384 * (seed // 4) + [0, 0, 16, 16000][seed % 4]
        content[start : start + 380] = rng.bytes(380)
    store.write_bytes(content)
    assert Cache().get_many(list(items)).items() <= items.items()
    for _ in range(2):
        Cache().put_many(items)
        found = Cache().get_many(list(items))
    assert found == items


def test_a_full_disk_warns_once_and_keeps_what_was_there(monkeypatch, caplog):
    Cache().put_many({"old": b"value"})
    connect = sqlite3.connect

    def connect_with_no_room(*args, **kwargs):
        db = connect(*args, **kwargs)
        db.execute("PRAGMA max_page_count = 1")
        return db

    monkeypatch.setattr(sqlite3, "connect", connect_with_no_room)
    for _ in range(3):
        Cache().put_many(entries("a", 5, 50_000))
    assert Cache().get_many(["old", "a0"]) == {"old": b"value"}
    assert caplog.text.count("without the cache") == 1


def test_a_read_only_store_is_still_read(monkeypatch, caplog):
    Cache().put_many({"old": b"value"})
    connect = sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda file, **kw: connect(f"{file.as_uri()}?mode=ro", uri=True, **kw)
    )
    Cache().put_many({"new": b"value"})
    assert Cache().get_many(["old", "new"]) == {"old": b"value"}
    assert caplog.text.count("without the cache") == 1


def test_a_folder_that_cannot_be_made_is_a_miss(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SLICEWISE_CACHE", str(tmp_path / "file" / "cache"))
    Cache().put_many({"a": b"1"})
    assert (Cache().get_many(["a"]), Cache().size()) == ({}, 0)


def test_clear_removes_only_its_own_files(empty_cache):
    (empty_cache / "thesis.txt").write_text("mine")
    cache = Cache()
    cache.put_many({"a": b"1"})
    cache.clear()
    assert [file.name for file in empty_cache.iterdir()] == ["thesis.txt"]
    assert (cache.size(), cache.get_many(["a"])) == (0, {})


def test_processes_and_threads_share_a_new_store():
    script = (
        "import sys; from slicewise_core.data.cache import Cache\n"
        "for n in range(50): Cache().put_many({f'{sys.argv[1]}{n}': bytes([n]) * 9000})"
    )
    writers = [subprocess.Popen([sys.executable, "-c", script, name]) for name in "ab"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: Cache().put_many({f"c{n}": bytes([n]) * 9000}), range(50)))
    assert [writer.wait() for writer in writers] == [0, 0]
    expected = {f"{name}{n}": bytes([n]) * 9000 for name in "abc" for n in range(50)}
    assert Cache().get_many(list(expected)) == expected
