"""Auditing a labelled set for what would inflate a score."""

from collections import Counter
from typing import Any

import torch

from slicewise_core.audit.findings import findings, verdict
from slicewise_core.audit.manifest import training_manifest
from slicewise_core.audit.offenders import (
    copy_clusters,
    describe_row,
    held_out_parts,
    leaking_pairs,
    odd_images,
)
from slicewise_core.audit.probes import Probes
from slicewise_core.data.slices import SliceSet
from slicewise_core.splitting.groups import Grouping

__all__ = ["full_audit", "short_audit", "training_manifest"]

_LEAK_KINDS = ("identical", "near_copy", "subject", "inferred")


def short_audit(slices: SliceSet, grouping: Grouping) -> dict[str, Any]:
    """The counts and the scores that need no image, with `findings` in words, for a run."""
    audit, _ = _count(slices, grouping)
    probes = Probes(slices, grouping, seed=0)
    audit["scores"] = {"headers": probes.headers(), **probes.covariates()}
    return {"findings": findings(audit), **audit}


def full_audit(
    slices: SliceSet, grouping: Grouping, *, device: torch.device, seed: int
) -> dict[str, Any]:
    """The short form plus a `verdict`, all the quick scores, and every offending slice."""
    audit, offenders = _count(slices, grouping)
    probes = Probes(slices, grouping, seed)
    audit["scores"] = {
        "headers": probes.headers(),
        **probes.covariates(),
        "outline": probes.outline(device),
        "random_split": probes.thumbnails(grouped=False),
        "grouped_split": probes.thumbnails(grouped=True),
    }
    status, sentence = verdict(audit)

    def describe(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: describe(rows) for name, rows in item.items()}
        if isinstance(item, list):
            return [describe(rows) for rows in item]
        return describe_row(slices.table, item)

    return {
        "verdict": sentence,
        "status": status,
        "findings": findings(audit),
        **audit,
        "offenders": describe(offenders),
    }


def _count(slices: SliceSet, grouping: Grouping) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the counts, and the rows behind them."""
    table = slices.table.assign(group=grouping.groups, image=grouping.copies)
    classes = {
        label: {
            "slices": len(rows),
            "distinct": rows["image"].nunique(),
            "groups": rows["group"].nunique(),
            "split": {part: int(n) for part, n in rows["split"].value_counts().items() if part},
        }
        for label, rows in table.groupby("label")
    }
    clusters = copy_clusters(slices, grouping)
    conflicts = clusters[clusters["labels"] > 1]
    odd = odd_images(slices, grouping)
    owners = table.loc[table["subject"] != "", ["image", "subject"]].drop_duplicates()

    overlap, leaks = {}, {}
    for column, parts in held_out_parts(slices).items():
        pairs = [pair for part in parts for pair in leaking_pairs(slices, grouping, *part)]
        kinds = Counter(kind for kind, _, _ in pairs)
        overlap[column] = {
            "test_slices": sum(len(test) for test, _ in parts),
            "leaking": len(pairs),
            **{kind: kinds[kind] for kind in _LEAK_KINDS},
        }
        leaks[column] = {
            kind: [{"test": test, "train": seen} for found, test, seen in pairs if found == kind]
            for kind in _LEAK_KINDS
        }

    counts = {
        "slices": len(slices),
        "classes": classes,
        "groups": grouping.summary,
        "copies": {
            "distinct": grouping.summary["distinct_images"],
            "identical": int((clusters["size"] - clusters["versions"]).sum()),
            "near": int((clusters["versions"] - 1).sum()),
            "conflicting_images": len(conflicts),
            "subjects_sharing": owners["subject"][owners.duplicated("image", keep=False)].nunique(),
        },
        "overlap": overlap,
        "odd": {reason: len(rows) for reason, rows in odd.items()},
        "skipped_files": [failure._asdict() for failure in slices.failures],
    }
    offenders = {
        "overlap": leaks,
        "conflicts": conflicts["rows"].tolist(),
        "copies": clusters["rows"].tolist(),
        "odd": odd,
    }
    return counts, offenders
