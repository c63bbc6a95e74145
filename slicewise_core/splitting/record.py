"""A record of the slices that a model learned from, by which a later test recognises them.

A record is a dict of tensors, lists and strings, which `torch.load(weights_only=True)` reads. It
holds small pictures of patients, so it belongs beside a checkpoint and not in it. With one entry
per slice, it has:

- `fingerprints`, `hashes`, and `fitted`, which is false for a slice that served validation only;
- `subjects`: salted hashes of the IDs, or "". The salts are in `salts`;
- `scans`: equal for the slices of one volume, or "";
- `has_picture`, which says whose the rows of `pictures` are.

A record from version 0.1 has only the first three.
"""

import hmac
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from slicewise_core.data.cache import digest
from slicewise_core.data.slices import SliceSet
from slicewise_core.splitting.evidence import PICTURE_SIDE, Evidence
from slicewise_core.splitting.fingerprints import is_blank
from slicewise_core.splitting.groups import Grouping
from slicewise_core.splitting.linking import link

Record = dict[str, Any]

# A few chance links must not outweigh two IDs that differ.
_SHARE_AGAINST_IDS = 1 / 3


def remember(slices: SliceSet, grouping: Grouping, rows: np.ndarray, fitted: np.ndarray) -> Record:
    """Make the record of a model's slices.

    Args:
        slices: The whole set.
        grouping: Its grouping.
        rows: The positions of the training and validation slices.
        fitted: For each of `rows`, whether the model was fitted to it.
    """
    evidence = Evidence.of(slices.subset(rows), grouping.fingerprints[rows])
    salt, has_picture = digest(*evidence.hashes), evidence.has_picture()
    return {
        "fingerprints": torch.from_numpy(evidence.prints),
        "hashes": evidence.hashes.tolist(),
        "fitted": torch.tensor(fitted, dtype=torch.bool),
        "subjects": _conceal(evidence.subjects, salt).tolist(),
        "salts": [salt],
        "scans": _conceal(evidence.scans, salt).tolist(),
        "has_picture": torch.from_numpy(has_picture),
        "pictures": torch.from_numpy(evidence.stacked_pictures(has_picture)),
    }


def merge(first: Mapping[str, Any], second: Mapping[str, Any]) -> Record:
    """Join two records, as for a model that was trained further, or for an ensemble."""
    one, other = _complete(first), _complete(second)
    return {
        name: torch.cat([value, other[name]]) if torch.is_tensor(value) else value + other[name]
        for name, value in one.items()
    }


def recognise(
    record: Mapping[str, Any],
    slices: SliceSet,
    grouping: Grouping,
    device: torch.device,
    *,
    count_validation: bool = True,
) -> np.ndarray:
    """Tell how each slice is tied to those of a record.

    Args:
        record: From `remember` or `merge`, or from a checkpoint of version 0.1.
        slices: The new slices.
        grouping: Their grouping.
        device: Where to compute.
        count_validation: Also count the slices that served validation only.

    Returns:
        Per slice, the first that applies of "copy" (of a recorded image), "subject" (a recorded
        ID), "patient" (the pixels show a recorded patient) and "" (no tie was found).
    """
    record = _complete(record)
    seen = _evidence(record).take(np.flatnonzero(record["fitted"].numpy() | count_validation))
    new = Evidence.of(slices, grouping.fingerprints)
    recorded_ids = seen.subjects[seen.subjects != ""]
    is_subject = np.zeros(len(slices), dtype=bool)
    for salt in set(record["salts"]):
        is_subject |= pd.Index(_conceal(new.subjects, salt)).isin(recorded_ids)

    # Two sets can name one person differently, so the pixels are compared without the IDs.
    both = seen + new
    nothing = np.full(len(both.hashes), "", dtype=object)
    links = link(replace(both, subjects=nothing, hints=nothing), device)
    count = len(seen.hashes)
    shown = ~is_blank(new.prints)
    is_copy = np.isin(links.copies[count:], links.copies[:count]) & shown
    is_linked = np.isin(links.groups[count:], links.groups[:count]) & shown
    by_id = np.isin(links.groups[count:], links.groups[:count][seen.subjects != ""])
    is_doubtful = by_id & (new.subjects != "")

    def share(marked: np.ndarray) -> np.ndarray:
        return pd.Series(marked).groupby(grouping.groups).transform("mean").to_numpy()

    is_patient = share(is_copy | is_subject | (is_linked & ~is_doubtful)) > 0
    is_patient |= share(is_linked) >= _SHARE_AGAINST_IDS
    return np.select([is_copy, is_subject, is_patient], ["copy", "subject", "patient"], "")


def _conceal(names: np.ndarray, salt: str) -> np.ndarray:
    """Hash each name but "". A number's leading zeros do not count: spreadsheets drop them."""
    hashed = {"": ""}
    for name in set(names) - {""}:
        plain = re.sub(r"^0+(?=\d+$)", "", name).encode(errors="surrogatepass")
        hashed[name] = hmac.new(salt.encode(), plain, "sha256").hexdigest()[:32]
    return np.array([hashed[name] for name in names], dtype=object)


def _complete(record: Mapping[str, Any]) -> Record:
    count = len(record["hashes"])
    return {
        "subjects": [""] * count,
        "salts": [],
        "scans": [""] * count,
        "has_picture": torch.zeros(count, dtype=torch.bool),
        "pictures": torch.empty(0, PICTURE_SIDE, PICTURE_SIDE, dtype=torch.uint8),
        **record,
    }


def _evidence(record: Record) -> Evidence:
    pictures = np.full(len(record["hashes"]), None)
    rows = np.flatnonzero(record["has_picture"].numpy())
    for row, picture in zip(rows, record["pictures"].numpy(), strict=True):
        pictures[row] = picture
    hashes, subjects, scans = (
        np.array(record[name], dtype=object) for name in ("hashes", "subjects", "scans")
    )
    hints = np.full(len(hashes), "", dtype=object)
    return Evidence(record["fingerprints"].numpy(), hashes, subjects, scans, hints, pictures)
