"""`predict`: classify scans with a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from slicewise.runs.config import ConfigSource, load_config
from slicewise.runs.inference import open_checkpoint
from slicewise.runs.opening import announce
from slicewise.runs.targets import check_file_target, remove_pooled_table
from slicewise.runs.thresholds import keep_aim
from slicewise_core.data.slices import SliceSet
from slicewise_core.features.prefetch import Prefetch
from slicewise_core.files import TABLE_SUFFIXES, write_table


def predict(
    checkpoint: str | Path,
    source: str | Path | None = None,
    *,
    out: str | Path,
    config: ConfigSource = (),
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    trust: Sequence[str] = (),
) -> pd.DataFrame:
    """Classify scans, and write and return a row per slice.

    An unreadable file gets a row with its `error`. Where subjects have several slices,
    `<out>.subjects.csv` gets a row for each, and for each volume that has no ID.

    Args:
        checkpoint: The model.
        source: A file, a folder or a manifest.
        out: A .csv or .parquet file.
        config: Settings of the data and the devices.
        settings: Dotted keys and their values.
        overwrite: Replace the files of an earlier prediction.
        trust: Class paths of your own that the checkpoint may use.
    """
    model, job = open_checkpoint(checkpoint, load_config(config, source, settings), trust)
    keep_aim(job, model.recipe)
    target, trainers = Path(out).expanduser(), job.trainers
    per_subject = target.with_suffix(f".subjects{target.suffix}") if target.name else target

    def check(inputs: set[Any]) -> None:
        for file in (target, per_subject) if trainers.leads else ():
            check_file_target(file, TABLE_SUFFIXES, inputs, overwrite)

    @cache
    def read() -> SliceSet:
        check({job.data.source})
        # With several processes, each extracts its own share afterwards.
        early = model.recipe.extractors if trainers.processes == 1 else ()
        with Prefetch(early, job.device) as listener:
            slices = replace(job.data.source_options, skip_bad=True).open(False, listener)
        check(slices.files_read())
        if trainers.leads:
            announce(slices, job.device, trainers.processes)
        return slices

    with job.on_every_device(read):
        slices = read()
        table, subjects = model.predict_patients(slices)
        pooled = subjects if len(subjects) < len(table) or model.read.volumes else None
        if pooled is None:
            table = table.drop(columns=["weight", "deciding"])
            if (slices.table["subject"] == "").all():
                table = table.drop(columns="subject")
        if slices.failures:
            bad = pd.DataFrame(slices.failures, columns=["path", "error"]).assign(slice=0)
            table = pd.concat([table, bad], ignore_index=True)
        if trainers.leads:
            remove_pooled_table(per_subject)
            write_table(target, table)
            if pooled is not None:
                write_table(per_subject, pooled)
    return table
