"""The quantity that every explanation follows."""

import torch
from torch import Tensor


def log_odds(logits: Tensor, targets: Tensor) -> Tensor:
    """log(p / (1 − p)) of each row's target class, from (N, K) logits.

    It still moves when a model is so sure that the probability itself does not.
    """
    chosen = targets.unsqueeze(1)
    return logits.gather(1, chosen)[:, 0] - logits.scatter(1, chosen, -torch.inf).logsumexp(1)
