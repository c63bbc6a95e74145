"""`predict`: a verdict on each patient, from a checkpoint or an exported file."""

from slicewise.workflows.predict.outputs import Outputs, Prediction
from slicewise.workflows.predict.run import predict, predict_into

__all__ = ["Outputs", "Prediction", "predict", "predict_into"]
