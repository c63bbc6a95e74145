"""A sweep's folder: which sweep it holds, and which processes are at work in it."""

import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from slicewise.runs.config import read_yaml, to_yaml
from slicewise.runs.run_folder import FILES
from slicewise.runs.targets import Inputs, check_targets
from slicewise_core.data.cache import digest
from slicewise_core.errors import SlicewiseError
from slicewise_core.files import write_text

_RESULTS = ("trials.csv", "report.html", "best.yaml", "best-split.csv", "best", "study.db")


class SweepFolder:
    """Several processes may share it. Each holds a lock there, which its death releases."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.database = self.path / "study.db"
        self._record, self._locks = self.path / "study.yaml", self.path / ".locks"
        # Locks are trusted on their own machine only: some cluster file systems keep them local.
        self._place = digest(socket.gethostname(), str(self.path.resolve()))[:12]

    def check(self, inputs: Inputs, overwrite: bool) -> None:
        """Refuse, before any work, to lose anything."""
        winner = [f"best/{name}" for name in FILES["fit"]]
        check_targets(self.path, [*_RESULTS, self._record.name, *winner], inputs, overwrite=True)
        present = [self.path / name for name in _RESULTS if (self.path / name).exists()]
        if self._record.exists() and "sweep" in read_yaml(self._record):
            return
        if not overwrite and (taken := [*present, *self.path.glob(self._record.name)]):
            raise SlicewiseError(
                f"{taken[0]} already exists. Choose another --out, or add --overwrite."
            )

    def begin(self, identity: dict[str, Any], overwrite: bool) -> None:
        """Start the sweep that `identity` describes, or check that it is the one in the folder."""
        with self.alone():
            if self._record.exists() and not overwrite:
                earlier = read_yaml(self._record)["sweep"]
                if changed := [key for key in identity if earlier.get(key) != identity[key]]:
                    raise SlicewiseError(
                        f"{self.path} holds another sweep: the {changed[0]} differs. Repeat its "
                        "command, choose another --out, or start again with --overwrite."
                    )
                return
            if not all(self.has_ended(lock.name) for lock in self._locks.glob(f"{self._place}-*")):
                raise SlicewiseError(f"A sweep is at work in {self.path}. Stop it first.")
            for file in (self.database, self.database.with_suffix(".db-journal")):
                file.unlink(missing_ok=True)
            write_text(self._record, to_yaml({"sweep": identity, "tested": []}))

    def tested(self) -> list[int]:
        """The trials that have been scored on the test part. The last is the one in `best`."""
        return read_yaml(self._record)["tested"]

    def add_tested(self, trial: int) -> None:
        record = read_yaml(self._record)
        write_text(self._record, to_yaml(record | {"tested": [*record["tested"], trial]}))

    def alone(self) -> FileLock:
        """A lock for changing the folder's files."""
        self._locks.mkdir(parents=True, exist_ok=True)
        return FileLock(self._locks / "folder")

    @contextmanager
    def as_worker(self) -> Iterator[str]:
        """Yield a name, for which `has_ended` is false as long as this block runs."""
        name = f"{self._place}-{uuid.uuid4().hex[:12]}"
        with FileLock(self._locks / name):
            yield name
        (self._locks / name).unlink(missing_ok=True)

    def has_ended(self, worker: str) -> bool:
        """Whether a worker is sure to be gone, which is known only of this machine and folder."""
        if worker.startswith(self._place):
            with suppress(Timeout), FileLock(self._locks / Path(worker).name, timeout=0):
                return True
        return False
