"""Telling when features are unlike those of the training slices."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from slicewise_core.nn.scaling import Standardise

_COMPONENTS = 32
_MOST_ROWS = 4096
_FOLDS = 4
_USUAL_SHARE = 0.985


class Novelty(nn.Module):
    """The Mahalanobis distance under probabilistic PCA, in units of its usual upper limit.

    The limit is what 98.5% of the training slices stay under when their patient is left out.
    """

    axes: Tensor
    variances: Tensor
    noise: Tensor
    limit: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = Standardise(width, limit=10)
        self.register_buffer("axes", torch.zeros(width, _COMPONENTS))
        self.register_buffer("variances", torch.ones(_COMPONENTS))
        self.register_buffer("noise", torch.ones(()))
        self.register_buffer("limit", torch.ones(()))

    def fit(self, features: Tensor, groups: Tensor, ignored: Sequence[int] = ()) -> None:
        """Learn from (N, F) features and their integer patient groups, less some columns."""
        step = -(-len(features) // _MOST_ROWS)
        features = features[::step].to(self.axes.device)
        folds = groups[::step].unique(return_inverse=True)[1].to(features.device) % _FOLDS
        distances = []
        for fold in folds.unique() if folds.any() else ():
            self._fit_shape(features[folds != fold], ignored)
            distances.append(self._distance(features[folds == fold]))
        self._fit_shape(features, ignored)
        usual = torch.cat(distances or [self._distance(features)]).quantile(_USUAL_SHARE)
        self.limit.copy_(usual.clamp(min=1e-6))

    def _fit_shape(self, features: Tensor, ignored: Sequence[int]) -> None:
        self.scale.fit(features)
        self.scale.deviation[list(ignored)] = torch.inf
        scaled = self.scale(features)
        # Few axes from few rows, or the rows would explain themselves and nothing else.
        count = max(min(_COMPONENTS, len(scaled) // 8, scaled.shape[1] - 1), 1)
        _, strengths, axes = torch.svd_lowrank(scaled, q=count, niter=3)
        self.axes.zero_()[:, :count] = axes
        variances = strengths.square() / len(scaled)
        unexplained = scaled.square().sum(1).mean() - variances.sum()
        self.noise.copy_((unexplained / max(scaled.shape[1] - count, 1)).clamp(min=1e-3))
        self.variances.fill_(1)[:count] = variances.maximum(self.noise)

    def _distance(self, features: Tensor) -> Tensor:
        scaled = self.scale(features)
        along = (scaled @ self.axes).square()
        across = (scaled.square().sum(1) - along.sum(1)).clamp(min=0)
        return ((along / self.variances).sum(1) + across / self.noise).sqrt()

    def forward(self, features: Tensor) -> Tensor:
        """(N,) distances of (N, F) features; above 1 is unlike the training data."""
        return self._distance(features) / self.limit
