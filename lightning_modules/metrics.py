"""The metrics that validation and testing log."""

import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy


class Evaluation:
    """The metrics of one pass over a validation or test part.

    Args:
        n_classes: The number of classes.
        device: Where the batches are.
        shared: Whether the part is spread over several processes. Those that each work on a fold
            of their own must not wait for each other.
    """

    def __init__(self, n_classes: int, device: torch.device, shared: bool) -> None:
        self.loss = MeanMetric("disable", sync_on_compute=shared).to(device)
        self.stage_loss = MeanMetric("disable", sync_on_compute=shared).to(device)
        self.accuracy = MulticlassAccuracy(
            n_classes, average="micro", validate_args=False, sync_on_compute=shared
        ).to(device)

    def update(self, logits: Tensor, labels: Tensor) -> None:
        self.loss.update(nn.functional.cross_entropy(logits, labels, reduction="none"))
        self.accuracy.update(logits.argmax(1), labels)

    def compute(self, prefix: str) -> dict[str, Tensor]:
        """Return `<prefix>_loss`, the cross-entropy before calibration, and `<prefix>_accuracy`."""
        if not self.loss.update_called:
            return {}
        return {
            f"{prefix}_loss": self.loss.compute(),
            f"{prefix}_accuracy": self.accuracy.compute(),
        }
