"""Readers, manifests, patient groups, splits, the cache and phantoms."""
