"""LightningDataModules: from a table of slices to batches."""

from datamodules.slices import SliceDataModule

__all__ = ["SliceDataModule"]
