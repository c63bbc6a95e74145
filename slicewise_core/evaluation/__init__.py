"""Metrics, intervals, calibration and the data audit."""
