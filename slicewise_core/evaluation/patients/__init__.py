"""Fitting what turns slices into patients: pooling, attention and covariates."""
