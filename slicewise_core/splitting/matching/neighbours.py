"""Linking slices that lie next to each other in one patient's scan.

Slices form runs, and runs form longer runs. Two runs join when each is among the other's two
nearest, since a run has two ends, and when they are clearly nearer than the runs beyond, which
are strangers'. Every test is a ratio of distances, so none depends on slice spacing or noise.
"""

import numpy as np
import pandas as pd
import torch

from slicewise_core.splitting.disjoint_sets import DisjointSets
from slicewise_core.splitting.fingerprints import interior, silhouettes, textures, unit_length
from slicewise_core.splitting.matching.nearest import nearest

_CANDIDATES = 48
# Per round: which nearest run stands for the strangers, and the share of its distance that a link
# may have. The first round joins slices; the others bridge gaps, and ask for more.
_ROUNDS = ((6, 0.8), (3, 0.75), (3, 0.75), (3, 0.75))
_LONGEST_GAP = 4  # as a multiple of the widest spacing of slices in the two runs


def find_neighbours(prints: np.ndarray, device: torch.device) -> np.ndarray:
    """Return (links, 2) rows of neighbouring slices, surest first. `prints` hold no copies."""
    links = [np.empty((0, 2), dtype=np.int64)]
    if len(prints) < 3:
        return links[0]
    candidates = _candidates(prints, device)
    runs = DisjointSets(np.arange(len(prints)))
    spacing = candidates.groupby("row")["distance"].min()
    for stranger_rank, margin in _ROUNDS:
        found = _links_between(runs.roots(), candidates, spacing, stranger_rank, margin)
        if found.empty:
            break
        links.append(found[["row", "other_row"]].to_numpy())
        runs.join(links[-1])
    return np.concatenate(links)


def _candidates(prints: np.ndarray, device: torch.device) -> pd.DataFrame:
    """List each slice's nearest, closest pairs first."""
    with torch.autocast(device.type, enabled=False):
        whole = textures(torch.tensor(prints, device=device))
        # Strangers can share an outline, or in registered scans a level's anatomy, seldom both.
        inner = unit_length(whole * interior(silhouettes(prints, device)))
        found = nearest([whole, inner], _CANDIDATES + 1)
    distances, rows = (result.cpu().numpy() for result in found)
    candidates = pd.DataFrame(
        {
            "row": np.arange(len(prints)).repeat(rows.shape[1]),
            "other_row": rows.ravel(),
            "distance": distances.ravel(),
        }
    )
    return candidates.query("row != other_row").sort_values("distance", kind="stable")


def _links_between(
    run_of_row: np.ndarray,
    candidates: pd.DataFrame,
    spacing: pd.Series,
    stranger_rank: int,
    margin: float,
) -> pd.DataFrame:
    run, other_run = run_of_row[candidates["row"]], run_of_row[candidates["other_row"]]
    is_closest = ~pd.Index(run * len(run_of_row) + other_run).duplicated()
    pairs = candidates.assign(run=run, other_run=other_run)[is_closest & (run != other_run)]
    pairs = pairs.groupby("run").head(stranger_rank)
    stranger = pairs.groupby("run")["distance"].transform("max")
    step = spacing.groupby(run_of_row).max()
    pairs = pairs.assign(
        limit=margin * stranger,
        gap_limit=_LONGEST_GAP * pairs["run"].map(step),
    )

    ends = pairs.groupby("run").head(2)
    ends = ends[ends["distance"] < ends["limit"]]
    mutual = ends.merge(
        ends, left_on=["run", "other_run"], right_on=["other_run", "run"], suffixes=("", "_back")
    )
    gap_limit = mutual[["gap_limit", "gap_limit_back"]].max(axis=1)
    return mutual[(mutual["distance"] <= gap_limit) & (mutual["run"] < mutual["other_run"])]
