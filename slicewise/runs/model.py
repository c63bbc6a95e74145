"""A trained model: its checkpoint, and its predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_modules import Recipe
from slicewise.runs.overlap import Seen, load_seen
from slicewise_core import distributed
from slicewise_core.checkpoints import read_checkpoint
from slicewise_core.data.options import ReadOptions
from slicewise_core.data.slices import SliceSet
from slicewise_core.devices import choose_device
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.operating_point import flag
from slicewise_core.evaluation.outcomes import probability_columns
from slicewise_core.features.extraction import extract

_ROWS_PER_STEP = 2048

Scans = str | Path | np.ndarray | Sequence[str | Path] | Sequence[np.ndarray]


@dataclass
class Model:
    """A trained recipe, ready to predict.

    Attributes:
        recipe: The LightningModule.
        device: Where it predicts.
        seen: A record of the slices that it learned from, if there is one.
    """

    recipe: Recipe = field(repr=False)
    device: torch.device
    seen: Seen | None = field(default=None, repr=False)

    @property
    def classes(self) -> list[str]:
        return self.recipe.classes

    @property
    def read(self) -> ReadOptions:
        """How files become slices."""
        return self.recipe.read

    def predict(self, scans: Scans) -> pd.DataFrame:
        """Classify scans.

        Args:
            scans: A file, folder, manifest or array, or a list of files or arrays.

        Returns:
            A row per slice, with `path`, `slice`, `prediction`, `p_<class>` and `unfamiliar`;
            and `flagged` if the model has an operating point.
        """
        several = [scans] if isinstance(scans, str | Path | np.ndarray) else list(scans)
        if all(isinstance(each, np.ndarray) for each in several):
            if len(self.recipe.sequences) > 1:
                raise SlicewiseError(
                    f"The model takes the sequences {self.recipe.sequences}, which arrays do not "
                    "name. Give a folder or a manifest."
                )
            return self.predict_slices(
                SliceSet.from_arrays(list(map(np.asarray, several)), self.read)
            )
        tables = []
        for source in map(str, several):
            slices = SliceSet.open(
                source, options=self.read, sequences=self.recipe.sequences, labelled=False
            )
            if slices.table["path"].eq(Path(source).name).all():
                slices = replace(slices, table=slices.table.assign(path=source))
            tables.append(self.predict_slices(slices))
        return pd.concat(tables, ignore_index=True)

    def features(self, slices: SliceSet) -> Tensor:
        parts = [extract(each, slices, self.device) for each in self.recipe.extractors]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def predict_slices(self, slices: SliceSet, features: Tensor | None = None) -> pd.DataFrame:
        self.recipe.check_fitted()
        features = self.features(slices) if features is None else features
        probabilities, distances = distributed.on_rank_zero(lambda: self._classify(features))
        table = self._table(slices, probabilities)
        table["unfamiliar"] = (distances > 1).numpy() | slices.table["blank"].to_numpy()
        if point := self.recipe.operating_point:
            table["flagged"] = flag(table, self.classes, point)
        return table

    def predict_members(self, slices: SliceSet, features: Tensor) -> dict[str, pd.DataFrame]:
        """The predictions of each member of an ensemble."""
        with torch.no_grad():
            members = self.recipe.to(self.device).member_probabilities(features.to(self.device))
        return {name: self._table(slices, values.cpu()) for name, values in members.items()}

    @torch.no_grad()
    def _classify(self, features: Tensor) -> tuple[Tensor, Tensor]:
        recipe = self.recipe.to(self.device).eval()
        steps = (rows.to(self.device) for rows in features.split(_ROWS_PER_STEP))
        results = [(recipe.probabilities(rows).cpu(), recipe.novelty(rows).cpu()) for rows in steps]
        probabilities, distances = zip(*results, strict=True)
        return torch.cat(probabilities), torch.cat(distances)

    def _table(self, slices: SliceSet, probabilities: Tensor) -> pd.DataFrame:
        values = probabilities.numpy()
        table = slices.table[["path", "slice"]].assign(
            prediction=np.array(self.classes, dtype=object)[values.argmax(axis=1)]
        )
        return table.join(pd.DataFrame(values, columns=probability_columns(self.classes)))


def load(
    path: str | Path, *, device: str | torch.device = "auto", trust: Sequence[str] = ()
) -> Model:
    """Open a checkpoint from a run folder, `save_checkpoint` or `ModelCheckpoint`.

    Args:
        path: The file.
        device: Where to predict, such as `cpu` or `cuda:1`.
        trust: Class paths of your own that the checkpoint may use.
    """
    file = Path(path).expanduser()
    content = read_checkpoint(file)
    recipe = Recipe.from_content(content, trust)
    return Model(recipe, choose_device(device), content.get("seen") or load_seen(file, recipe))
