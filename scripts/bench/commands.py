"""Whole commands, from files to a table, each in a new process with an empty cache."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from bench import regions
from bench.calls import EXTRACTORS
from bench.timing import CORES, Contest, Entrant
from slicewise.workflows.features import ROW_COLUMNS

HERE = Path(__file__).parent
BACKBONE = "resnet18.a1_in1k"
RECIPES = {"fesae": "fesae", "stacking": "glcm-stacking", "radiomics": "radiomics-svm-paper"}


def distinct_files(table: pd.DataFrame, count: int, folder: Path) -> list[dict[str, str]]:
    """`count` rows. A repeat gets a trailing mark, which decoders ignore but a cache does not."""
    rows = (
        table.iloc[np.arange(count) % len(table)]
        .rename(columns={"file": "path"})
        .to_dict("records")
    )
    for number in range(len(table), count):
        original = Path(rows[number]["path"])
        repeat = folder / f"{number}{original.suffix}"
        repeat.write_bytes(original.read_bytes() + str(number).encode())
        rows[number]["path"] = str(repeat)
    return rows


def run(command: list[str], threads: int, rows: Sequence[dict[str, str]]) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        manifest, out = Path(folder, "files.csv"), Path(folder, "out.parquet")
        pd.DataFrame(rows).to_csv(manifest, index=False)
        settings = {
            "SLICEWISE_CACHE": folder,
            "PEER_CORES": str(CORES),
            "OMP_NUM_THREADS": str(threads),
        }
        line = [each.format(manifest=manifest, out=out) for each in command]
        done = subprocess.run(line, env=os.environ | settings, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{' '.join(line)}\n{done.stderr}")
        return pd.read_parquet(out).drop(columns=list(ROW_COLUMNS), errors="ignore").to_numpy()


def contests(
    work: str,
    table: pd.DataFrame,
    count: int,
    device: torch.device,
    folder: Path,
    pythons: Sequence[str],
) -> Iterator[Contest]:
    """Time one of `RECIPES`, or `embeddings`, on the files of a table of slices."""
    ours = [sys.executable, "-m", "slicewise", "features", f"--device={device}"]
    ours += ["--data.source={manifest}", "--out={out}", f"--config={RECIPES.get(work, 'finetune')}"]
    title, files = f"`features --config {RECIPES.get(work)}`", ["{manifest}", "{out}"]
    threads, tolerance, agreement = 1, 1e-3, 0.999
    if work == "embeddings":
        title, name = "CNN embeddings", "timm, float32"
        ours += [f"--model.extractor.name={BACKBONE}", "--model.extractor.size=224"]
        ours += [f"--model.extractor.{name}=false" for name in ("trainable", "crop", "mirror")]
        line = [sys.executable, str(HERE / "timm_peer.py"), *files, BACKBONE, str(device)]
        threads, tolerance, agreement = CORES, 0.05, 0.98  # Ours may be in bfloat16.
    elif work == "radiomics":
        if not (python := regions.python_with(name := "PyRadiomics", tuple(pythons))):
            return
        ours.append("--model.extractor.raw=true")
        line = [python, regions.SCRIPT, "files", regions.write_spec(name, 2, "cpu", folder), *files]
    else:
        name, line = EXTRACTORS[work][-1], [sys.executable, str(HERE / "peers.py"), work, *files]
    cases = distinct_files(
        table[["file", "mask"] if work == "radiomics" else ["file"]], count, folder
    )
    entrant = Entrant("Slicewise", partial(run, ours, CORES), in_workers=True)
    peer = Entrant(name, partial(run, line, threads), in_workers=True)
    yield Contest(title, "files", cases, device, entrant, [peer], tolerance, tolerance, agreement)
