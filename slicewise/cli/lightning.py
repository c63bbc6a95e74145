"""The LightningCLI behind every command that trains or predicts."""

import json
import re
import warnings
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from datamodules import SliceDataModule
from lightning_modules.staged import Staged
from slicewise.cli.arguments import parser_options, take_configs
from slicewise.runs.config import SECTIONS, Config, MergedConfig, config_files
from slicewise.runs.tracking import Tracking
from slicewise.runs.trainers import DEFAULTS, quiet_lightning
from slicewise_core.evaluation.operating_point import Aim
from slicewise_core.settings import parse_value


class SlicewiseCLI(LightningCLI):
    """Parses and checks a command line. Workflows make the objects, anew for each fold or trial.

    Args:
        command: The command's name.
        args: What follows it.
        add_arguments: Adds the command's own options.
        takes_model: Whether the command line describes the model.
    """

    def __init__(
        self,
        command: str,
        args: list[str],
        add_arguments: Callable[[LightningArgumentParser], None],
        takes_model: bool = True,
    ) -> None:
        self.add_own_arguments, self.takes_model = add_arguments, takes_model
        config, rest = take_configs(args)
        self.files = config_files(config)
        self.given_model = None if takes_model else config.pop("model", None)
        # `wandb agent` writes Python's None.
        rest = [re.sub(r"^(--[\w.]+)=None$", r"\1=null", argument) for argument in rest]
        self.args = [f"--config={json.dumps(config, default=str, ensure_ascii=False)}", *rest]
        with warnings.catch_warnings(), quiet_lightning():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            warnings.filterwarnings("ignore", module="jsonargparse|lightning.pytorch.cli")
            super().__init__(
                Staged,
                SliceDataModule,
                subclass_mode_model=True,
                trainer_defaults=DEFAULTS,
                seed_everything_default=0,
                parser_kwargs=parser_options(command),
                args=self.args,
                run=False,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self.add_own_arguments(parser)
        parser.add_lightning_class_args(SliceDataModule, "data")
        if self.takes_model:
            parser.add_lightning_class_args(Staged, "model", subclass_mode=True, required=False)
        parser.add_class_arguments(Aim, "operating_point")
        parser.add_optimizer_args()
        parser.add_lr_scheduler_args()
        parser.add_class_arguments(Tracking, "wandb")
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{key}": value for key, value in DEFAULTS.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Keep the seed from LightningCLI, since workflows check it and seed each step."""
        super().parse_arguments(parser, args)
        self.seed, self.config.seed_everything = self.config.seed_everything, False
        if self.seed is True:
            self.seed = seed_everything(verbose=False)

    def instantiate_classes(self) -> None:
        """Leave the objects to the workflows."""
        self.config.seed_everything = self.seed

    def sections(self, defaults: bool = True) -> Config:
        """The config as plain data; without `defaults`, only what the user gave."""
        config: Any = self.config if defaults else self.parser.parse_args(self.args, defaults=False)
        plain = parse_value(self.parser.dump(config, skip_validation=True, skip_unset=False))
        sections = MergedConfig(
            {name: plain[name] for name in SECTIONS if plain.get(name) is not None}
        )
        sections.files = self.files
        return sections
