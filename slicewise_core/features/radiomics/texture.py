"""Features of the texture matrices of a binned region."""

from typing import NamedTuple

import torch
from torch import Tensor

from slicewise_core.features.radiomics.region import ratio
from slicewise_core.ops import texture_matrices as matrices
from slicewise_core.ops.moments import count_values

# PyRadiomics' stand-in for the infinite coarseness of a flat region.
_FLAT_COARSENESS = 1e6
# Bounds the workspace of the batched eigenvalue solver.
_PLANES_PER_SOLVE = 512
# On a GPU, matrices up to this side are raised to the power 16 this many times instead.
_LARGEST_POWERED, _POWERS = 64, 5


class _Words(NamedTuple):
    """The words from which one family builds the names of the same formulas."""

    small: str
    large: str
    item: str
    size: str
    suffix: str


_RUNS = _Words("ShortRun", "LongRun", "Run", "RunLength", "Run")
_ZONES = _Words("SmallArea", "LargeArea", "Zone", "SizeZone", "Zone")
_DEPENDENCES = _Words("SmallDependence", "LargeDependence", "Dependence", "Dependence", "")


def texture_features(grey: Tensor, levels: int) -> dict[str, Tensor]:
    """Every feature that needs binning, as `<family>_<name>`: (N,).

    Args:
        grey: int16 planes or volumes, from 1 to at most `levels` in the region and 0 outside it.
        levels: The number of rows of the matrices. Spare rows change no value.
    """
    dependences = matrices.dependence_matrix(grey, levels)
    pixels = dependences.sum(2)
    share = ratio(pixels, pixels.sum(1, keepdim=True))
    runs = matrices.run_length_matrices(grey, levels)
    per_direction = _size_features(runs, _from_one(runs), _RUNS)
    cooccurrences = matrices.cooccurrence_matrices(grey, levels)
    counted = _directions_of_runs(cooccurrences, grey.ndim - 1)
    families = {
        "firstorder": {"Entropy": _entropy(share), "Uniformity": share.square().sum(1)},
        "glcm": _cooccurrence_features(cooccurrences, pixels),
        "glrlm": {name: (values * counted).sum(1) for name, values in per_direction.items()},
        "glszm": _size_features(*matrices.size_zone_matrix(grey, levels), _ZONES),
        "gldm": _size_features(dependences, _from_one(dependences), _DEPENDENCES),
        "ngtdm": _tone_features(matrices.tone_differences(grey, levels), share, pixels.sum(1)),
    }
    return {
        f"{family}_{name}": values
        for family, features in families.items()
        for name, values in features.items()
    }


def _directions_of_runs(cooccurrences: Tensor, dims: int) -> Tensor:
    """Each direction's weight. In a volume, those in which the region has no pair are left out."""
    has_pairs = cooccurrences.sum((2, 3)) > 0
    counted = (has_pairs | ~has_pairs.any(1, keepdim=True) | (dims == 2)).double()
    return counted / counted.sum(1, keepdim=True)


def _from_one(like: Tensor) -> Tensor:
    return torch.arange(1, like.shape[-1] + 1, dtype=like.dtype, device=like.device)


def _entropy(p: Tensor) -> Tensor:
    return -p.clamp(min=1e-300).log2_().mul_(p).sum(-1)


def _centred(p: Tensor, values: Tensor) -> Tensor:
    return values - (p * values).sum(-1, keepdim=True)


def _variance(p: Tensor, values: Tensor) -> Tensor:
    return (p * _centred(p, values).square()).sum(-1)


def _size_features(counts: Tensor, sizes: Tensor, words: _Words) -> dict[str, Tensor]:
    """Features of (..., levels, columns) counts of items, whose columns have these `sizes`."""
    total = counts.sum((-2, -1))
    p = counts / total.clamp(min=1)[..., None, None]
    by_level, by_size = p.sum(-1), p.sum(-2)
    grey = _from_one(by_level)
    emphasis = (
        torch.stack([grey**0, grey**-2, grey**2])
        @ p
        @ torch.stack([sizes**0, sizes**-2, sizes**2], -1)
    )
    level_uniformity, size_uniformity = by_level.square().sum(-1), by_size.square().sum(-1)
    features = {
        "GrayLevelNonUniformity": level_uniformity * total,
        "GrayLevelNonUniformityNormalized": level_uniformity,
        "GrayLevelVariance": _variance(by_level, grey),
        f"{words.size}NonUniformity": size_uniformity * total,
        f"{words.size}NonUniformityNormalized": size_uniformity,
        f"{words.item}Entropy": _entropy(p.flatten(-2)),
        f"{words.item}Percentage": ratio(total.sign(), (by_size * sizes).sum(-1)),
        f"{words.item}Variance": _variance(by_size, sizes),
    }
    for row, tone in enumerate(("", "LowGrayLevel", "HighGrayLevel")):
        if tone:
            features[f"{tone}{words.suffix}Emphasis"] = emphasis[..., row, 0]
        features[f"{words.small}{tone}Emphasis"] = emphasis[..., row, 1]
        features[f"{words.large}{tone}Emphasis"] = emphasis[..., row, 2]
    return features


