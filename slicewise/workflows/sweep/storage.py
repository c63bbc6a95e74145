"""Where a sweep's trials are kept: a SQLite file, or a database whose password stays secret."""

import random
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from optuna.exceptions import OptunaError
from optuna.storages import RDBStorage
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from slicewise_core.errors import SlicewiseError

HEARTBEAT_SECONDS, GRACE_SECONDS = 10, 120
_ATTEMPTS = 4


class Storage:
    """The database at `url` or, without one, the SQLite `file`."""

    def __init__(self, url: str | None, file: Path) -> None:
        self._url, self.file = _parse(url) if url else None, file

    @property
    def is_local(self) -> bool:
        return self._url is None

    @contextmanager
    def connect(self, **options: Any) -> Iterator[RDBStorage]:
        """Yield Optuna's storage. Its errors, and its driver's, become ours."""
        try:
            database = self._open(options)
            try:
                yield database
            finally:
                database.remove_session()
                database.engine.dispose()
        except (SQLAlchemyError, OptunaError) as error:
            raise self._refusal(error) from None

    def _open(self, options: dict[str, Any], attempts: int = _ATTEMPTS) -> RDBStorage:
        engine: dict[str, Any] = {"pool_pre_ping": True}
        if self._url is None:  # A folder's name may hold characters that a URL cannot.
            engine["creator"] = partial(
                sqlite3.connect, self.file, timeout=60, check_same_thread=False
            )
        elif self._url.drivername == "postgresql+psycopg":
            engine["connect_args"] = {"connect_timeout": self._url.query.get("connect_timeout", 10)}
        url = self._url or make_url("sqlite:///study.db")
        try:
            return RDBStorage(
                url.render_as_string(hide_password=False),
                engine,
                heartbeat_interval=HEARTBEAT_SECONDS,
                grace_period=GRACE_SECONDS,
                **options,
            )
        except ImportError as error:
            raise SlicewiseError(
                f"The driver for {url.drivername} is missing ({error.__cause__}). For PostgreSQL: "
                "pip install 'psycopg[binary]'."
            ) from None
        except Exception as error:  # Drivers and the schema's check each raise their own.
            if attempts == 1:
                raise self._refusal(error) from None
        time.sleep(random.uniform(0.1, 0.6))  # Workers that start together race to make the tables.
        return self._open(options, attempts - 1)

    def _refusal(self, error: BaseException) -> SlicewiseError:
        cause = error.__cause__ or error
        reason = self.censor(str(getattr(cause, "orig", cause))).strip().partition("\n")[0]
        where = self.file if self.is_local else "--storage"
        return SlicewiseError(f"Cannot use the sweep's database ({where}): {reason}")

    def censor(self, text: str) -> str:
        """`text` without the password."""
        if self._url:
            in_query = self._url.normalized_query.get("password", ())
            for password in filter(None, (self._url.password, *in_query)):
                text = text.replace(password, "***").replace(quote(password, safe=""), "***")
        return text


def _parse(text: str) -> URL:
    # No message repeats the URL: in one that does not parse, the password could be anywhere.
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        url = None
    if url is None or text.count("@") > 1 or not url.database or url.database == ":memory:":
        raise SlicewiseError(
            "--storage takes a URL such as postgresql://USER:PASSWORD@HOST/DATABASE. "
            "In the password, write @ as %40."
        )
    is_postgres = url.drivername in ("postgres", "postgresql")
    return url.set(drivername="postgresql+psycopg") if is_postgres else url
