"""Writing a tumour mask and an overlay for every slice."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from slicewise.runs.targets import check_targets
from slicewise_core.data.options import View
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.threads import map_ahead
from slicewise_core.files import atomic_path, write_csv
from slicewise_core.ops.morphology import erode
from slicewise_core.segmentation.solidity import SoliditySegmenter, dice

OVERLAYS = "overlays"
TABLE = "segmentation.csv"

_FOUND_COLOUR, _GIVEN_COLOUR = (255, 96, 0), (0, 170, 255)
# Digits alone are no suffix: DICOM files are often named by a dotted number.
_SUFFIX = re.compile(r"(?<=[^/])\.[a-z][a-z0-9]{0,4}(\.gz)?$", re.IGNORECASE)


def segment(
    slices: SliceSet,
    out: Path,
    *,
    segmenter: SoliditySegmenter | None = None,
    device: torch.device | str,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write each slice's mask to `out`, its overlay to `out/overlays`, and a table of them.

    Args:
        slices: The slices, of one sequence.
        out: The folder to write to.
        segmenter: Its settings; by default the usual ones.
        device: Where to compute.
        overwrite: Replace earlier files.

    Returns:
        `slices`; `empty`, the number in which nothing was found; `scored`, the number that came
        with a mask; `dice`, the mean over those, or `None`; and `table`, the table's path.
    """
    segmenter = segmenter or SoliditySegmenter()
    names = mask_names(slices.table)
    overlays_named = (f"{OVERLAYS}/{name}" for name in names)
    check_targets(out, [TABLE, *names, *overlays_named], slices.files_read(), overwrite)
    areas, scores = np.zeros(len(slices), int), np.full(len(slices), np.nan)

    for rows, pixels, given in slices.batches(View(size=None, masks=True)):
        images = torch.from_numpy(pixels).to(device)
        found = segmenter(images)
        areas[rows] = found.sum((1, 2, 3)).cpu().numpy()
        overlays = images.expand(-1, 3, -1, -1)
        if given is not None:
            truth = torch.from_numpy(given).to(device)
            scores[rows] = dice(found, truth).cpu().numpy()
            overlays = _outlined(overlays, truth, _GIVEN_COLOUR)
        overlays = _outlined(overlays, found, _FOUND_COLOUR).permute(0, 2, 3, 1)
        _write_images([out / names[row] for row in rows], found[:, 0].byte() * 255)
        _write_images([out / OVERLAYS / names[row] for row in rows], overlays)

    scored = ~np.isnan(scores)
    table = slices.table[["path", "slice"]].assign(mask=names, area=areas)
    write_csv(out / TABLE, table.assign(dice=scores.round(4)) if scored.any() else table)
    return {
        "slices": len(slices),
        "empty": int((areas == 0).sum()),
        "scored": int(scored.sum()),
        "dice": float(scores[scored].mean()) if scored.any() else None,
        "table": str(out / TABLE),
    }


def mask_names(table: pd.DataFrame) -> list[str]:
    """A relative name for each row's mask. No mask or overlay shares it, in any letter case."""
    stems = [
        _stem(path) + (f"_{index:03d}" if is_volume else "")
        for path, index, is_volume in table[["path", "slice", "is_volume"]].itertuples(index=False)
    ]
    natural = {stem.casefold() for stem in stems}
    taken: set[str] = set()
    clashes: Counter[str] = Counter()
    names = []
    for stem in stems:
        name = stem
        while not taken.isdisjoint(
            claims := {name.casefold(), f"{OVERLAYS}/{name}".casefold()}
        ) or (name != stem and name.casefold() in natural):
            clashes[stem] += 1
            name = f"{stem}-{clashes[stem] + 1}"
        taken |= claims
        names.append(f"{name}.png")
    return names


def _stem(path: str) -> str:
    """The path without its suffix, and without the root, drive or `..` that would lead out."""
    parts = PurePosixPath(re.sub(r"^[A-Za-z]:", "", path).replace("\\", "/")).parts
    return _SUFFIX.sub("", "/".join(part for part in parts if part.strip("./"))) or "slice"


def _outlined(images: Tensor, masks: Tensor, colour: Sequence[int]) -> Tensor:
    thickness = max(1, min(masks.shape[2:]) // 256)
    return images.new_tensor(colour).view(3, 1, 1).where(masks & ~erode(masks, thickness), images)


def _write_images(targets: list[Path], images: Tensor) -> None:
    def write(job: tuple[Path, np.ndarray]) -> None:
        with atomic_path(job[0]) as partial:
            Image.fromarray(job[1]).save(partial, compress_level=1)

    list(map_ahead(write, zip(targets, images.contiguous().cpu().numpy(), strict=True)))
