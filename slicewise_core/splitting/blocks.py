"""Blocks: groups without an ID that look so alike that a split should keep them together.

Two blocks are as alike as their two closest slices. They join when each is the other's best
match, and when that match stands out from their other matches. Joining ends when none does, so
no number of blocks has to be given.
"""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from slicewise_core.splitting.disjoint_sets import DisjointSets
from slicewise_core.splitting.matching.appearance import embed
from slicewise_core.splitting.matching.nearest import nearest_outside

FEWEST_SLICES = 40  # Fewer do not show what strangers look like.
_CANDIDATES, _RIVALS = 24, 10
_MARGIN = 0.9  # in units of the spread of likeness between strangers
_LARGEST_SHARE = 0.1


def join_look_alikes(measurements: Tensor, groups: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return (links, 2) rows whose groups belong in one block.

    Args:
        measurements: (N, D), from `appearance.describe`.
        groups: (N,) each row's group.
        known: (N,) marks rows of groups that have an ID. No block holds two such groups.
    """
    blocks = pd.factorize(groups)[0]
    owners = torch.tensor(blocks, device=measurements.device)
    vectors = embed(measurements, owners)
    with torch.autocast(vectors.device.type, enabled=False):
        found = nearest_outside(vectors, owners, _CANDIDATES)
    likeness, others = (result.cpu().numpy().ravel() for result in found)
    rows = np.arange(len(blocks)).repeat(len(others) // len(blocks))
    matches = pd.DataFrame(
        {
            "row": np.concatenate([rows, others]),
            "other": np.concatenate([others, rows]),
            "likeness": np.tile(likeness, 2) * np.sqrt(vectors.shape[1]),
        }
    )
    matches = matches[np.isfinite(matches["likeness"])]
    matches = matches.sort_values("likeness", ascending=False, kind="stable")

    sets, links = DisjointSets(np.arange(len(blocks))), [np.empty((0, 2), dtype=np.int64)]
    start = blocks
    while True:
        matches = _best_between(matches, blocks)
        joined = _mutual_best(matches, np.bincount(blocks), np.bincount(blocks, known) > 0)
        if joined.empty:
            return np.concatenate(links)
        links.append(joined[["row", "other"]].to_numpy())
        sets.join(start[links[-1]])
        blocks = sets.roots()[start]


def _best_between(matches: pd.DataFrame, blocks: np.ndarray) -> pd.DataFrame:
    first, second = blocks[matches["row"]], blocks[matches["other"]]
    is_best = ~pd.Index(first * len(blocks) + second).duplicated()
    return matches.assign(first=first, second=second)[is_best & (first != second)]


def _mutual_best(matches: pd.DataFrame, sizes: np.ndarray, known: np.ndarray) -> pd.DataFrame:
    first, second = matches["first"], matches["second"]
    usual = matches.groupby("first").head(_RIVALS).groupby("first")["likeness"].mean()
    margin = matches["likeness"] - (first.map(usual) + second.map(usual)) / 2
    fits = sizes[first] + sizes[second] <= _LARGEST_SHARE * sizes.sum()
    is_allowed = (margin > _MARGIN) & fits & ~(known[first] & known[second])
    allowed = matches.assign(margin=margin)[is_allowed]
    best = allowed.sort_values("margin", ascending=False, kind="stable").drop_duplicates("first")
    choice = best.set_index("first")["second"]
    return best[best["second"].map(choice) == best["first"]]
