"""An exported ONNX file as a model that predicts. Nothing here imports torch."""

import base64
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from slicewise.runs.tables import patient_tables, slice_table
from slicewise_core.data.covariates import Covariate, encode_all
from slicewise_core.data.options import ReadOptions, View
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.subjects import subject_numbers, voters, with_verdicts
from slicewise_core.onnx_session import open_session
from slicewise_core.progress import progress_bar

# Raise it when the inputs, the outputs or the metadata change their meaning.
FORMAT_VERSION = 2

_SLICES_PER_BATCH = 4  # A network's activations then stay in the processor's cache.


def is_exported(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".onnx"


class ExportedModel:
    """A file that `export` wrote, in ONNX Runtime on the CPU.

    Args:
        path: The file.
    """

    def __init__(self, path: str | Path) -> None:
        self.session, about = _open(Path(path).expanduser())
        self.classes: list[str] = about["classes"]
        self.sequences: list[str] = about["sequences"]
        self.read = ReadOptions(**about["read"])
        self.operating_point: dict[str, Any] | None = about["operating_point"]
        self.covariates = [Covariate(**each) for each in about["covariates"]]
        self.pooling: dict[str, Any] = about["pooling"]
        self._pooling_session = open_session(base64.b64decode(about["pooling_graph"]))
        self._takes_present = "present" in about["inputs"]
        self._views = {
            name: View(tensor["shape"][-1])
            for name, tensor in about["inputs"].items()
            if name.startswith("pixels")
        }

    def predict_patients(self, slices: SliceSet) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the tables of `Model.predict_patients`."""
        extras = {"covariates": encode_all(self.covariates, slices.covariates)}
        extras = extras if self.covariates else {}
        probabilities, scores, evidence = self._examine(slices, extras)

        def add_verdicts(table: pd.DataFrame) -> pd.DataFrame:
            owners = subject_numbers(table)
            votes = voters(owners, scores > 1, slices.table["blank"].to_numpy(bool))
            inputs = {"evidence": evidence, "votes": votes, **extras}
            verdicts, weights = [], np.zeros(len(table), np.float32)
            for rows in table.groupby(owners).indices.values():
                own = {name: values[rows] for name, values in inputs.items()}
                verdict, weights[rows] = self._pooling_session.run(None, own)
                verdicts.append(verdict)
            return with_verdicts(table, self.classes, owners, np.stack(verdicts), weights)

        known = slices, self.classes, self.operating_point
        return patient_tables(*known, slice_table(*known, probabilities, scores > 1), add_verdicts)

    def _examine(self, slices: SliceSet, extras: dict[str, np.ndarray]) -> list[np.ndarray]:
        channels = max(len(self.sequences), 1)
        extras = extras | ({"present": slices.present()} if self._takes_present else {})
        streams = [
            slices.batches(view, _SLICES_PER_BATCH * channels * (view.size or 0) ** 2)
            for view in self._views.values()
        ]
        results = []
        with progress_bar("Classifying", len(slices)) as advance:
            for batches in zip(*streams, strict=True):
                inputs = {name: values[batches[0].rows] for name, values in extras.items()}
                inputs |= dict(zip(self._views, (each.pixels for each in batches), strict=True))
                results.append(
                    self.session.run(["probabilities", "unfamiliar", "evidence"], inputs)
                )
                advance(len(batches[0].rows))
        return [np.concatenate(each) for each in zip(*results, strict=True)]


def _open(path: Path) -> tuple[Any, dict[str, Any]]:
    if not path.is_file():
        raise SlicewiseError(f"The model {path} does not exist.")
    try:
        session = open_session(path.read_bytes())
        metadata = session.get_modelmeta().custom_metadata_map
        about = {key: json.loads(value) for key, value in metadata.items()}
    except Exception as error:  # ONNX Runtime has a class for each status, and no base of its own.
        raise SlicewiseError(
            f"{path} is damaged, or is not from `slicewise export` ({type(error).__name__})."
        ) from error
    if "slicewise_version" not in about:
        raise SlicewiseError(f"{path} is not from `slicewise export`.")
    if "finishing" in about:
        raise SlicewiseError(f"{path} outlines lesions. Give `slicewise segment` its checkpoint.")
    if about.get("format_version") != FORMAT_VERSION:
        raise SlicewiseError(
            f"{path} was exported in another format, by Slicewise {about['slicewise_version']}. "
            "Export its checkpoint again."
        )
    return session, about
