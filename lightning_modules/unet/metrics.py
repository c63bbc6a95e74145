"""The metrics that a U-Net logs in validation and testing."""

import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from slicewise_core import distributed


class Overlaps:
    """Gathers one pass over a part: at the network's size, and before any clean-up."""

    def __init__(self) -> None:
        self._rows: list[Tensor] = []

    def update(self, probabilities: Tensor, masks: Tensor, patients: Tensor) -> None:
        """Take (B, 1 + labels, H, W) probabilities, (B, H, W) output numbers and (B,) patients."""
        log_loss = nll_loss(probabilities.clamp(min=1e-7).log(), masks.long(), reduction="none")
        chance, truth = 1 - probabilities[:, 0], masks > 0
        found = chance > 0.5
        planes = truth, chance, chance * truth, found, found & truth
        sums = (each.sum((1, 2)) for each in planes)
        self._rows.append(torch.stack([patients.float(), log_loss.mean((1, 2)), *sums], 1))

    def compute(self, prefix: str, device: torch.device) -> dict[str, Tensor]:
        """Return `<prefix>_dice`, the mean over the patients with a lesion, and `<prefix>_loss`."""
        shares = distributed.gather(lambda: [each.cpu() for each in self._rows])
        if not (parts := [each for share in shares for each in share]):
            return {}
        rows = torch.cat(parts).double()
        patients, places = rows[:, 0].unique(return_inverse=True)
        sums = rows.new_zeros(len(patients), 5).index_add_(0, places, rows[:, 2:])
        truth, chance, soft_overlap, found, overlap = sums[sums[:, 0] > 0].T
        metrics = {"loss": rows[:, 1].mean()}
        if len(truth):
            metrics["loss"] = metrics["loss"] + 1 - (2 * soft_overlap / (truth + chance)).mean()
            metrics["dice"] = (2 * overlap / (truth + found)).mean()
        return {f"{prefix}_{name}": value.float().to(device) for name, value in metrics.items()}
