"""Joining what the images say with a patient's covariates."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from slicewise_core.data.covariates import Covariate
from slicewise_core.nn.affine import affine


@dataclass(frozen=True, eq=False)
class Fusion:
    """A linear layer over the images' log probabilities and the encoded covariates.

    Attributes:
        covariates: How columns become the C inputs.
        image_weight: Multiplies the images' logits.
        joint: (C + 1, K) weights and biases beside the images.
        apart: The same for a model of the covariates alone.
    """

    covariates: list[Covariate]
    image_weight: float
    joint: Tensor
    apart: Tensor

    def __call__(self, logits: Tensor, inputs: Tensor) -> Tensor:
        """Map the images' calibrated (B, K) logits and (B, C) inputs to logits of both."""
        return self.image_weight * logits + affine(inputs, self.joint)

    def alone(self, inputs: Tensor) -> Tensor:
        """Map (B, C) inputs to the logits of a model that sees no image."""
        return affine(inputs, self.apart)

    def to_plain(self) -> dict[str, Any]:
        return vars(self) | {"covariates": [vars(each) for each in self.covariates]}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        covariates: Any = [Covariate(**each) for each in plain["covariates"]]
        return cls(**plain | {"covariates": covariates})
