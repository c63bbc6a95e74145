"""Audit a labelled set, and write the result to a folder."""

from pathlib import Path
from typing import Any

import torch

from slicewise.runs.targets import check_targets
from slicewise_core.audit.audit import full_audit, training_manifest
from slicewise_core.data.slices import SliceSet
from slicewise_core.files import write_csv, write_json, write_text
from slicewise_core.report.audit import audit_page
from slicewise_core.splitting.groups import assign_groups


def audit(
    slices: SliceSet, out: Path, *, device: torch.device, seed: int = 0, overwrite: bool = False
) -> dict[str, Any]:
    """Audit labelled slices, and return the content of `audit.json`.

    Args:
        slices: The slices.
        out: The folder for `audit.json`, `report.html` and `manifest.csv`.
        device: Where images are compared.
        seed: Seeds the quick models' splits.
        overwrite: Replace the files of an earlier audit.
    """
    check_targets(
        out, ("audit.json", "report.html", "manifest.csv"), slices.files_read(), overwrite
    )
    grouping = assign_groups(slices, device)
    result = full_audit(slices, grouping, device=device, seed=seed)
    manifest = training_manifest(slices, grouping)
    page = audit_page(result, slices, grouping, keeps_split="split" in manifest)
    write_csv(out / "manifest.csv", manifest)
    write_json(out / "audit.json", result)
    write_text(out / "report.html", page)
    return result
