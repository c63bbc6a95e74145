"""Radiomic features of a region, under the names and definitions of PyRadiomics."""

from slicewise_core.features.radiomics.extractor import Radiomics, Radiomics3D

__all__ = ["Radiomics", "Radiomics3D"]
