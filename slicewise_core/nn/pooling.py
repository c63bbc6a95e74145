"""Pooling a subject's slices into one verdict."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from slicewise_core.nn.affine import affine

Kind = Literal["mean", "top-k", "attention"]
Choice = Literal["auto", "mean", "top-k", "attention"]

_FLOOR = 1e-3  # Keeps one overconfident slice from outweighing any number of others.
_TINY = 1e-30
_NEVER = -1e30


@dataclass(frozen=True, eq=False)
class Pooling:
    """A rule from slices to a verdict. Repeating every slice leaves the verdict as it is.

    Attributes:
        kind: The rule.
        share: For top-k, the share of the slices that count, and at least one.
        negative: The number of the class that means "nothing found", if there is one.
        projection: For attention, (F + 1, 2K) weights and biases. They give each slice a score
            for each class, and the attention that this class pays it.
        temperature: Divides the pooled logits.
        offset: Is then added to the negative class's.
        subjects: How many validation subjects the last two were fitted on.
    """

    kind: Kind = "mean"
    share: float = 1.0
    negative: int | None = None
    projection: Tensor | None = None
    temperature: float = 1.0
    offset: float = 0.0
    subjects: int = 0

    def __call__(
        self, probabilities: Tensor, features: Tensor, votes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return a subject's (K,) probabilities, and each slice's (N,) share in them.

        Args:
            probabilities: (N, K), of its slices.
            features: (N, F), of its slices.
            votes: (N,) booleans, true for the slices that count.
        """
        logits, weights = self.pool(self.evidence(probabilities, features), votes)
        return self.calibrated(logits).softmax(-1), weights

    def evidence(self, probabilities: Tensor, features: Tensor) -> Tensor:
        """Return the few numbers of each slice that `pool` needs."""
        return self.attend(features) if self.kind == "attention" else probabilities

    def attend(self, features: Tensor) -> Tensor:
        """Map (N, F) features to (N, 2K) scores and attention."""
        assert self.projection is not None
        return affine(features, self.projection)

    def pool(self, evidence: Tensor, votes: Tensor) -> tuple[Tensor, Tensor]:
        """Map (..., N, D) evidence and (..., N) votes to (..., K) logits and (..., N) weights."""
        if self.kind == "attention":
            return attention_pool(evidence, votes, self.negative)
        weights = votes.to(evidence.dtype)
        if self.kind == "top-k" and self.negative is not None:
            return _top_odds(evidence, weights, self.share, self.negative)
        if self.kind == "top-k":
            weights = _top_share(evidence.amax(-1), weights, self.share)
        weights = _shares(weights)
        return (weights.unsqueeze(-1) * evidence).sum(-2).clamp(min=_TINY).log(), weights

    def calibrated(self, logits: Tensor) -> Tensor:
        if self.negative is None:
            return logits / self.temperature
        return logits / self.temperature + self.offset * _mark(self.negative, logits)

    def describe(self) -> str:
        """Say in a sentence how a verdict is reached."""
        most = "surest" if self.negative is None else "most suspicious"
        rule = {
            "mean": "the mean over its slices",
            "top-k": f"the {most} {self.share:.0%} of its slices (top-k)",
            "attention": "an attention head over its slices",
        }[self.kind]
        count = f"{self.subjects:,} validation subject{'s' * (self.subjects != 1)}"
        calibration = f"calibrated on {count}" if self.subjects else "not calibrated on subjects"
        return f"A subject's verdict comes from {rule}, {calibration}."


def attention_pool(evidence: Tensor, votes: Tensor, negative: int | None) -> tuple[Tensor, Tensor]:
    """Average each class's scores under its own attention. The arguments are those of `pool`."""
    scores, attention = evidence.chunk(2, -1)
    attention = attention.masked_fill(~votes.unsqueeze(-1), _NEVER).softmax(-2)
    logits = (attention * scores).sum(-2)
    # No slice shows that nothing is there, so the weights are those of the other classes.
    findings = logits if negative is None else logits + _NEVER * _mark(negative, logits)
    return logits, (attention * findings.softmax(-1).unsqueeze(-2)).sum(-1) * votes


def _top_odds(
    probabilities: Tensor, votes: Tensor, share: float, negative: int
) -> tuple[Tensor, Tensor]:
    """Sum the odds of the most suspicious slices, and divide by the number of all.

    Mean odds are the evidence that one of the slices has a lesion. Unlike a maximum they do not
    grow with the number of healthy slices, and unlike a mean probability they hardly fade.
    """
    odds = (probabilities + _FLOOR) / (probabilities[..., negative, None] + _FLOOR)
    suspicion = odds.sum(-1) - 1
    top = _top_share(suspicion, votes, share)
    mean = (top.unsqueeze(-1) * odds).sum(-2) / votes.sum(-1, keepdim=True).clamp(min=1)
    return mean.clamp(min=_TINY).log() * (1 - _mark(negative, mean)), _shares(top * suspicion)


def _top_share(values: Tensor, votes: Tensor, share: float) -> Tensor:
    """1 for the highest share of the voters, a fraction for the one on the border, and else 0."""
    order = values.masked_fill(votes == 0, _NEVER).argsort(-1, descending=True)
    count = (share * votes.sum(-1, keepdim=True)).clamp(min=1)
    return (count - order.argsort(-1)).clamp(0, 1) * votes


def _shares(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True).clamp(min=_TINY)


def _mark(number: int, logits: Tensor) -> Tensor:
    return (torch.arange(logits.shape[-1], device=logits.device) == number).to(logits.dtype)
