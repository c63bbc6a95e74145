"""Naming the files of the masks after their scans."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

OVERLAYS = "overlays"

# Digits alone are no suffix: DICOM files are often named by a dotted number.
_SUFFIX = re.compile(r"(?<=[^/])\.[a-z][a-z0-9]{0,4}(\.gz)?$", re.IGNORECASE)


def mask_names(table: pd.DataFrame) -> list[str]:
    """A relative name for each row's mask. No mask or overlay shares it, in any letter case."""
    stems = [
        _stem(path) + (f"_{index:03d}" if is_volume else "")
        for path, index, is_volume in table[["path", "slice", "is_volume"]].itertuples(index=False)
    ]
    return [f"{name}.png" for name in _apart(stems)]


def volume_names(table: pd.DataFrame, volumes: Sequence[np.ndarray]) -> list[str]:
    """The same for each volume, given its rows. A series of files is named after its folder."""
    stems = []
    for rows in volumes:
        files = {_stem(path) for path in table["path"].iloc[rows]}
        stems.append(posixpath.commonpath(list(files)) or "volume")
    return [f"{name}_mask.nii.gz" for name in _apart(stems)]


def _apart(stems: list[str]) -> list[str]:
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
        names.append(name)
    return names


def _stem(path: str) -> str:
    """The path without its suffix, and without the root, drive or `..` that would lead out."""
    parts = PurePosixPath(re.sub(r"^[A-Za-z]:", "", path).replace("\\", "/")).parts
    return _SUFFIX.sub("", "/".join(part for part in parts if part.strip("./"))) or "slice"
