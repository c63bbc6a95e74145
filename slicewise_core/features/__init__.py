"""Extractors: modules that turn slices into named features."""
