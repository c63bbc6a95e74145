"""A run's folder: earlier results stay whole until the new ones are complete."""

import json
import logging
import shutil
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from slicewise.runs.config import Config, read_yaml, to_yaml
from slicewise.runs.signals import slurm_job
from slicewise.runs.targets import Inputs, check_targets, locked, remove_pooled_table
from slicewise.runs.trainers import INCIDENTAL
from slicewise_core.data.cache import digest
from slicewise_core.errors import SlicewiseError
from slicewise_core.files import write_text
from slicewise_core.report.exports import EXPORT_FOLDERS, list_exports

logger = logging.getLogger(__name__)

_SCORES = ("config.yaml", "predictions.csv", "subjects.csv", "report.html", "metrics.json")
FILES = {
    "fit": ("model.ckpt", "model.seen", "split.csv", *_SCORES),
    "crossval": ("split.csv", *_SCORES),
    "test": _SCORES,
    "compare": ("leaderboard.csv", "leaderboard.html"),
}


def default_folder(command: str) -> Path:
    """Name a new folder in `runs`. A requeued SLURM job gets the same name again."""
    if job := slurm_job():
        return Path("runs", f"{command}-job{job}-{digest(*sys.argv[1:])[:8]}")
    return Path("runs", f"{command}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}")


class RunFolder:
    """Work goes on in `progress`, results gather in `staging`, and `publish` moves them up.

    Args:
        path: The folder.
        command: A key of `FILES`.
        overwrite: Replace a run that is there.
        resume: Go on with the run that is there. A SLURM job does so with its own run unasked.

    Attributes:
        origin: What the run came from, beside its config. `metrics.json` keeps it as `run`.
        files: What the run writes, beside its figures and tables.
    """

    def __init__(
        self, path: str | Path, command: str, overwrite: bool, resume: bool = False
    ) -> None:
        self.path, self.command = Path(path).expanduser(), command
        self.overwrite, self.resume = overwrite, resume
        self.origin: dict[str, str] = {}
        self.files: tuple[str, ...] = FILES[command]

    @property
    def progress(self) -> Path:
        return self.path / "in-progress"

    @property
    def staging(self) -> Path:
        return self.progress / "results"

    @property
    def _plan(self) -> Path:
        return self.progress / "plan.yaml"

    def metrics(self) -> dict[str, Any]:
        """Return the metrics of the finished run."""
        return json.loads((self.path / "metrics.json").read_text(encoding="utf-8"))

    def _earlier(self) -> Config | None:
        """The config of the run that is there, finished or not, with its origin as `run`."""
        if self._plan.exists():
            return read_yaml(self._plan)
        try:
            return read_yaml(self.path / "config.yaml") | {"run": self.metrics().get("run")}
        except (OSError, ValueError, AttributeError, SlicewiseError):
            return None

    def _resumes(self, earlier: Config | None) -> bool:
        if earlier is None or (self.overwrite and not self._plan.exists()):
            return False
        job = (earlier.get("run") or {}).get("slurm_job")
        return self.resume or (bool(job) and job == slurm_job())

    def check(self, inputs: Inputs = ()) -> None:
        """Refuse, before any work, to lose anything.

        Args:
            inputs: Files that the run reads, and so must not replace.
        """
        if self.progress.exists() and not self._plan.exists() and any(self.progress.glob("[!.]*")):
            raise SlicewiseError(
                f"{self.progress} is in the way. Move it, or choose another --out."
            )
        resumes = self._resumes(self._earlier())
        if resumes and not self._plan.exists():
            return  # It has finished, so nothing will be written.
        if not (resumes or self.overwrite) and any(self.progress.glob("**/*.ckpt")):
            raise SlicewiseError(
                f"{self.path} holds an unfinished run. Add --resume to go on with it, or "
                "--overwrite to start again."
            )
        replaces = resumes or self.overwrite or (self.resume and self.command == "compare")
        if self.command == "compare":
            return check_targets(self.path, FILES["compare"], inputs, replaces)
        # A name in each folder of exports has that folder checked too.
        exports = [*list_exports(self.path), *(f"{name}/.partial" for name in EXPORT_FOLDERS)]
        check_targets(self.path, [*self.files, *exports], inputs, replaces)
        others = set(FILES["fit"]) - set(self.files)
        if left := sorted(name for name in others if (self.path / name).exists()):
            raise SlicewiseError(
                f"{self.path / left[0]} belongs to another command's run, and would be left beside "
                "scores that are not its own. Choose another --out."
            )

    @contextmanager
    def locked(self, inputs: Inputs = ()) -> Iterator[None]:
        """Hold the folder, and check it again now that no other command can change it."""
        with locked(self.path):
            self.check(inputs)
            yield

    def begin(self, config: Config, data: str = "", start: str = "") -> bool:
        """Start or resume. Return False if this very run has already finished.

        Args:
            config: The run's whole config.
            data: A digest of the scans and their labels.
            start: A digest of the checkpoint that the run starts from.
        """
        self.origin = {"command": self.command, "data": data, "start": start}
        self.origin["slurm_job"] = slurm_job()
        earlier = self._earlier()
        if earlier and self._resumes(earlier):
            if not (changed := self._difference(earlier, config)):
                if not self._plan.exists():
                    return False
                if earlier.get("run"):
                    write_text(self._plan, to_yaml(config | {"run": self.origin}))
                    return True
                logger.warning("An earlier release began this run, so it starts again.")
            elif self.resume or not self.overwrite:
                raise SlicewiseError(
                    f"Cannot resume {self.path}: the {changed} differs from that run's. Repeat its "
                    "command, or start again with --overwrite."
                )
        self._clear_progress()
        write_text(self._plan, to_yaml(config | {"run": self.origin}))
        return True

    def _difference(self, earlier: Config, config: Config) -> str:
        """Name what keeps `config` from being the earlier run, or return ""."""
        origin = earlier.get("run")
        if not origin and not self._plan.exists():  # Format 1's release recorded none.
            origin = self.origin | {"command": "crossval" if "folds" in self.metrics() else "fit"}
            logger.warning("An earlier release wrote this run, so changed scans cannot be told.")
        names = {
            "command": "command",
            "data": "content of the data",
            "start": "starting checkpoint",
        }
        differing = [
            name for key, name in names.items() if origin and origin[key] != self.origin[key]
        ]
        for section in ("seed_everything", "model", "data", "optimizer", "lr_scheduler"):
            if not _agree(earlier.get(section), config.get(section)):
                differing.append(section)
        if not _agree(earlier.get("operating_point", {}), config.get("operating_point", {})):
            differing.append("operating_point")
        if "trainer" in earlier and _learning(earlier["trainer"]) != _learning(config["trainer"]):
            differing.append("trainer")
        return differing[0] if differing else ""

    def publish(self) -> None:
        """Put the staged files in place. A kill in here is mended by resuming."""
        staged = sorted(file for file in self.staging.rglob("*") if file.is_file())
        try:
            for name in self._earlier_exports():
                (self.path / name).unlink()
            (self.path / "metrics.json").unlink(missing_ok=True)
            remove_pooled_table(self.path / "subjects.csv")
            # metrics.json comes last: where it is, the run is finished.
            for file in sorted(staged, key=lambda file: file.name == "metrics.json"):
                target = self.path / file.relative_to(self.staging)
                target.parent.mkdir(exist_ok=True)
                file.replace(target)
        except OSError as error:
            raise SlicewiseError(f"Cannot write {error.filename}: {error.strerror}") from error
        self._clear_progress()

    def _earlier_exports(self) -> set[str]:
        """The figures and tables that the run which is there wrote. Any others are the user's."""
        try:
            return set(self.metrics()["exports"]) & set(list_exports(self.path))
        except (OSError, ValueError, KeyError, TypeError):
            return set()

    def _clear_progress(self) -> None:
        # The plan goes last, since it marks the folder as ours.
        for entry in self.progress.glob("*"):
            if entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            elif entry != self._plan:
                entry.unlink()
        shutil.rmtree(self.progress, ignore_errors=True)


def _learning(trainer: dict[str, Any]) -> dict[str, Any]:
    """A Trainer's settings that change what is learned. A time limit may be raised on resuming."""
    return {key: item for key, item in trainer.items() if key not in (*INCIDENTAL, "max_time")}


def _agree(earlier: Any, now: Any) -> bool:
    """Whether two configs are equal, but for settings that the earlier release did not have."""
    if isinstance(earlier, dict) and isinstance(now, dict):
        return all(_agree(item, now.get(key)) for key, item in earlier.items())
    if isinstance(earlier, Sequence) and isinstance(now, list):
        return len(earlier) == len(now) and all(map(_agree, earlier, now))
    return earlier == now
