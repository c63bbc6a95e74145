"""A trained model: its checkpoint, and its predictions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_modules import Recipe
from lightning_modules.patients import encoded
from slicewise.runs.overlap import Seen, load_seen
from slicewise.runs.tables import class_table, patient_tables, slice_table
from slicewise_core import distributed
from slicewise_core.checkpoints import read_checkpoint
from slicewise_core.data.options import ReadOptions
from slicewise_core.data.slices import SliceSet
from slicewise_core.devices import choose_device
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.patients.bags import padded, rows_by_owner
from slicewise_core.evaluation.subjects import (
    subject_numbers,
    verdict_columns,
    voters,
    with_verdicts,
)
from slicewise_core.features.extraction import extract

IMAGES_ALONE, COVARIATES_ALONE = "images alone", "covariates alone"
_ROWS_PER_STEP = 2048

Scans = str | Path | np.ndarray | Sequence[str | Path] | Sequence[np.ndarray]


class _Findings(NamedTuple):
    """For each slice: the images' logits, what pooling takes, its flag, and its covariates."""

    logits: Tensor
    evidence: Tensor
    unfamiliar: Tensor
    covariates: Tensor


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
        tables = [self.predict_slices(each) for each in self._open(scans)]
        return pd.concat(tables, ignore_index=True)

    def predict_subjects(self, scans: Scans) -> pd.DataFrame:
        """Give a verdict on each subject, and on each volume or picture that has no ID.

        Args:
            scans: As for `predict`. Each item of a list is pooled on its own.

        Returns:
            A row per subject, as in `subjects.csv`.
        """
        tables = [self.predict_patients(each)[1] for each in self._open(scans)]
        return pd.concat(tables, ignore_index=True)

    def _open(self, scans: Scans) -> Iterator[SliceSet]:
        several = [scans] if isinstance(scans, str | Path | np.ndarray) else list(scans)
        if all(isinstance(each, np.ndarray) for each in several):
            if len(self.recipe.sequences) > 1:
                raise SlicewiseError(
                    f"The model takes the sequences {self.recipe.sequences}, which arrays do not "
                    "name. Give a folder or a manifest."
                )
            yield SliceSet.from_arrays(list(map(np.asarray, several)), self.read)
            return
        for source in map(str, several):
            slices = SliceSet.open(
                source, options=self.read, sequences=self.recipe.sequences, labelled=False
            )
            if slices.table["path"].eq(Path(source).name).all():
                slices = replace(slices, table=slices.table.assign(path=source))
            yield slices

    def features(self, slices: SliceSet) -> Tensor:
        parts = [extract(each, slices, self.device) for each in self.recipe.extractors]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def predict_slices(self, slices: SliceSet, features: Tensor | None = None) -> pd.DataFrame:
        return self._slice_table(slices, self._examine(slices, features))

    def predict_patients(
        self, slices: SliceSet, features: Tensor | None = None
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return a row per slice, with its part in the verdict, and a row per subject.

        A volume or picture with no ID is a subject of its own, named by its path.
        """
        found = self._examine(slices, features)
        table, point = self._slice_table(slices, found), self.recipe.operating_point
        pool = partial(self._with_verdicts, slices, found=found)
        return patient_tables(slices, self.classes, point, table, pool)

    def predict_for_scoring(
        self, slices: SliceSet, features: Tensor, truth: pd.DataFrame
    ) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
        """Return slices that carry their subject's verdict, and what each part says alone.

        Args:
            slices: The slices.
            features: Their features.
            truth: Columns to add, among them `subject` and `group`.
        """
        found, recipe = self._examine(slices, features), self.recipe
        table = self._with_verdicts(slices, self._slice_table(slices, found).join(truth), found)
        with torch.no_grad():
            members = recipe.to(self.device).member_probabilities(features.to(self.device))
        if recipe.fusion:
            members[IMAGES_ALONE] = found.logits.softmax(1)
            members[COVARIATES_ALONE] = recipe.fusion.alone(found.covariates).softmax(1)
        parts = {name: self._table(slices, each).join(truth) for name, each in members.items()}
        if recipe.fusion:
            parts[IMAGES_ALONE] = self._with_verdicts(slices, parts[IMAGES_ALONE], found, False)
            # The same subjects are scored, so those with no verdict are left out here too.
            unjudged = table[verdict_columns(self.classes)].isna().to_numpy()
            verdicts = np.where(unjudged, np.nan, members[COVARIATES_ALONE].numpy())
            parts[COVARIATES_ALONE][verdict_columns(self.classes)] = verdicts
        return table, parts

    def _examine(self, slices: SliceSet, features: Tensor | None) -> _Findings:
        self.recipe.check_fitted()
        covariates = encoded(self.recipe.covariates, slices.covariates)
        features = self.features(slices) if features is None else features
        logits, evidence, unfamiliar = distributed.on_rank_zero(lambda: self._classify(features))
        return _Findings(logits, evidence, unfamiliar, covariates)

    @torch.no_grad()
    def _classify(self, features: Tensor) -> list[Tensor]:
        recipe, results = self.recipe.to(self.device).eval(), []
        for rows in (each.to(self.device) for each in features.split(_ROWS_PER_STEP)):
            logits = recipe.scores(rows) / recipe.temperature
            evidence = recipe.pooling.evidence(logits.softmax(1), rows)
            results.append([logits, evidence, recipe.novelty(rows) > 1])
        return [torch.cat(each).cpu() for each in zip(*results, strict=True)]

    def _slice_table(self, slices: SliceSet, found: _Findings) -> pd.DataFrame:
        probabilities = self.recipe.fused(found.logits, found.covariates).softmax(1).numpy()
        point = self.recipe.operating_point
        return slice_table(slices, self.classes, point, probabilities, found.unfamiliar.numpy())

    def _with_verdicts(
        self, slices: SliceSet, table: pd.DataFrame, found: _Findings, fuses: bool = True
    ) -> pd.DataFrame:
        owners = subject_numbers(table)
        votes = voters(owners, found.unfamiliar.numpy(), slices.table["blank"].to_numpy(bool))
        rows = padded(rows_by_owner(torch.tensor(owners)))
        rows = rows.where(torch.from_numpy(votes)[rows], -1)
        covariates = found.covariates if fuses else None
        verdicts, shares = self.recipe.verdicts(found.evidence, covariates, rows)
        weights = torch.zeros(len(table)).index_put((rows[rows >= 0],), shares[rows >= 0])
        return with_verdicts(table, self.classes, owners, verdicts.numpy(), weights.numpy())

    def _table(self, slices: SliceSet, probabilities: Tensor) -> pd.DataFrame:
        return class_table(slices, self.classes, probabilities.cpu().numpy())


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
