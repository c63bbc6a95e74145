"""Classify patients from brain MRI, with a score that holds on new ones.

The names here load on first use, so that `slicewise --help` need not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slicewise_core.errors import SlicewiseError

if TYPE_CHECKING:
    from slicewise.runs.model import Model, load
    from slicewise.workflows.compare import compare
    from slicewise.workflows.crossval import crossval
    from slicewise.workflows.evaluate import evaluate
    from slicewise.workflows.explain import explain
    from slicewise.workflows.export import export
    from slicewise.workflows.features import features
    from slicewise.workflows.fit import fit
    from slicewise.workflows.predict import predict
    from slicewise.workflows.sweep import sweep

__all__ = [
    "Model",
    "SlicewiseError",
    "compare",
    "crossval",
    "evaluate",
    "explain",
    "export",
    "features",
    "fit",
    "load",
    "predict",
    "sweep",
]

_MODULES = {"Model": "runs.model", "load": "runs.model"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'slicewise' has no attribute {name!r}")
    module = _MODULES.get(name, f"workflows.{name}")
    return getattr(import_module(f"slicewise.{module}"), name)
