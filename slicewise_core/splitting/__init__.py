"""Copies, inferred patients and splits."""
