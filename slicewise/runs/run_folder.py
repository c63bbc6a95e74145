"""A run's folder: earlier results stay whole until the new ones are complete."""

import shutil
import uuid
from datetime import datetime
from pathlib import Path
from typing import Any

from slicewise.runs.config import read_yaml, to_yaml
from slicewise_core.errors import SlicewiseError
from slicewise_core.files import write_text

# metrics.json comes last: where it is, the run is finished.
RUN_FILES = (
    "model.ckpt",
    "config.yaml",
    "split.csv",
    "predictions.csv",
    "subjects.csv",
    "report.html",
    "metrics.json",
)


def default_folder(command: str) -> Path:
    return Path("runs", f"{command}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}")


class RunFolder:
    """Work goes on in `progress`, results gather in `staging`, and `publish` moves them up.

    Args:
        path: The folder.
        overwrite: Replace a run that is there.
        resume: Go on with the run that is there.
        inputs: Files that the run reads, and so must not replace.
    """

    def __init__(
        self, path: str | Path, overwrite: bool, resume: bool = False, inputs: tuple[Any, ...] = ()
    ) -> None:
        self.path = Path(path).expanduser()
        self.overwrite, self.resume, self.inputs = overwrite, resume, inputs

    @property
    def progress(self) -> Path:
        return self.path / "in-progress"

    @property
    def staging(self) -> Path:
        return self.progress / "results"

    @property
    def _plan(self) -> Path:
        return self.progress / "plan.yaml"

    def check(self) -> None:
        """Refuse, before any work, to lose anything."""
        if self.path.exists() and not self.path.is_dir():
            raise SlicewiseError(f"{self.path} is a file; --out takes a folder.")
        present = [self.path / name for name in RUN_FILES if (self.path / name).exists()]
        for given in map(Path, filter(None, self.inputs)):
            if given.exists() and any(given.samefile(file) for file in present):
                raise SlicewiseError(
                    f"This run would replace its input {given}. Choose another --out."
                )
        if self.progress.exists() and not self._plan.exists() and any(self.progress.glob("[!.]*")):
            raise SlicewiseError(
                f"{self.progress} is in the way. Move it, or choose another --out."
            )
        if self.overwrite or (self.resume and (self._plan.exists() or self.is_finished())):
            return
        if any(self.progress.glob("**/*.ckpt")):
            raise SlicewiseError(
                f"{self.path} holds an unfinished run. Add --resume to go on with it, or "
                "--overwrite to start again."
            )
        if present:
            raise SlicewiseError(
                f"{present[0]} already exists. Choose another --out, or add --overwrite."
            )

    def is_finished(self) -> bool:
        return (self.path / "metrics.json").exists() and not self._plan.exists()

    def begin(self, config: dict[str, Any], data_digest: str = "") -> bool:
        """Start or resume. Return False if this very run has already finished."""
        plan = _essentials(config) | {"content of the data": data_digest}
        if self.resume and self._plan.exists():
            self._check_same(read_yaml(self._plan), plan)
            return True
        if self.resume and self.is_finished() and not self.overwrite:
            self._check_same(_essentials(read_yaml(self.path / "config.yaml")), _essentials(config))
            return False
        self._clear_progress()
        write_text(self._plan, to_yaml(plan))
        return True

    def _check_same(self, earlier: dict[str, Any], now: dict[str, Any]) -> None:
        if changed := [key for key in now if to_yaml(earlier.get(key)) != to_yaml(now[key])]:
            raise SlicewiseError(
                f"Cannot resume {self.path}: the {changed[0]} differs from that run's. Repeat its "
                "command, or start again with --overwrite."
            )

    def publish(self) -> None:
        """Put the staged files in place. A kill in here is mended by resuming."""
        try:
            (self.path / "metrics.json").unlink(missing_ok=True)
            for name in RUN_FILES:
                if (self.staging / name).exists():
                    (self.staging / name).replace(self.path / name)
                else:
                    (self.path / name).unlink(missing_ok=True)
        except OSError as error:
            raise SlicewiseError(f"Cannot write {error.filename}: {error.strerror}") from error
        self._clear_progress()

    def _clear_progress(self) -> None:
        # The plan goes last, since it marks the folder as ours.
        for entry in self.progress.glob("*"):
            if entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            elif entry != self._plan:
                entry.unlink()
        shutil.rmtree(self.progress, ignore_errors=True)


def _essentials(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that decide the result; devices and logging may change on resuming."""
    essentials = {key: config.get(key) for key in ("seed_everything", "model", "data")}
    return essentials | {"max_epochs": config["trainer"].get("max_epochs")}
