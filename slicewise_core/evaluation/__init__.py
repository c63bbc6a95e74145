"""Scores, their intervals, paired tests, calibration and operating points."""
