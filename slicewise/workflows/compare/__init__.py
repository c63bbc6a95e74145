"""`compare`: several recipes on the same folds, or several finished runs."""

from slicewise.workflows.compare.run import compare

__all__ = ["compare"]
