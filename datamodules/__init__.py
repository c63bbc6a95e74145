"""LightningDataModules: from a table of slices to batches."""
