"""Tissue volumes of T1 scans: brain extraction, bias correction, tissues and a template."""

from slicewise_core.features.morphometry.extractors import RegionalTissue, TissueVolumes
from slicewise_core.features.morphometry.maps import TissueMaps, tissue_maps

__all__ = ["RegionalTissue", "TissueMaps", "TissueVolumes", "tissue_maps"]
