"""Weights & Biases. Scans, their names and checkpoints are uploaded only on request."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from lightning.pytorch.loggers import Logger, WandbLogger

from slicewise.runs.config import Config
from slicewise_core import distributed
from slicewise_core.data.cache import digest
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.metrics import OVERALL
from slicewise_core.evaluation.outcomes import probability_columns

logger = logging.getLogger(__name__)

WITHHELD = "(withheld)"
_PRIVATE_KEYS = ("source", "subject_pattern", "default_root_dir", "save_dir", "dirpath")
_PATH = re.compile(
    r"[/\\]|\.(pt|pth|bin|ckpt|safetensors|onnx|np[yz]|csv|xlsx|json|txt|nii|gz|nrrd|dcm|png)$",
    re.I,
)
_MISTAKES_UPLOADED = 24
# Left on, these would send the host's name, the command line, console output and git remote.
_DISCREET: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "host": WITHHELD,
    "save_code": False,
    "x_disable_meta": True,
    "x_save_requirements": False,
}


@dataclass(frozen=True)
class Tracking:
    """Logging to Weights & Biases.

    Attributes:
        enabled: Log at all. `--config wandb` sets it.
        project: The W&B project.
        entity: The W&B user or team.
        group: The W&B group; folds and trials get one of their own by default.
        upload_names: Also upload the predictions table, with file names and subject IDs.
        upload_scans: Also upload pictures of the worst mistakes.
        upload_checkpoint: Also upload model.ckpt, which is derived from your scans.
    """

    enabled: bool = False
    project: str = "slicewise"
    entity: str | None = None
    group: str | None = None
    upload_names: bool = False
    upload_scans: bool = False
    upload_checkpoint: bool = False


class _CurveLogger(WandbLogger):
    """Draws each stage against the epoch, and logs from any process, as folds on other GPUs do."""

    def __init__(self, run: Any, folder: Path) -> None:
        super().__init__(experiment=run, save_dir=folder)
        self.run, self.curves = run, set[str]()

    def log_hyperparams(self, *_: Any) -> None:
        """The run has its config already, with the paths withheld."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        names = {re.sub("/.*", "/*", name) for name in metrics}
        for name in names - self.curves - {"epoch"}:
            self.run.define_metric(name, step_metric="epoch")
            self.curves.add(name)
        self.run.log(dict(metrics))


class Tracker:
    """One W&B run, as a context. When tracking is off, or not on the first process, it is idle.

    A run with a `name` is a part of a command: a fold or a trial.
    """

    _open: ClassVar[int] = 0  # How many runs this process has open.

    def __init__(
        self,
        options: Tracking,
        config: Config,
        folder: Path,
        job_type: str,
        group: str | None = None,
        name: str | None = None,
    ) -> None:
        self.options, self.config, self.folder = options, config, folder
        self.job_type, self.name = job_type, name
        self.group = group or options.group
        if options.enabled and not self.group and job_type != "fit":
            # The same on every process, and after resuming.
            self.group = f"{job_type}-{digest(str(folder.absolute()), repr(config))[:8]}"
        self.run: Any = None
        self.loggers: list[Logger] = []

    def child(self, name: str, config: Config) -> "Tracker":
        """The run of a part such as `fold-3`, in this run's group."""
        kind = name.partition("-")[0]
        if not (self.options.upload_names or re.fullmatch(r"\w+-\d{1,2}", name)):
            name = kind  # A manifest may name its folds after subjects or hospitals.
        return Tracker(self.options, config, self.folder, kind, self.group, name)

    def __enter__(self) -> Self:
        if self.options.enabled and distributed.rank() == 0:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            import wandb

            try:
                self.run = self._start(is_part=bool(self.name or Tracker._open))
            except wandb.Error as error:
                raise SlicewiseError(f"W&B did not start: {error}") from error
            Tracker._open += 1
            self.loggers = [_CurveLogger(self.run, self.folder)]
        return self

    def _start(self, is_part: bool) -> Any:
        import wandb

        settings, session = dict(_DISCREET), wandb.setup().settings
        if is_part:
            settings["silent"] = True
        if session.mode in ("online", "run", "shared") and not _is_logged_in():
            settings["mode"] = "offline"
            if not self.name:
                logger.warning(
                    "Not logged in to W&B, so logging offline. To upload later: wandb login, "
                    "then wandb sync %s",
                    self.folder / "wandb" / "offline-run-*",
                )
        self.folder.mkdir(parents=True, exist_ok=True)
        agents = session.run_id, session.sweep_id
        if is_part:  # `wandb agent` hands out one run, and it is the whole command's.
            session.run_id = session.sweep_id = None
        try:
            return wandb.init(
                project=None if agents[1] else self.options.project,
                entity=None if agents[1] else self.options.entity,
                group=self.group,
                job_type=self.job_type,
                name=self.name,
                dir=self.folder,
                config=self._uploadable(self.config),
                reinit="create_new",
                settings=wandb.Settings(**settings),
            )
        finally:
            session.run_id, session.sweep_id = agents

    def _uploadable(self, value: Any) -> Any:
        return value if self.options.upload_names else _without_names(value)

    def __exit__(self, error_type: Any, *_: Any) -> None:
        if self.run:
            Tracker._open -= 1
            self.run.finish(exit_code=int(error_type is not None))

    def log(self, values: dict[str, Any]) -> None:
        if self.run:
            self.run.log(values)

    def log_table(self, name: str, table: pd.DataFrame) -> None:
        if self.run:
            import wandb

            rows = pd.DataFrame(self._uploadable(table.to_dict("records")), columns=table.columns)
            # A column of a W&B table holds one type.
            mixed = {key: rows[key].map(str) for key in rows if rows[key].dtype == object}
            self.run.log({name: wandb.Table(dataframe=rows.assign(**mixed))})

    def log_scores(self, metrics: dict[str, Any], names: Sequence[str], is_tested: bool) -> bool:
        """Log a run's scores, and tell whether its test results may be logged.

        Args:
            metrics: The run's metrics.
            names: The scores to take from them. The first is also logged as `test_<name>`.
            is_tested: Whether the run has a test part.
        """
        if validation := metrics.get("validation"):
            self.log({f"validation/{name}": score for name, score in validation.items()})
        # An agent's trials must not be chosen by their test scores.
        if not (self.run and is_tested) or (self.job_type == "fit" and self.run.sweep_id):
            return False
        if as_given := metrics.get("as_given"):
            self.log({f"as_given/{name}": as_given[name] for name in names})
        if "n_slices" not in metrics:  # No slice is free of leaks.
            return False
        self.log({f"test/{name}": metrics[name] for name in names})
        self.log({f"test_{names[0]}": metrics[names[0]]})
        return True

    def log_results(
        self, metrics: dict[str, Any], table: pd.DataFrame | None, slices: SliceSet
    ) -> None:
        """Log a classifier's scores and, from its `table` of predictions, its charts."""
        if not self.log_scores(metrics, OVERALL, table is not None) or table is None:
            return
        import wandb

        if point := metrics.get("operating_point"):
            self.log({f"test/{name}": point[name] for name in ("sensitivity", "specificity")})
        classes = metrics["classes"]
        truth = pd.Index(classes).get_indexer(table["label"])
        probabilities = table[probability_columns(classes)].to_numpy()
        guess = probabilities.argmax(axis=1)
        charts: dict[str, Any] = {
            "confusion": wandb.plot.confusion_matrix(None, truth, guess, classes)
        }
        if len(present := np.unique(truth)) > 1:
            # W&B's curves take one column for each class that occurs.
            ranked = np.searchsorted(present, truth), probabilities[:, present]
            names = [classes[number] for number in present]
            charts["roc"] = wandb.plot.roc_curve(*ranked, names)
            charts["pr"] = wandb.plot.pr_curve(*ranked, names)
        self.log(charts)
        if self.options.upload_names:
            self.log_table("predictions", table)
        wrong = np.flatnonzero(guess != truth)
        if self.options.upload_scans and len(wrong):
            worst = table.iloc[wrong[np.argsort(-probabilities[wrong].max(1))][:_MISTAKES_UPLOADED]]
            captions = worst["label"] + " taken for " + worst["prediction"]
            pictures = zip(slices.pixels(worst.index)[:, 0], captions, strict=True)
            self.log({"mistakes": [wandb.Image(pixels, caption=text) for pixels, text in pictures]})

    def log_checkpoint(self, path: Path) -> None:
        if self.run and self.options.upload_checkpoint:
            self.run.log_artifact(str(path), name=f"model-{self.run.id}", type="model")


def _is_logged_in() -> bool:
    import wandb

    # With a run of the caller's own under way, `login` answers False whatever the truth.
    return wandb.login(prompt=False, verify=False) if wandb.run is None else not wandb.run.offline


def _without_names(value: Any, key: str = "") -> Any:
    """`value`, less whatever names a file or a folder, or could spell out a subject."""
    if isinstance(value, dict):
        return {name: _without_names(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_names(item, key) for item in value]
    is_private = key.rpartition(".")[2] in _PRIVATE_KEYS and value is not None
    return WITHHELD if is_private or _PATH.search(str(value)) else value
