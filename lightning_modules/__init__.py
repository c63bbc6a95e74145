"""Recipes as LightningModules: an extractor plus a head."""
