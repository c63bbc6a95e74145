"""Predicting with an exported ONNX file, without torch."""

import logging
from dataclasses import asdict, replace
from pathlib import Path

from slicewise.runs.config import Config, load_config
from slicewise.runs.exported import ExportedModel
from slicewise.workflows.predict.outputs import Outputs, Prediction, finish
from slicewise_core.data.source_options import SourceOptions, sequences_to_read
from slicewise_core.errors import SlicewiseError

logger = logging.getLogger(__name__)


def predict(path: str | Path, config: Config, outputs: Outputs) -> Prediction:
    """Predict and write. Of the config, only the settings that read files count."""
    if config["trainer"].get("accelerator", "cpu") not in ("cpu", "auto"):
        raise SlicewiseError("An ONNX file predicts on the CPU. For a GPU, use its checkpoint.")
    model = ExportedModel(path)
    merged = load_config([{"data": {"read": asdict(model.read)}}, config])
    options = SourceOptions.from_section(merged["data"])
    if options.read.volumes:
        raise SlicewiseError("This model takes slices, so leave --data.read.volumes at false.")
    outputs.check([options.source])
    sequences = sequences_to_read(model.sequences, options.sequences)
    slices = replace(options, sequences=sequences, skip_bad=True).open(labelled=False)
    outputs.check([], slices)
    for line in (*slices.summary(), "Device: cpu, through ONNX Runtime."):
        logger.info("%s", line)

    table, subjects = model.predict_patients(slices)
    outputs.write(prediction := finish(slices, table, subjects))
    if outputs.report:
        from slicewise.workflows.predict.pages import Pages, Verdicts, describe_model

        about = describe_model(path, model, model.pooling["text"], slices)
        verdicts = Verdicts(model, model.pooling["negative"], table, subjects)
        Pages(slices).write(outputs.report, verdicts, about)
    return prediction
