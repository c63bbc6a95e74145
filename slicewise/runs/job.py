"""A config made ready to run."""

import inspect
from pathlib import Path

import torch
from lightning.pytorch import Trainer

from datamodules import SliceDataModule
from lightning_modules import Recipe
from slicewise.runs.config import Config
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.tracking import Tracking
from slicewise.runs.trainers import DEFAULTS, Trainers
from slicewise_core import distributed
from slicewise_core.errors import SlicewiseError
from slicewise_core.specs import build, construct, describe


class Job:
    """Checks a config's settings and holds what they describe. Nothing is read yet."""

    def __init__(self, config: Config, data: SliceDataModule | None = None) -> None:
        self.given = config
        self.seed = int(config["seed_everything"])
        if not 0 <= self.seed < 2**32:
            raise SlicewiseError(f"seed_everything must be from 0 to 2³² − 1, not {self.seed}.")
        self.trainers = Trainers(config["trainer"])
        self.device = self.trainers.device
        self.tracking = construct(Tracking, config["wandb"])
        self.data = data or construct(SliceDataModule, config["data"])
        self.data.seed, self.data.device = self.seed, self.device

    def new_model(self) -> Recipe:
        if not self.given.get("model"):
            raise SlicewiseError(
                "Name a recipe, as in --config fesae; `slicewise recipes` lists them."
            )
        torch.manual_seed(self.seed)
        model = build(self.given["model"])
        if not isinstance(model, Recipe):
            raise SlicewiseError("The model's class_path must name a lightning_modules.Recipe.")
        return model

    def start(self, folder: RunFolder) -> None:
        """Check the folder and read the data, so that bad input is refused once; then launch."""
        if self.trainers.leads:
            folder.check()
        len(self.data.slices)
        self.trainers.launch()
        # Each process makes up its own default.
        folder.path = distributed.on_rank_zero(lambda: folder.path)

    def record(self, model: Recipe) -> Config:
        """The config with every default written out: enough to repeat the run from anywhere."""
        data = describe(self.data)["init_args"]
        data["source"] = str(Path(data["source"]).expanduser().absolute())
        usual = {name: each.default for name, each in inspect.signature(Trainer).parameters.items()}
        usual |= DEFAULTS
        trainer = self.given["trainer"].items()
        return {
            "seed_everything": self.seed,
            "model": describe(model),
            "data": data,
            "trainer": {key: item for key, item in trainer if item not in (None, usual.get(key))},
            "wandb": describe(self.tracking),
        }
