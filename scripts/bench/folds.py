"""Testing on one fold of a manifest, with whole commands."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd


def read_manifest(manifest: Path) -> pd.DataFrame:
    """Return the rows, with absolute paths."""
    table = pd.read_csv(manifest, dtype={"subject": str})
    for column in table.columns.intersection(["path", "mask"]):
        table[column] = [(manifest.parent / name).resolve() for name in table[column]]
    return table


def write_split(table: pd.DataFrame, fold: int, folder: Path) -> Path:
    """Write a manifest whose test part is one fold."""
    split = np.where(table["fold"] == fold, "test", "train")
    table.drop(columns="fold").assign(split=split).to_csv(folder / "split.csv", index=False)
    return folder / "split.csv"


@contextmanager
def fitted(manifest: Path, *options: str) -> Iterator[Path]:
    """Run `slicewise fit` with an empty cache, and give its run folder."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "slicewise", "fit", *options]
        command += ["--data.source", str(manifest), "--out", f"{folder}/run"]
        subprocess.run(command, env=os.environ | {"SLICEWISE_CACHE": f"{folder}/cache"}, check=True)
        yield Path(folder, "run")
