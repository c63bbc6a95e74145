"""Sending a model to the code for its kind of file, which is imported only then."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from slicewise.runs.config import Config, ConfigSource, load_config
from slicewise.runs.exported import is_exported
from slicewise.workflows.predict.outputs import Outputs, Prediction


def predict(
    checkpoint: str | Path,
    source: str | Path | None = None,
    *,
    out: str | Path | None = None,
    report: str | Path | None = None,
    config: ConfigSource = (),
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    trust: Sequence[str] = (),
) -> pd.DataFrame:
    """Classify scans, and write and return a row per slice.

    An unreadable file gets a row with its `error`. Where subjects have several slices,
    `<out>.subjects.csv` gets a row for each, and for each volume that has no ID.

    Args:
        checkpoint: The model: a checkpoint, or an .onnx file from `export`.
        source: A file, a folder or a manifest.
        out: A .csv or .parquet file; by default predictions.csv in `report`.
        report: A folder for a page per patient.
        config: Settings of the data and the devices.
        settings: Dotted keys and their values.
        overwrite: Replace the files of an earlier prediction.
        trust: Class paths of your own that the checkpoint may use.
    """
    merged = load_config(config, source, settings)
    return predict_into(Outputs(out, report, overwrite), checkpoint, merged, trust).slices


def predict_into(
    outputs: Outputs, checkpoint: str | Path, config: Config, trust: Sequence[str]
) -> Prediction:
    """Do as `predict` with a merged config, and return the subjects too."""
    if is_exported(checkpoint):
        from slicewise.workflows.predict import from_onnx

        return from_onnx.predict(checkpoint, config, outputs)
    from slicewise.workflows.predict import from_checkpoint

    return from_checkpoint.predict(checkpoint, config, outputs, trust)
