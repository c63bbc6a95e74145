"""Fitting a model of the covariates, alone and beside the images."""

from typing import NamedTuple

import torch
from torch import Tensor

from slicewise_core.data.covariates import Covariate
from slicewise_core.evaluation.patients.fitting import balanced, minimise, summed_log_loss
from slicewise_core.nn.fusion import Fusion

_PENALTIES = (100.0, 10.0, 1.0, 0.1)
_FOLDS = 4
_PULL = 2.0  # Towards the plain sum of the two models' logits.


class Patients(NamedTuple):
    """(N, C) encoded covariates, (N,) class numbers, and (N,) numbers of the rows' subjects."""

    inputs: Tensor
    labels: Tensor
    owners: Tensor

    @property
    def weights(self) -> Tensor:
        """Each subject counts once, whatever its number of slices."""
        return 1 / self.owners.bincount()[self.owners]

    def where(self, chosen: Tensor) -> "Patients":
        return Patients(*(each[chosen] for each in self))

    def are_telling(self, negative: int | None) -> Tensor:
        """Mark the rows that have their subject's class: not a patient's healthy slices.

        Those stay where they are the only negatives.
        """
        is_healthy = self.labels == (-1 if negative is None else negative)
        is_telling = ~(is_healthy & torch.isin(self.owners, self.owners[~is_healthy]))
        return is_telling | ~(is_telling & is_healthy).any()


def fit_fusion(
    covariates: list[Covariate],
    n_classes: int,
    train: Patients,
    held_out: Patients | None = None,
    logits: Tensor | None = None,
    negative: int | None = None,
) -> Fusion:
    """Fit a logistic regression on the covariates, and then its blend with the images.

    Adding their logits is right where the two are independent. Held-out rows correct that sum for
    what they share, as age and atrophy do.

    Args:
        covariates: How the inputs were made.
        n_classes: The number of classes.
        train: What the regression learns from.
        held_out: Rows that the image model did not learn from.
        logits: Its calibrated logits for those.
        negative: The class that means "nothing found".
    """
    apart = _regression(train.where(train.are_telling(negative)), n_classes)
    if held_out is None or logits is None:
        return Fusion(covariates, 1.0, apart, apart)
    kept = held_out.are_telling(negative)
    held_out, logits = held_out.where(kept), logits[kept].log_softmax(1).clamp(min=-20)
    inputs, labels, weights = _with_ones(held_out.inputs), held_out.labels, held_out.weights

    def loss(change: Tensor) -> Tensor:
        both = change[0].exp() * logits + inputs @ (apart + change[1:].view_as(apart))
        return summed_log_loss(both, labels, weights) + _PULL * change.square().sum()

    change = minimise(loss, torch.zeros(1 + apart.numel()))
    return Fusion(covariates, float(change[0].exp()), apart + change[1:].view_as(apart), apart)


def _regression(patients: Patients, n_classes: int) -> Tensor:
    """With balanced classes, so that a sum counts the classes' shares once. Folds pick the L2."""
    inputs, labels = _with_ones(patients.inputs), patients.labels
    weights = balanced(labels, patients.weights)
    folds = patients.owners.unique(return_inverse=True)[1] % _FOLDS

    def fit(penalty: float, weights: Tensor) -> Tensor:
        def loss(layer: Tensor) -> Tensor:
            misfit = summed_log_loss(inputs @ layer, labels, weights)
            return misfit + penalty * layer[:-1].square().sum() + layer[-1].square().sum()

        return minimise(loss, torch.zeros(inputs.shape[1], n_classes))

    def held_out_loss(penalty: float) -> float:
        layers = ((fit(penalty, weights * (folds != n)), folds == n) for n in range(_FOLDS))
        return sum(float(summed_log_loss(inputs @ w, labels, weights * held)) for w, held in layers)

    return fit(min(_PENALTIES, key=held_out_loss), weights)


def _with_ones(inputs: Tensor) -> Tensor:
    return torch.nn.functional.pad(inputs, (0, 1), value=1.0)
