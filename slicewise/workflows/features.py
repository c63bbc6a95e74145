"""`features`: a recipe's features as a table. It does not import Lightning."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from slicewise.runs.config import Config, ConfigSource, load_config
from slicewise.runs.opening import announce
from slicewise.runs.targets import check_file_target
from slicewise_core.checkpoints import cautious_resolver, check_version, read_checkpoint
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.source_options import SourceOptions
from slicewise_core.data.volumes import read_for
from slicewise_core.devices import choose_device
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.base import Extractor
from slicewise_core.features.extraction import extract
from slicewise_core.features.prefetch import Prefetch
from slicewise_core.features.screening import open_for, suits
from slicewise_core.features.sequences import PerSequence, for_sequences
from slicewise_core.features.studies import StudyExtractor
from slicewise_core.files import TABLE_SUFFIXES, write_table
from slicewise_core.specs import Spec, build

logger = logging.getLogger(__name__)

ROW_COLUMNS = ("path", "slice", "subject", "label")


def features(
    config: ConfigSource = (),
    source: str | Path | None = None,
    *,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    checkpoint: str | Path | None = None,
    device: str | torch.device = "auto",
    overwrite: bool = False,
    trust: Sequence[str] = (),
) -> pd.DataFrame:
    """Return a recipe's features: `path`, `slice`, `subject`, `label` and a column for each.

    A row is a slice or, for an extractor of volumes, a study. With several sequences,
    the columns of one that a study lacks are empty.

    Args:
        config: A recipe's name, a YAML file or its content; or a list of them.
        source: A file, a folder or a manifest.
        out: A .csv or .parquet file to write them to.
        settings: Dotted keys and their values, such as `{"model.extractor.size": 128}`.
        checkpoint: Use this trained model's extractor, in place of the config's.
        device: Such as `cpu` or `cuda:1`.
        overwrite: Replace the file `out`.
        trust: Class paths of your own that the checkpoint may use.
    """
    merged = load_config(config, source, settings)
    if checkpoint:
        content = read_checkpoint(Path(checkpoint).expanduser())
        as_trained = {name: content[name] for name in ("read", "sequences")}
        merged = load_config([{"data": as_trained}, merged])
        extractors = _from_checkpoint(content, trust)
    else:
        extractors = _from_config(merged)
    options, place = SourceOptions.from_section(merged["data"]), choose_device(device)
    target = out and Path(out).expanduser()
    if target:
        check_file_target(target, TABLE_SUFFIXES, [options.source], overwrite)
    other = None if checkpoint else _volume_extractor(merged)
    slices = None if other and options.read.volumes else _open(extractors, options, place)
    if slices is None or (other and suits(other, slices)):
        extractors = {"": _unfitted(other)}
        slices = _open(extractors, options, place)
    if target:
        check_file_target(target, TABLE_SUFFIXES, slices.files_read(), overwrite)
    announce(slices, place)
    if not checkpoint:
        extractors = {
            name: for_sequences(each, slices.sequences) for name, each in extractors.items()
        }
    elif max(len(slices.sequences), 1) != max(len(content["sequences"]), 1):
        raise SlicewiseError(f"The checkpoint takes {content['sequences'] or 'one sequence'}.")
    blocks = [
        pd.DataFrame(
            extract(extractor, slices, place).numpy(),
            columns=[prefix + name for name in extractor.feature_names],
            copy=False,
        )
        for prefix, extractor in extractors.items()
    ]
    table = pd.concat([slices.table[list(ROW_COLUMNS)], *blocks], axis=1)
    if target:
        write_table(target, table)
    return table


def _open(
    extractors: dict[str, Extractor], options: SourceOptions, device: torch.device
) -> SliceSet:
    listed = list(extractors.values())
    options = replace(options, read=read_for([each.view for each in listed], options.read))
    with Prefetch(listed, device) as listener:
        return open_for(listed, options, False, listener)


def _volume_extractor(config: Config) -> Extractor | None:
    return build((config["model"].get("init_args") or {}).get("volume_extractor"))


def _extractor_specs(model: Spec, name: str = "", key: str = "") -> Iterator[tuple[str, str, Spec]]:
    """Each extractor's column prefix, its prefix in a state dict, and its spec."""
    arguments = model.get("init_args") or {}
    if "extractor" in arguments:
        yield name, f"{key}extractor.", arguments["extractor"]
    for number, (member, spec) in enumerate(arguments.get("members", {}).items()):
        yield from _extractor_specs(spec, f"{name}{member}.", f"{key}members.{number}.")


def _from_config(config: Config) -> dict[str, Extractor]:
    torch.manual_seed(config["seed_everything"])
    specs = list(_extractor_specs(config.get("model") or {}))
    if not specs:
        raise SlicewiseError("Name a recipe with --config, or a trained one with --ckpt_path.")
    return {name: _unfitted(build(spec)) for name, _, spec in specs}


def _unfitted(extractor: Any) -> Extractor:
    """Make an extractor ready to measure what it can without a fit."""
    if not isinstance(extractor, Extractor):
        raise SlicewiseError(f"{extractor!r} is not an Extractor.")
    if isinstance(extractor, StudyExtractor) and extractor.learns:
        logger.info("Some features need a fit first; --ckpt_path RUN/model.ckpt gives them all.")
        extractor = extractor.as_it_stands()
    if extractor.learns or (extractor.trainable and not extractor.pretrained):
        raise SlicewiseError(
            f"This recipe's {type(extractor).__name__} learns from data. Fit it, then give "
            "--ckpt_path RUN/model.ckpt in place of --config."
        )
    if extractor.trainable:
        logger.info("Using the pretrained weights; --ckpt_path gives fine-tuned ones.")
    extractor.load_initial_weights()
    return extractor


def _from_checkpoint(content: dict[str, Any], trust: Sequence[str]) -> dict[str, Extractor]:
    extractors, state = {}, content["state_dict"]
    for name, prefix, spec in _extractor_specs(content["model"]):
        extractors[name] = build(spec, cautious_resolver(trust))
        check_version(content, extractors[name])
        extractors[name] = for_sequences(extractors[name], content["sequences"])
        extractors[name].load_state_dict(
            {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        )
        if isinstance(loaded := extractors[name], PerSequence):
            loaded.usual.fill_(torch.nan)  # The table holds only what was measured.
    if not extractors:
        raise SlicewiseError("The checkpoint's model has no extractor, and so gives no features.")
    return extractors
