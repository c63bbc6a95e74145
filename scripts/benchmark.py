"""Time Slicewise beside its peers, on the CPU and on CUDA if there is any.

    python scripts/benchmark.py SOURCE --masks MANIFEST

It prints a Markdown table, and stops if values disagree. Run it on an idle machine.
"""

import argparse
import multiprocessing
import os
import platform
import tempfile
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

WORKS = ("fesae", "ops", "stacking", "radiomics", "command", "embeddings", "training")
DISTINCT_SLICES = 1024


def contests(work: str, args: argparse.Namespace, folder: Path, pool: Executor) -> Iterator[Any]:
    # Imported here so that the peers' processes, which import this file, stay free of torch.
    from bench import calls, commands, radiomics, training

    from slicewise_core.data.slices import SliceSet

    slices = SliceSet.open(args.source, labelled=False)
    sample = np.random.default_rng(0).permutation(len(slices))
    if work == "radiomics" and args.masks:
        yield from radiomics.contests(args.masks, args.counts, pool)
    elif work == "training":
        yield from training.contests(args.source)
    elif work in ("command", "embeddings"):
        yield from commands.contests(work, list(slices.table["file"][sample]), args.counts, folder)
    elif work != "radiomics":
        for size in args.sizes:
            store = folder / f"{size}.npy"
            np.save(store, slices.pixels(sample[: min(max(args.counts), DISTINCT_SLICES)], size))
            yield from calls.contests(work, store, args.counts, pool)


def main() -> None:
    import torch
    from bench.timing import CORES, HEADER

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="labelled 8-bit images")
    parser.add_argument("--masks", type=Path, help="a manifest with masks, for radiomics")
    parser.add_argument("--work", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--counts", nargs="+", type=int, default=[1, 64, 20_000])
    parser.add_argument("--sizes", nargs="+", type=int, default=[128, 224, 512])
    parser.add_argument("--seconds", type=float, default=20, help="to spend on repeats, per row")
    args = parser.parse_args()

    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{CORES} {platform.machine()} cores, {card}, torch {torch.__version__}\n\n{HEADER}")
    torch.set_num_threads(CORES)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # For the peers' processes.
    with tempfile.TemporaryDirectory() as folder:
        for work in args.work:
            # A pool for each work, or idle workers would count in another's memory.
            with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:
                for contest in contests(work, args, Path(folder), pool):
                    print(*contest.rows(args.seconds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
