"""Choosing and calibrating a pooling on held-out subjects."""

from dataclasses import replace

import torch
from torch import Tensor

from slicewise_core.evaluation.patients.bags import Bags
from slicewise_core.evaluation.patients.fitting import balanced, minimise, summed_log_loss
from slicewise_core.nn.pooling import Choice, Pooling

_SHARES = (0.25, 0.1)
# A few subjects cannot tell close rules apart, so another rule must beat the usual one by this
# much summed log loss.
_MARGIN = 1.0
# How far the log temperature and the offset are expected to lie from 0.
_DEVIATIONS = torch.tensor([0.7, 3.0])


def choose_pooling(
    choice: Choice,
    negative: int | None,
    bags: Bags | None = None,
    probabilities: Tensor | None = None,
    attended: Tensor | None = None,
) -> Pooling:
    """Return the rule with the least log loss on held-out bags, calibrated on them.

    The usual rule is top-k where there is a negative class, since a lesion may fill few slices,
    and else the mean.

    Args:
        choice: A kind of rule, or `auto` for any.
        negative: The number of the class that means "nothing found".
        bags: The held-out subjects, if there are any.
        probabilities: (N, K), of the rows that the bags count.
        attended: What an attention head makes of those rows, if there is one.
    """
    mean = [Pooling("mean", negative=negative)]
    top = [Pooling("top-k", share, negative) for share in _SHARES]
    rules = [*mean, *top] if negative is None else [*top, *mean]
    if attended is not None or choice == "attention":
        rules.append(Pooling("attention", negative=negative))
    rules = [rule for rule in rules if choice in ("auto", rule.kind)]
    # Only subjects with several slices tell rules apart, and only several classes calibrate one.
    if bags is None or bags.rows.shape[1] < 2 or len(bags.labels.unique()) < 2:
        return rules[0]

    fitted: list[tuple[float, Pooling]] = []
    for rule in rules:
        evidence = attended if rule.kind == "attention" else probabilities
        assert evidence is not None
        rule, loss = _calibrate(rule, rule.pool(evidence[bags.rows], bags.votes)[0], bags)
        fitted.append((loss + _MARGIN * bool(fitted), rule))
    return min(fitted, key=lambda pair: pair[0])[1]


def _calibrate(rule: Pooling, logits: Tensor, bags: Bags) -> tuple[Pooling, float]:
    """Fit the temperature, and top-k's offset. Their priors keep a few subjects from misleading."""
    weights, has_offset = balanced(bags.labels, bags.weights), rule.kind == "top-k"
    # As in Platt's scaling. Without it, a few subjects that are all right would pull on nothing.
    doubt = 1 / (float(weights.sum()) + 2)

    def with_values(log_temperature: Tensor, offset: Tensor) -> Pooling:
        return replace(rule, temperature=log_temperature.exp(), offset=offset * has_offset)  # type: ignore[arg-type]

    def loss(values: Tensor) -> Tensor:
        misfit = summed_log_loss(
            with_values(*values).calibrated(logits), bags.labels, weights, doubt
        )
        return misfit + (values / _DEVIATIONS).square().sum() / 2

    best = minimise(loss, torch.zeros(2))
    values = {"temperature": float(best[0].exp()), "offset": float(best[1])}
    return replace(rule, subjects=len(bags.owners.unique()), **values), float(loss(best))  # type: ignore[arg-type]