def _cooccurrence_features(counts: Tensor, pixels: Tensor) -> dict[str, Tensor]:
    """Features of symmetric (N, directions, G, G) counts, averaged over those with a pair."""
    levels = counts.shape[-1]
    pairs = counts.sum((2, 3))
    p = counts / pairs.clamp(min=1)[..., None, None]
    joint, marginal, whole = p.flatten(2), p.sum(3), counts.flatten(2).long()
    index = torch.arange(levels, device=p.device)

    def collect(cells: Tensor, bins: int) -> Tensor:
        return (
            count_values(cells.flatten().expand_as(joint), bins, whole)
            / pairs.clamp(min=1)[..., None]
        )

    by_sum = collect(index[:, None] + index, 2 * levels - 1)
    by_gap = collect((index[:, None] - index).abs(), levels)
    grey, gap = _from_one(marginal), index.double()
    highest = (grey * (pixels > 0)).amax(1).clamp(min=1)[:, None, None]
    mean, variance = marginal @ grey, _variance(marginal, grey)
    cluster = _centred(by_sum, _from_one(by_sum))
    centred = _centred(marginal, grey)
    covariance = ((p * centred[..., None, :]).sum(3) * centred).sum(2)
    joint_entropy, marginal_entropy = _entropy(joint), _entropy(marginal)
    information = (2 * marginal_entropy - joint_entropy).clamp(min=0)
    several_levels = (pixels > 0).sum(1, keepdim=True) > 1

    features = {
        "Autocorrelation": covariance + mean**2,
        "ClusterProminence": (by_sum * cluster.square().square()).sum(2),
        "ClusterShade": (by_sum * cluster**3).sum(2),
        "ClusterTendency": (by_sum * cluster**2).sum(2),
        "Contrast": by_gap @ gap**2,
        "Correlation": ratio(covariance, variance, 1.0),
        "DifferenceAverage": by_gap @ gap,
        "DifferenceEntropy": _entropy(by_gap),
        "DifferenceVariance": _variance(by_gap, gap),
        "Id": by_gap @ (1 / (1 + gap)),
        "Idm": by_gap @ (1 / (1 + gap**2)),
        "Idmn": (by_gap / (1 + (gap / highest) ** 2)).sum(2),
        "Idn": (by_gap / (1 + gap / highest)).sum(2),
        "Imc1": ratio(-information, marginal_entropy),
        "Imc2": (-torch.expm1(-2 * information)).sqrt(),
        "InverseVariance": by_gap[..., 1:] @ gap[1:] ** -2,
        "JointAverage": mean,
        "JointEnergy": joint.square().sum(2),
        "JointEntropy": joint_entropy,
        "MCC": _maximal_correlation(p, marginal).where(several_levels, 1.0),
        "MaximumProbability": joint.amax(2),
        "SumAverage": 2 * mean,
        "SumEntropy": _entropy(by_sum),
        "SumSquares": variance,
    }
    weights = ratio(pairs.sign(), pairs.sign().sum(1, keepdim=True))
    return dict(zip(features, (torch.stack([*features.values()]) * weights).sum(2), strict=True))


def _maximal_correlation(p: Tensor, marginal: Tensor) -> Tensor:
    """The root of the second eigenvalue of Haralick's Q.

    Q is similar to the square of the symmetric matrix p(i, j) / sqrt(p(i) p(j)), whose first
    eigenvector is sqrt(p(i)). With that one taken out, the largest eigenvalue is the answer.
    """
    root = marginal.sqrt()
    outer = root[..., None] * root[..., None, :]
    return _spectral_radius(ratio(p, outer) - outer)


def _spectral_radius(symmetric: Tensor) -> Tensor:
    """The greatest magnitude among each matrix's eigenvalues."""
    if symmetric.is_cpu or symmetric.shape[-1] > _LARGEST_POWERED:
        parts = symmetric.split(_PLANES_PER_SOLVE)
        return torch.cat([torch.linalg.eigvalsh(part) for part in parts]).abs().amax(-1)

    # The solver would wait for the device. A high power keeps only the wanted eigenvectors.
    def unit(matrices: Tensor) -> Tensor:
        return ratio(matrices, torch.linalg.matrix_norm(matrices, keepdim=True))

    power = unit(symmetric)
    for _ in range(_POWERS):
        power = unit(torch.linalg.matrix_power(power, 16))
    return torch.linalg.matrix_norm(symmetric @ power)


def _tone_features(differences: Tensor, share: Tensor, pixels: Tensor) -> dict[str, Tensor]:
    """Features of the neighbourhood grey-tone differences; `share` is the (N, G) histogram."""
    grey, present = _from_one(share), share > 0
    both = present[:, :, None] & present[:, None, :]
    gap = (grey[:, None] - grey).abs() * both
    weighted, mass = share * differences, share * grey
    pair_share = share[:, :, None] + share[:, None, :]
    pair_weighted = ratio(weighted[:, :, None] + weighted[:, None, :], pair_share)
    mass_gaps = ((mass[:, :, None] - mass[:, None, :]).abs() * both).sum((1, 2))
    kinds, total = present.sum(1), differences.sum(1)
    return {
        "Busyness": ratio(weighted.sum(1), mass_gaps),
        "Coarseness": ratio(torch.ones_like(total), weighted.sum(1), _FLAT_COARSENESS),
        "Complexity": ratio((gap * pair_weighted).sum((1, 2)), pixels),
        "Contrast": ratio(2 * _variance(share, grey) * total, kinds * (kinds - 1) * pixels),
        "Strength": ratio((pair_share * gap**2).sum((1, 2)), total),
    }
