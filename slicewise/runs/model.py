"""A trained model: its checkpoint, and its predictions."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_modules import Recipe
from slicewise_core import distributed
from slicewise_core.checkpoints import (
    FORMAT_VERSION,
    cautious_resolver,
    read_checkpoint,
    save_tensors,
)
from slicewise_core.data.options import ReadOptions
from slicewise_core.data.slices import SliceSet
from slicewise_core.devices import choose_device
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.outcomes import probability_columns
from slicewise_core.features.extraction import extract
from slicewise_core.specs import build, construct, describe

_ROWS_PER_STEP = 2048

Scans = str | Path | np.ndarray | Sequence[str | Path] | Sequence[np.ndarray]


@dataclass
class Model:
    """A trained recipe, with how it reads files and what it has seen.

    Attributes:
        recipe: The LightningModule.
        read: How files become slices.
        seen: The `fingerprints` and pixel `hashes` of the slices that it learned from, and
            which of them it was `fitted` to rather than validated on.
        device: Where it predicts.
    """

    recipe: Recipe = field(repr=False)
    read: ReadOptions
    seen: dict[str, Any] = field(repr=False)
    device: torch.device

    @property
    def classes(self) -> list[str]:
        return self.recipe.classes

    def save(self, path: Path) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            "slicewise_version": version("slicewise"),
            "model": describe(self.recipe),
            "classes": self.classes,
            "read": asdict(self.read),
            "state_dict": self.recipe.cpu().state_dict(),
            "seen": self.seen,
        }
        save_tensors(path, content)

    def predict(self, scans: Scans) -> pd.DataFrame:
        """One row per slice of a file, folder, manifest or array, or of a list of files or arrays.

        The columns are `path`, `slice`, `prediction`, `p_<class>` and `unfamiliar`.
        """
        several = [scans] if isinstance(scans, str | Path | np.ndarray) else list(scans)
        if all(isinstance(each, np.ndarray) for each in several):
            return self.predict_slices(
                SliceSet.from_arrays(list(map(np.asarray, several)), self.read)
            )
        tables = []
        for source in map(str, several):
            slices = SliceSet.open(source, options=self.read, labelled=False)
            if slices.table["path"].eq(Path(source).name).all():
                slices = replace(slices, table=slices.table.assign(path=source))
            tables.append(self.predict_slices(slices))
        return pd.concat(tables, ignore_index=True)

    def features(self, slices: SliceSet) -> Tensor:
        parts = [extract(each, slices, self.device) for each in self.recipe.extractors]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def predict_slices(self, slices: SliceSet, features: Tensor | None = None) -> pd.DataFrame:
        features = self.features(slices) if features is None else features
        probabilities, distances = distributed.on_rank_zero(lambda: self._classify(features))
        table = self._table(slices, probabilities)
        return table.assign(unfamiliar=(distances > 1).numpy() | slices.table["blank"].to_numpy())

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
    """Open a `model.ckpt`. It may use a class of your own only if `trust` holds its class path."""
    content = read_checkpoint(Path(path).expanduser())
    recipe = build(content["model"], cautious_resolver(trust))
    if not isinstance(recipe, Recipe):
        raise SlicewiseError(f"{path} does not hold a recipe.")
    for module in recipe.modules():
        if isinstance(module, Recipe):
            module.trusted = trust
    try:
        recipe.load_state_dict(content["state_dict"])
    except (RuntimeError, KeyError, TypeError, AttributeError) as error:
        raise SlicewiseError(f"The weights in {path} do not fit its recipe: {error}") from error
    read = construct(ReadOptions, content["read"])
    return Model(recipe.eval(), read, content["seen"], choose_device(device))
