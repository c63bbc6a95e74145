"""The `predict` command. It imports Lightning only for a checkpoint."""

from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import pandas as pd
from jsonargparse import ArgumentParser

from slicewise.cli.arguments import add_out, add_trust, new_parser, take_configs
from slicewise.cli.imports import import_lightning_without_extras, without_wandb
from slicewise.cli.printing import print_table
from slicewise.runs.config import Config, load_config
from slicewise.runs.exported import is_exported
from slicewise.workflows.predict import Outputs, Prediction, predict_into
from slicewise_core.data.source_options import SourceOptions
from slicewise_core.errors import SlicewiseError

_MOST_LISTED = 20


def predict(args: list[str]) -> None:
    given, config = _parse(args)
    outputs = Outputs(given.out, given.report, given.overwrite)
    # A user's own classes and loggers may need any library.
    is_plain = not given.trust and set(config["trainer"]) <= {"accelerator"}
    if is_plain and not is_exported(given.ckpt_path):
        import_lightning_without_extras()
    with without_wandb() if is_plain else nullcontext():
        prediction = predict_into(outputs, given.ckpt_path, config, given.trust)
    if not is_exported(given.ckpt_path):
        from slicewise_core import distributed

        if distributed.rank():
            return
    _print(prediction, outputs)
    table = prediction.slices
    if "error" in table and not SourceOptions.from_section(config["data"]).skip_bad:
        raise SlicewiseError(f"Unreadable files (column `error`): {table['error'].count():,}.")


def _add_arguments(parser: ArgumentParser) -> None:
    model = "A checkpoint such as RUN/model.ckpt, or an .onnx file from `slicewise export`."
    parser.add_argument("--ckpt_path", type=str, required=True, help=model)
    add_trust(parser)
    add_out(parser, "A .csv or .parquet file; by default predictions.csv in --report.", False)
    parser.add_argument("--report", type=str | None, help="A folder for a page per patient.")


def _parse(args: list[str]) -> tuple[Any, Config]:
    """Parse the usual options; any others take LightningCLI, which is slow to import and build."""
    parser = new_parser("predict")
    parser.epilog = (
        "It also takes the other --trainer options as `fit` does, such as --trainer.devices 2."
    )
    _add_arguments(parser)
    parser.add_argument("--config", help="A YAML file of settings, or an overlay such as ddp.")
    parser.add_argument("--trainer.accelerator", type=str, help="Such as cpu or gpu.")
    parser.add_class_arguments(SourceOptions, "data")
    config, rest = take_configs(args)
    try:
        given = parser.parse_args(rest)
    except ArgumentError:
        from slicewise.cli.lightning import SlicewiseCLI

        cli = SlicewiseCLI("predict", args, _add_arguments, takes_model=False)
        return cli.config, load_config(cli.sections(defaults=False))
    # Defaults would hide how the model reads its files.
    named = parser.parse_args(rest, defaults=False).as_dict()
    return given, load_config([config, {key: named.get(key, {}) for key in ("data", "trainer")}])


def _print(prediction: Prediction, outputs: Outputs) -> None:
    table, subjects, is_pooled = prediction
    verdicts = subjects["prediction"].replace("", "no verdict")
    if len(subjects) <= _MOST_LISTED:
        print_table(("Patient", "Verdict", "Probability"), _listed(subjects, verdicts))
    else:
        print_table(
            ("Verdict", "Patients" if is_pooled else "Images"), verdicts.value_counts().items()
        )
    units, rows = ("Patients", subjects) if is_pooled else ("Images", table)
    if "flagged" in rows:
        flagged = rows["flagged"].eq(True).sum()
        print(f"{units} past the model's operating point (column `flagged`): {flagged:,}.")
    if unfamiliar := table["unfamiliar"].eq(True).sum():
        print(
            f"Blank or unlike the training data (column `unfamiliar`), and so without a vote: "
            f"{unfamiliar:,} of the {table['unfamiliar'].count():,} rows."
        )
    print(f"Predictions: {outputs.slices}")
    if is_pooled:
        print(f"Verdicts: {outputs.subjects}")
    if outputs.report:
        print(f"Pages: {outputs.report / 'index.html'}")


def _listed(subjects: pd.DataFrame, verdicts: pd.Series) -> Iterator[tuple[str, str, str]]:
    from slicewise_core.report.page import percent

    for row, verdict in zip(subjects.to_dict("records"), verdicts, strict=True):
        yield row["subject"], verdict, percent(row[f"p_{verdict}"] if row["prediction"] else None)
