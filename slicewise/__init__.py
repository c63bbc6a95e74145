"""Classify brain MRI slices, with a score that holds on new patients."""
