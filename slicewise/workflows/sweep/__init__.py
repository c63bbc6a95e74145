"""`sweep`: search a recipe's settings."""

from slicewise.workflows.sweep.run import SweepResult, sweep

__all__ = ["SweepResult", "sweep"]
