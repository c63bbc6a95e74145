"""A disk cache of small byte strings, shared by threads and processes.

It only ever saves time: whatever goes wrong with it, callers see a miss and carry on.
"""

import logging
import math
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

import platformdirs
import xxhash

from slicewise_core.errors import SlicewiseError

logger = logging.getLogger(__name__)

DEFAULT_GB = 10.0
STORE_NAME = "slicewise-cache-1.sqlite"

# The time of use has a table of its own, so that marking a hit does not rewrite the value.
_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, checksum TEXT, value BLOB);
CREATE TABLE IF NOT EXISTS uses (key TEXT PRIMARY KEY, used INTEGER, bytes INTEGER) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS oldest_first ON uses (used);
PRAGMA user_version = 1;
COMMIT;
"""
_SIGNS_OF_DAMAGE = {
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_CONSTRAINT,
}
_KEYS_PER_QUERY = 500
_PATIENCE_SECONDS = 30

# SQLite makes a blocked writer poll; a lock hands over at once between our own threads.
_turn = threading.Lock()
_warned_of: set[Path] = set()
if hasattr(os, "register_at_fork"):  # A child must not inherit half a transaction.
    os.register_at_fork(
        before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release
    )


def digest(*parts: bytes | memoryview | str) -> str:
    """A 128-bit hash, in hex, that also depends on where the parts begin and end."""
    state = xxhash.xxh3_128()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()


class Cache:
    """The cache in `SLICEWISE_CACHE`, or else in the platform's user cache folder.

    Attributes:
        folder: Where it lies.
        limit: Its cap in bytes, from `SLICEWISE_CACHE_GB`. The least recently used entries go.
    """

    def __init__(self) -> None:
        place = os.environ.get("SLICEWISE_CACHE") or platformdirs.user_cache_dir("slicewise", False)
        self.folder = Path(place).expanduser().absolute()
        self.limit = _limit_in_bytes()
        self._store = self.folder / STORE_NAME
        self._stuck = False  # Another process has held the lock for too long to wait again.

    def get_many(self, keys: Sequence[str]) -> dict[str, bytes]:
        """The values of those keys that are present and intact."""
        rows: list[tuple[bytes, bytes, bytes]] = []

        def read(db: sqlite3.Connection) -> None:
            for start in range(0, len(keys), _KEYS_PER_QUERY):
                some = list(keys[start : start + _KEYS_PER_QUERY])
                chosen = f"key IN ({','.join('?' * len(some))})"
                rows.extend(db.execute(f"SELECT * FROM entries WHERE {chosen}", some))
            if rows:
                db.execute("BEGIN IMMEDIATE")
                now = time.time_ns()
                db.executemany("UPDATE uses SET used = ? WHERE key = ?", [(now, k) for k in keys])

        if keys:
            self._attempt(read)
        return {
            key.decode(): value
            for key, checksum, value in rows
            if isinstance(key, bytes)
            and isinstance(value, bytes)
            and checksum == digest(key, value).encode()
        }

    def put_many(self, items: Mapping[str, bytes]) -> None:
        entries = [(k, digest(k, v), v) for k, v in items.items() if len(v) <= self.limit]

        def write(db: sqlite3.Connection) -> None:
            db.execute("BEGIN IMMEDIATE")
            now = time.time_ns()
            db.executemany("REPLACE INTO entries VALUES (?, ?, ?)", entries)
            db.executemany(
                "REPLACE INTO uses VALUES (?, ?, ?)", [(k, now, len(v)) for k, _, v in entries]
            )
            self._evict(db)

        if entries:
            self._attempt(write)

    def size(self) -> int:
        """Bytes on disk."""
        try:
            return self._store.stat().st_size
        except OSError:
            return 0

    def clear(self) -> None:
        """Remove the cache's own files, and nothing else in its folder."""
        try:
            with _turn:
                self._remove_store()
        except OSError as error:
            raise SlicewiseError(f"Cannot clear {self._store}: {error.strerror}") from error

    def _remove_store(self) -> None:
        for suffix in ("", "-journal"):
            (self.folder / f"{STORE_NAME}{suffix}").unlink(missing_ok=True)

    def _evict(self, db: sqlite3.Connection) -> None:
        while (excess := _bytes_in_use(db) - self.limit) > 0:
            oldest = db.execute("SELECT key, bytes FROM uses ORDER BY used LIMIT 256").fetchall()
            if not oldest:
                return
            for key, size in oldest:
                db.execute("DELETE FROM entries WHERE key = CAST(? AS TEXT)", (key,))
                if not db.execute("DELETE FROM uses WHERE key = CAST(? AS TEXT)", (key,)).rowcount:
                    raise sqlite3.DatabaseError("its index is damaged")
                excess -= size
                if excess <= 0:
                    break

    def _attempt(self, work: Callable[[sqlite3.Connection], None]) -> None:
        """Do `work` in one transaction. A damaged store is replaced by an empty one."""
        with _turn:
            if not self.limit or self._stuck:
                return
            for last_try in (False, True):
                try:
                    return self._transact(work)
                except (sqlite3.Error, OSError, UnicodeError) as error:
                    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
                    self._stuck = code == sqlite3.SQLITE_BUSY
                    if last_try or self._stuck:
                        return self._warn_once(error)
                    if code in _SIGNS_OF_DAMAGE and not isinstance(error, OSError):
                        with suppress(OSError):
                            self._remove_store()

    def _transact(self, work: Callable[[sqlite3.Connection], None]) -> None:
        # A connection per call survives forks, and another process that clears the cache.
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        db = sqlite3.connect(self._store, timeout=_PATIENCE_SECONDS, isolation_level=None)
        with closing(db):
            db.text_factory = bytes
            db.execute("PRAGMA synchronous = OFF")  # Checksums catch what a power cut tears.
            db.execute("PRAGMA secure_delete = OFF")
            if db.execute("PRAGMA user_version").fetchone() == (0,):
                db.executescript(_SCHEMA)
            work(db)
            db.commit()

    def _warn_once(self, error: Exception) -> None:
        if self.folder not in _warned_of:
            _warned_of.add(self.folder)
            logger.warning(
                "Going on without the cache in %s (%s). Set SLICEWISE_CACHE to move it.",
                self.folder,
                error,
            )


def _bytes_in_use(db: sqlite3.Connection) -> int:
    pages, free, page_size = (
        db.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * page_size


def _limit_in_bytes() -> int:
    setting = os.environ.get("SLICEWISE_CACHE_GB") or DEFAULT_GB
    with suppress(ValueError):
        if 0 <= float(setting) < math.inf:
            return int(float(setting) * 1e9)
    raise SlicewiseError(f"SLICEWISE_CACHE_GB must be a number, 0 or more, not {setting!r}.")
