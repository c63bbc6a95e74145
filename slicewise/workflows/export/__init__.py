"""`export`: a checkpoint as one ONNX file, from pixels to probabilities."""

from slicewise.workflows.export.run import export

__all__ = ["export"]
