"""The extractors of tissue volumes: in all, and by region of a template."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from slicewise_core.data.cache import digest
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.threads import map_ahead, one_blas_thread
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.morphometry import regions
from slicewise_core.features.morphometry.template import Template
from slicewise_core.features.morphometry.tissues import VERSION, Brain, find_brain
from slicewise_core.features.studies import StudyExtractor
from slicewise_core.ops.tissue import TISSUES

logger = logging.getLogger(__name__)

_TOTALS = [*(f"{tissue}_ml" for tissue in TISSUES), "brain_ml", "brain_fraction"]
# Values that are kept, but that the user should hear of.
_DOUBTS = {
    "alignment_degrees > 45": "had to be turned by over 45°, so check its header's orientation",
    "alignment_missed > 0.05": "lacks over 5% of the usual brain, so check its brain mask",
}


class TissueVolumes(StudyExtractor):
    """Millilitres of CSF, grey matter and white matter in a T1 volume, with or without its skull.

    `brain_ml` is grey and white matter together, and `brain_fraction` their share of all three.
    """

    version = VERSION
    sequence = "t1"

    def __init__(self) -> None:
        super().__init__()
        self.feature_names = list(_TOTALS)

    def measure_volume(self, values: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
        return self._features(find_brain(values, spacing))

    def measure_study(self, slices: SliceSet, row: int) -> np.ndarray:
        return self._features(self._brain(slices, row))

    def _features(self, brain: Brain) -> np.ndarray:
        csf, grey, white = brain.millilitres()
        return np.array([csf, grey, white, grey + white, (grey + white) / (csf + grey + white)])

    def _brain(self, slices: SliceSet, row: int) -> Brain:
        """A brain depends on its scan alone, so every fold and model shares it in the cache."""
        if slices.table["sequences"][row] == "flair":  # Its contrast can pass for a weak T1's.
            raise SlicewiseError("it is a FLAIR scan, not T1")
        key = digest("brain", str(VERSION), slices.studies[row].key)
        if slices.cache and (found := slices.cache.get_many([key])):
            return Brain.from_bytes(found[key])
        brain = find_brain(*self.load(slices, row))
        if slices.cache:
            slices.cache.put_many({key: brain.to_bytes()})
        return brain


class RegionalTissue(TissueVolumes):
    """Tissue volumes in all and in 24 regions, and a map of CSF, by a template of training scans.

    Args:
        template_scans: The most scans that the template is the mean of.
    """

    learns = True

    def __init__(self, template_scans: int = 32) -> None:
        super().__init__()
        if template_scans < 1:
            raise ValueError(f"template_scans must be 1 or more, not {template_scans}.")
        self.template_scans = template_scans
        self.feature_names += regions.NAMES
        self.template: Template | None = None
        self._told: set[str] = set()

    def learn(self, slices: SliceSet) -> None:
        # By content, so that neither the files' order nor their classes decide which are taken.
        rows = np.argsort(slices.table["pixel_hash"].to_numpy(), kind="stable")
        chosen = rows[: self.template_scans].tolist()
        with one_blas_thread():
            self.template = Template.of(list(map_ahead(partial(self._brain, slices), chosen)))

    def as_it_stands(self) -> StudyExtractor:
        return self if self.template else TissueVolumes()

    def _features(self, brain: Brain) -> np.ndarray:
        if not self.template:
            raise SlicewiseError("there is no template yet; fit the recipe first")
        return np.r_[super()._features(brain), regions.measure_regions(brain, self.template)]

    def check_features(self, features: Tensor, table: pd.DataFrame) -> None:
        columns = [self.feature_names.index(name) for name in regions.CHECKS]
        checks = pd.DataFrame(features[:, columns].numpy(), table["path"], regions.CHECKS)
        for condition, doubt in _DOUBTS.items():
            for path in checks.query(condition).index:
                if (message := f"{path} {doubt}.") not in self._told:
                    self._told.add(message)
                    logger.warning("%s", message)

    def get_extra_state(self) -> dict[str, Any]:
        return {"template": torch.from_numpy(self.template.layers) if self.template else None}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        layers = state["template"]
        self.template = None if layers is None else Template(layers.cpu().numpy())
