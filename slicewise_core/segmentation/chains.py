"""Keeping, of the regions that were found slice by slice, those that form one lesion."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

# In a volume of thin slices, a chain may skip one slice for every this many.
_SLICES_PER_GAP = 50


def strongest_chain(masks: Tensor, strengths: Tensor, min_overlap: float) -> Tensor:
    """Link the regions that overlap from slice to slice, and keep the strongest chain.

    A region that is linked to none is dropped. A skipped slice gets what the slices on both sides
    of it share.

    Args:
        masks: A volume's boolean (N, H, W) regions, one per slice.
        strengths: (N,) how much each counts. A chain's strength is their sum.
        min_overlap: The least Dice of two regions that are linked.
    """
    areas, reach = masks.sum((1, 2)), 1 + len(masks) // _SLICES_PER_GAP
    links = {}
    for step in range(1, reach + 1):
        shared = (masks[step:] & masks[:-step]).sum((1, 2))
        links[step] = (2 * shared / (areas[step:] + areas[:-step]) >= min_overlap).tolist()
    chains = np.arange(len(masks))
    for index in range(len(masks)):
        for step in range(1, min(reach, index) + 1):
            if links[step][index - step]:
                chains[chains == chains[index]] = chains[index - step]
    kept, is_chain = torch.zeros_like(masks), np.bincount(chains) >= min(2, len(masks))
    if not is_chain.any():
        return kept
    totals = np.where(is_chain, np.bincount(chains, strengths.cpu().numpy()), -1)
    members = np.flatnonzero(chains == totals.argmax())
    kept[members] = masks[members]
    for below, above in pairwise(members):
        kept[below + 1 : above] = masks[below] & masks[above]
    return kept
