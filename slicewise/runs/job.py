"""A config made ready to run."""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from datamodules import SliceDataModule
from lightning_modules.callbacks.feeding import serve
from lightning_modules.staged import Staged
from lightning_modules.stages import FitStage
from slicewise.runs import processes, signals
from slicewise.runs.config import Config, config_files
from slicewise.runs.opening import announce
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.tracking import Tracking
from slicewise.runs.trainers import DEFAULTS, Trainers, quiet_lightning
from slicewise_core import distributed
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.operating_point import Aim
from slicewise_core.features.base import Extractor
from slicewise_core.features.prefetch import Prefetch, needs_no_weights
from slicewise_core.specs import arguments_of, build, construct, describe, import_class

logger = logging.getLogger(__name__)

# Each of these sections, and where a class that it names without a path is found.
_OPTIMIZER_SECTIONS = {"optimizer": "torch.optim", "lr_scheduler": "torch.optim.lr_scheduler"}


class Job:
    """Checks a config's settings and holds what they describe. Nothing is read yet.

    Args:
        config: The merged config.
        data: A datamodule to share with other jobs, in place of the config's.
    """

    def __init__(self, config: Config, data: SliceDataModule | None = None) -> None:
        self.given = config
        self.seed = int(config["seed_everything"])
        if not 0 <= self.seed < 2**32:
            raise SlicewiseError(f"seed_everything must be from 0 to 2³² − 1, not {self.seed}.")
        self.trainers = Trainers(config["trainer"])
        self.device = self.trainers.device
        self.tracking = construct(Tracking, config["wandb"])
        self.aim = construct(Aim, config["operating_point"])
        self.data = data or construct(SliceDataModule, config["data"])
        self.data.seed, self.data.device = self.seed, self.device
        self._extractors: Sequence[Extractor] = ()

    def new_model(self) -> Staged:
        """Build the config's recipe, untrained."""
        if not self.given.get("model"):
            raise SlicewiseError(
                "Name a recipe, as in --config fesae; `slicewise recipes` lists them."
            )
        torch.manual_seed(self.seed)
        model = build(self.given["model"])
        if not isinstance(model, Staged):
            raise SlicewiseError(
                "The model's class_path must name a lightning_modules.Recipe or UNet."
            )
        serve(self.data, model)
        self._extractors = getattr(model, "extractors", ())
        return self.with_optimizer(model)

    def extract_frozen_features(self, spare: Staged | None = None) -> None:
        """Compute the features that all folds and trials share, with every process helping.

        Args:
            spare: A `new_model` that is not needed any more, to save building another.
        """
        for recipe in (spare or self.new_model()).recipes():
            if hasattr(recipe, "extractor") and recipe.frozen_extractors():
                recipe.take_inputs(self.data.slices.sequences)
                self.data.store.fill(recipe.extractor, self.device)

    def with_optimizer(self, model: Staged) -> Staged:
        """Give a recipe the config's optimiser and scheduler, once they are seen to work."""
        model.optimizer, model.lr_scheduler = map(self._factory, _OPTIMIZER_SECTIONS)
        if not (model.optimizer or model.lr_scheduler):
            return model
        if all(isinstance(stage, FitStage) for stage in model.make_stages()):
            raise SlicewiseError("This recipe trains no network, so it takes no optimiser.")
        try:
            optimizer = (model.optimizer or torch.optim.AdamW)([torch.zeros(1, 1)])
            if model.lr_scheduler:
                model.lr_scheduler(optimizer)
        except (TypeError, ValueError) as error:
            raise SlicewiseError(f"Bad optimizer or lr_scheduler: {error}") from error
        return model

    def _factory(self, section: str) -> Callable[..., Any] | None:
        spec = self.given.get(section)
        if not spec or callable(spec):
            return spec
        spec = {"class_path": spec} if isinstance(spec, str) else spec
        if not (path := spec.get("class_path")):
            raise SlicewiseError(f"The {section} needs a class, as in --optimizer SGD.")
        cls = import_class(path if "." in path else f"{_OPTIMIZER_SECTIONS[section]}.{path}")
        return partial(cls, **arguments_of(spec))

    @contextmanager
    def on_every_device(self, prepare: Callable[[], Any]) -> Iterator[None]:
        """Run `prepare` and then the block, in a process for each device.

        Where we start the other processes ourselves, `prepare` comes first, so that bad input is
        refused once. Those that torchrun or SLURM started join first, so that all hear of it.
        """
        trainers = self.trainers
        with ExitStack() as stack:
            stack.enter_context(signals.stopping_on_sigterm())
            if trainers.processes == 1:
                prepare()
            else:
                environment = trainers.first.strategy.cluster_environment  # type: ignore[attr-defined]
                if not (started := environment.creates_processes_externally):
                    prepare()
                if distributed.world_size() == 1:
                    with quiet_lightning():
                        processes.launch(trainers.first)
                stack.enter_context(processes.ending_together())
                if started:
                    prepare()
            yield

    @contextmanager
    def working_in(self, folder: RunFolder, *inputs: str | Path | None) -> Iterator[None]:
        """Read the scans, say what was understood, and hold the folder during the block.

        Args:
            folder: Where the results go.
            inputs: Files that the command reads, beside its configs and scans.
        """
        with ExitStack() as stack:

            def prepare() -> None:
                if self.trainers.leads:
                    folder.check([self.data.source, *inputs, *config_files(self.given)])
                slices = self._read()
                if self.trainers.leads:
                    stack.enter_context(folder.locked(slices.files_read()))
                    announce(slices, self.device, self.trainers.processes)

            if number := self.trainers.requeue_signal:
                stack.enter_context(signals.requeueing_on(number, self.trainers.leads))
            with self.on_every_device(prepare):
                # Each process makes up a default folder of its own.
                folder.path = distributed.on_rank_zero(lambda: folder.path)
                try:
                    yield
                except (KeyboardInterrupt, signals.Stopped):
                    if self.trainers.leads and folder.progress.exists():
                        logger.error("To go on, repeat it with --out %s --resume.", folder.path)
                    raise

    def _read(self) -> SliceSet:
        """Open the scans. Features that need no weights are computed while others are decoded."""
        takes_all = self.trainers.processes == 1 and self.data.classes is None
        ready = [each for each in self._extractors if takes_all and needs_no_weights(each)]
        with Prefetch(ready, self.device) as self.data.listener:
            try:
                return self.data.slices
            finally:
                self.data.listener = None

    def record(self, model: Staged) -> Config:
        """Return the config with every default written out: enough to repeat the run anywhere."""
        data = describe(self.data)["init_args"]
        data["source"] = str(Path(data["source"]).expanduser().absolute())
        usual = {name: each.default for name, each in inspect.signature(Trainer).parameters.items()}
        usual |= DEFAULTS
        trainer = {
            key: item for key, item in self.given["trainer"].items() if item != usual.get(key)
        }
        optimizers = {name: self.given.get(name) for name in _OPTIMIZER_SECTIONS}
        return {
            "seed_everything": self.seed,
            "model": describe(model),
            "data": data,
            "operating_point": describe(self.aim),
            "trainer": _writable(trainer),
            **_writable(optimizers),
            "wandb": describe(self.tracking),
        }


def _writable(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that are set, less the objects among them, which YAML cannot hold."""
    kept = {}
    for name, given in settings.items():
        plain = describe(given)
        if given is not None and None in (plain if isinstance(plain, list) else [plain]):
            logger.warning("config.yaml leaves out the objects that were given as %s.", name)
            plain = [item for item in plain or () if item is not None] or None
        if plain is not None:
            kept[name] = plain
    return kept
