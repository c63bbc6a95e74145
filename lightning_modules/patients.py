"""The last step of a fit: learning how slices and covariates add up to a patient's verdict."""

from collections.abc import Sequence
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
from slicewise_core.evaluation.patients.lesions import fit_finder
from slicewise_core.evaluation.patients.pooling import choose_pooling
from slicewise_core.evaluation.subjects import voters
from slicewise_core.features.base import Extractor
from slicewise_core.nn.affine import affine
from slicewise_core.nn.fusion import Fusion
from slicewise_core.nn.pooling import Choice, Pooling

_SAMPLE_ROWS = 2048
_LEAST_SLICES = 5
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


def with_lesion_labels(recipe: Any, data: TrainingData) -> TrainingData:
    """Relabel the healthy slices of patients, where a study's label is for a lesion in few of them.

    Taught that every slice shows its study's label, a model learns who the patients are. So an
    attention head on the untrained extractors finds the lesion slices first.
    """
    train, negative = data.train, data.negative
    extractors = [each for each in recipe.extractors if each.pretrained or not each.trainable]
    may_attend = recipe.pooling_choice in ("auto", "attention") and isinstance(train, SlicePart)
    if not (may_attend and extractors and negative is not None):
        return data
    assert isinstance(train, SlicePart)
    if not (have_one_label(train.owners, train.labels) and (bags := _studies(train, negative))):
        return data
    counts = bags.labels[bags.votes.sum(1) >= _LEAST_SLICES].bincount(minlength=len(data.classes))
    labels = [n for n, count in enumerate(counts) if count >= _LEAST_SUBJECTS and n != negative]
    if not labels or (bags.labels == negative).sum() < _LEAST_SUBJECTS:
        return data
    torch.manual_seed(data.seed)
    components = principal_components(train.examples(extractors, _SAMPLE_ROWS).features)
    codes = _codes(train, extractors, components)
    found = (fit_finder(codes, bags, train.groups, label, negative) for label in labels)
    if not (finders := [each for each in found if each]):
        return data

    def relabelled(part: Any) -> SlicePart:
        labels, studies = part.labels.clone(), _studies(part, negative)
        codes = _codes(part, extractors, components)
        labels[part.blank & torch.isin(labels, torch.tensor(focal))] = negative
        for finder in finders if studies else ():
            labels[finder.healthy_rows(codes, studies)] = negative
        return replace(part, labels=labels, study_labels=part.labels)

    focal = [each.label for each in finders]
    return replace(
        data, train=relabelled(train), val=data.val and relabelled(data.val), focal=focal
    )


def _studies(part: SlicePart, negative: int | None, votes: Tensor | None = None) -> Any:
    labels = part.labels if part.study_labels is None else part.study_labels
    return labelled_bags(part.owners, labels, ~part.blank if votes is None else votes, negative)


def _codes(part: SlicePart, extractors: Sequence[Extractor], components: Tensor) -> Tensor:
    return part.encoded(extractors, lambda features: affine(features, components)).cpu()


def learn_attention(recipe: Any, data: TrainingData) -> Tensor | None:
    """Return the projection of an attention head, if that is asked for or worth a try."""
    train, choice = data.train, recipe.pooling_choice
    if not isinstance(train, SlicePart) or choice not in ("auto", "attention"):
        return None
    if not (bags := _studies(train, data.negative)):
        return None
    counts = bags.labels[bags.votes.sum(1) > 1].bincount(minlength=len(data.classes))
    by_study = data.focal or have_one_label(train.owners, train.labels)
    # A network that ends by learning from the validation part would flatter its own features there.
    is_fair = not (data.is_final and any(each.trainable for each in recipe.extractors))
    if choice == "auto" and not (
        by_study and is_fair and data.val and counts.min() >= _LEAST_SUBJECTS
    ):
        return None
    components = principal_components(train.examples(recipe.extractors, _SAMPLE_ROWS).features)
    codes = _codes(train, recipe.extractors, components)
    layer = fit_attention(codes, bags, len(data.classes), data.negative)
    projection = components @ layer[:-1]
    projection[-1] += layer[-1]
    return projection


def learn_pooling(
    choice: Choice, data: TrainingData, held_out: HeldOut | None, projection: Tensor | None
) -> Pooling:
    """Choose and calibrate the pooling. It keeps the attention head even if another rule wins."""
    if data.read.volumes:  # A row is a whole study already.
        return Pooling(negative=data.negative)
    if held_out is None:
        return replace(choose_pooling(choice, data.negative), projection=projection)
    part, logits, votes, attended = held_out
    bags = _studies(part, data.negative, votes)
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
    return fit_fusion(
        covariates, len(data.classes), patients(train), held_out, logits, data.negative
    )


def encoded(covariates: list[Covariate], table: pd.DataFrame) -> Tensor:
    return torch.from_numpy(encode_all(covariates, table))


def final_predictions(recipe: Any, held_out: HeldOut) -> dict[str, Any]:
    """Return what the finished model says of held-out slices and subjects, for thresholds."""
    part, logits, votes, attended = held_out
    pooling, inputs = recipe.pooling, encoded(recipe.covariates, part.covariates)
    found: dict[str, Any] = {"probabilities": recipe.fused(logits, inputs).softmax(1)}
    if bags := _studies(part, pooling.negative, votes):
        evidence = attended if pooling.kind == "attention" else logits.softmax(1)
        assert evidence is not None
        verdicts, _ = recipe.verdicts(evidence, inputs, bags.rows)
        found["subjects"] = {
            "probabilities": verdicts,
            "labels": bags.labels,
            "owners": bags.owners,
        }
    return found
