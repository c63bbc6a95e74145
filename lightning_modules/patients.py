"""The last step of a fit: learning how slices and covariates add up to a patient's verdict."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import pandas as pd
import torch
from torch import Tensor

from datamodules.parts import SlicePart, TrainingData
from slicewise_core.data.covariates import Covariate, encode_all
from slicewise_core.evaluation.patients.attention import fit_attention, principal_components
from slicewise_core.evaluation.patients.bags import have_one_label, labelled_bags
from slicewise_core.evaluation.patients.fusion import Patients, fit_fusion
from slicewise_core.evaluation.patients.pooling import choose_pooling
from slicewise_core.evaluation.subjects import voters
from slicewise_core.nn.fusion import Fusion
from slicewise_core.nn.pooling import Choice, Pooling

_SAMPLE_ROWS = 2048
_LEAST_SUBJECTS = 4  # of each class, for an attention head that nobody asked for


class HeldOut(NamedTuple):
    """Rows that the image model did not learn from.

    Attributes:
        part: The rows.
        logits: (N, K), calibrated, from the images alone.
        votes: (N,) booleans, true for those that are neither blank nor unfamiliar.
        attended: What the attention head makes of them, if there is one.
    """

    part: SlicePart
    logits: Tensor
    votes: Tensor
    attended: Tensor | None

    @classmethod
    def of(cls, recipe: Any, part: SlicePart, logits: Tensor, projection: Tensor | None) -> Self:
        features = part.examples(recipe.extractors).features
        unfamiliar = (recipe.novelty(features.to(recipe.device)) > 1).cpu().numpy()
        votes = voters(part.owners.numpy(), unfamiliar, part.blank.numpy())
        head = Pooling(projection=projection)
        attended = None if projection is None else head.attend(features)
        return cls(part, logits, torch.from_numpy(votes), attended)


def learn_attention(recipe: Any, data: TrainingData) -> Tensor | None:
    """Return the projection of an attention head, if that is asked for or worth a try."""
    train = data.train
    if not isinstance(train, SlicePart) or recipe.pooling_choice not in ("auto", "attention"):
        return None
    bags = labelled_bags(train.owners, train.labels, ~train.blank, data.negative)
    if bags is None:
        return None
    counts = bags.labels[bags.votes.sum(1) > 1].bincount(minlength=len(data.classes))
    may_win = data.val and counts.min() >= _LEAST_SUBJECTS
    if recipe.pooling_choice == "auto" and not (
        may_win and have_one_label(train.owners, train.labels)
    ):
        return None
    components = principal_components(train.examples(recipe.extractors, _SAMPLE_ROWS).features)
    layer = components.to(train.device)
    codes = train.encoded(recipe.extractors, lambda rows: rows @ layer[:-1] + layer[-1]).cpu()
    return fit_attention(components, codes, bags, len(data.classes), data.negative)


def learn_pooling(
    choice: Choice, data: TrainingData, held_out: HeldOut | None, projection: Tensor | None
) -> Pooling:
    """Choose and calibrate the pooling. It keeps the attention head even if another rule wins."""
    if data.read.volumes:  # A row is a whole study already.
        return Pooling(negative=data.negative)
    if held_out is None:
        return replace(choose_pooling(choice, data.negative), projection=projection)
    part, logits, votes, attended = held_out
    bags = labelled_bags(part.owners, part.labels, votes, data.negative)
    rule = choose_pooling(choice, data.negative, bags, logits.softmax(1), attended)
    return replace(rule, projection=projection)


def learn_fusion(
    data: TrainingData, part: SlicePart | None, logits: Tensor | None
) -> Fusion | None:
    """Learn from the covariates, if there are any, and from the images' logits on held-out rows."""
    if not data.covariates:
        return None
    train = data.train
    assert isinstance(train, SlicePart)
    table = train.covariates
    covariates = [Covariate.learn(table, name, train.owners.numpy()) for name in data.covariates]

    def patients(part: SlicePart) -> Patients:
        return Patients(encoded(covariates, part.covariates), part.labels, part.owners)

    held_out = patients(part) if part else None
    return fit_fusion(covariates, len(data.classes), patients(train), held_out, logits)


def encoded(covariates: list[Covariate], table: pd.DataFrame) -> Tensor:
    return torch.from_numpy(encode_all(covariates, table))


def final_predictions(recipe: Any, held_out: HeldOut) -> dict[str, Any]:
    """Return what the finished model says of held-out slices and subjects, for thresholds."""
    part, logits, votes, attended = held_out
    pooling, inputs = recipe.pooling, encoded(recipe.covariates, part.covariates)
    found: dict[str, Any] = {"probabilities": recipe.fused(logits, inputs).softmax(1)}
    if bags := labelled_bags(part.owners, part.labels, votes, pooling.negative):
        evidence = attended if pooling.kind == "attention" else logits.softmax(1)
        assert evidence is not None
        verdicts, _ = recipe.verdicts(evidence, inputs, bags.rows)
        found["subjects"] = {
            "probabilities": verdicts,
            "labels": bags.labels,
            "owners": bags.owners,
        }
    return found
