"""Manifests and clinical tables."""
