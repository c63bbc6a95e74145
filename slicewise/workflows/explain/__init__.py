"""`explain`: the slices that decided, where a model looks, and which features it relies on."""

from slicewise.workflows.explain.explainer import Explainer
from slicewise.workflows.explain.run import MAX_SLICES, Explanation, explain

__all__ = ["MAX_SLICES", "Explainer", "Explanation", "explain"]
