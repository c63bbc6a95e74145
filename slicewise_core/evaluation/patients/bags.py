"""Subjects as bags of slices, and the bags that a pooling is judged on."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_SMALL_LESION = 0.1  # The share of the slices that a thinned lesion fills.


class Bags(NamedTuple):
    """S bags of up to N rows each.

    Attributes:
        rows: (S, N) row numbers, padded with -1.
        labels: (S,) class numbers.
        owners: (S,) numbers of the subjects that they come from.
    """

    rows: Tensor
    labels: Tensor
    owners: Tensor

    @property
    def votes(self) -> Tensor:
        return self.rows >= 0

    def where(self, chosen: Tensor) -> "Bags":
        return Bags(*(each[chosen] for each in self))

    @property
    def weights(self) -> Tensor:
        """The bags of one subject and class count as one."""
        pairs = torch.stack([self.owners, self.labels])
        _, pair, counts = pairs.unique(dim=1, return_inverse=True, return_counts=True)
        return 1 / counts[pair]


def rows_by_owner(owners: Tensor) -> tuple[Tensor, ...]:
    """Return the row numbers of each owner, in the owners' order."""
    return owners.argsort(stable=True).split(owners.unique(return_counts=True)[1].tolist())


def padded(rows: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_value=-1)


def have_one_label(owners: Tensor, labels: Tensor) -> bool:
    """Whether labels belong to whole subjects, as opposed to slices."""
    return torch.stack([owners, labels]).unique(dim=1).shape[1] == len(owners.unique())


def labelled_bags(
    owners: Tensor, labels: Tensor, votes: Tensor, negative: int | None
) -> Bags | None:
    """Make a bag of each subject's voting slices, or return `None` if there is none.

    A subject with lesion slices and healthy ones has that lesion. It gives two more bags: its
    healthy slices, which may be the only negatives there are, and those with a few of its lesion
    slices. A subject with several other classes gives none.
    """
    found: list[tuple[Tensor, int, int]] = []
    for owner, rows in enumerate(rows_by_owner(owners)):
        rows = rows[votes[rows]]
        present = set(labels[rows].tolist())
        if len(present) == 1:
            found.append((rows, present.pop(), owner))
        elif negative is not None and negative in present and len(present) == 2:
            healthy, lesion = rows[labels[rows] == negative], rows[labels[rows] != negative]
            kept = min(max(round(_SMALL_LESION * len(healthy)), 1), len(lesion))
            few = lesion[torch.arange(1, kept + 1) * len(lesion) // (kept + 1)]
            label = int(labels[lesion[0]])
            found += [(rows, label, owner), (torch.cat([healthy, few]), label, owner)]
            found.append((healthy, negative, owner))
    if not found:
        return None
    bags, classes, subjects = zip(*found, strict=True)
    return Bags(padded(bags), torch.tensor(classes), torch.tensor(subjects))
