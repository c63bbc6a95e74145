"""Fitted estimators as functions of float64 tensors, so that they can be traced into ONNX."""

from slicewise_core.estimators.torch_forms import classifiers, ensembles, transformers, trees
from slicewise_core.estimators.torch_forms.registry import Form, logits_form

__all__ = ["Form", "classifiers", "ensembles", "logits_form", "transformers", "trees"]
