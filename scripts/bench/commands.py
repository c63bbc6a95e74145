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

from bench.timing import CORES, Contest, Entrant, devices
from slicewise.workflows.features import ROW_COLUMNS

HERE = Path(__file__).parent
BACKBONE = "resnet18.a1_in1k"


def distinct_files(files: Sequence[str], count: int, folder: Path) -> list[str]:
    """`count` files. A repeat gets a trailing mark, which decoders ignore but a cache does not."""
    chosen = list(files[:count])
    for number in range(len(chosen), count):
        original = Path(files[number % len(files)])
        repeat = folder / f"{number}{original.suffix}"
        repeat.write_bytes(original.read_bytes() + str(number).encode())
        chosen.append(str(repeat))
    return chosen


def run(command: list[str], threads: int, files: Sequence[str]) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        manifest, out = Path(folder, "files.csv"), Path(folder, "out.parquet")
        pd.DataFrame({"path": files}).to_csv(manifest, index=False)
        settings = {
            "SLICEWISE_CACHE": folder,
            "PEER_CORES": str(CORES),
            "OMP_NUM_THREADS": str(threads),
        }
        line = [each.format(manifest=manifest, out=out) for each in command]
        subprocess.run(
            [sys.executable, *line],
            env=os.environ | settings,
            check=True,
            stdout=subprocess.DEVNULL,
        )
        return pd.read_parquet(out).drop(columns=list(ROW_COLUMNS), errors="ignore").to_numpy()


def contests(work: str, files: Sequence[str], counts: list[int], folder: Path) -> Iterator[Contest]:
    for device in devices():
        ours = [
            "-m",
            "slicewise",
            "features",
            "--data.source={manifest}",
            "--out={out}",
            f"--device={device}",
        ]
        if work == "command":
            title, ours = "`slicewise features`", [*ours, "--config=fesae"]
            script = partial(run, [str(HERE / "peers.py"), "{manifest}", "{out}"], 1)
            peer, tolerance = (
                Entrant("a script on those peers", script, in_workers=True),
                {"least_agreement": 0.999},
            )
        else:
            title = "CNN embeddings"
            ours += ["--config=finetune", f"--model.extractor.name={BACKBONE}"]
            ours += [f"--model.extractor.{name}=false" for name in ("trainable", "crop", "mirror")]
            line = [str(HERE / "timm_peer.py"), "{manifest}", "{out}", BACKBONE, str(device)]
            peer = Entrant("timm, float32", partial(run, line, CORES), in_workers=True)
            # Ours may be in bfloat16.
            tolerance = {"rtol": 0.05, "atol": 0.05, "least_agreement": 0.98}
        entrant = Entrant("Slicewise", partial(run, ours, CORES), in_workers=True)
        for count in counts:
            cases = distinct_files(files, count, folder)
            yield Contest(title, "files", cases, device, entrant, [peer], **tolerance)  # type: ignore[arg-type]
