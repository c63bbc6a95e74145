"""Time Slicewise beside its peers, on the CPU and on CUDA if there is any.

    python scripts/benchmark.py SOURCE --masks MANIFEST --volumes MANIFEST

It prints Markdown tables, and stops if values disagree. Run it on an idle machine.
"""

import argparse
import multiprocessing
import os
import platform
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

# Each work's rows, as counts of slices and their size. `--quick` takes the first.
ROWS = {
    "fesae": [(2000, 224), (1, 224), (64, 224), (20_000, 224), (2000, 128), (2000, 512)],
    "ops": [(64, 224), (1, 224), (64, 512)],
    "stacking": [(128, 224), (1, 224), (128, 512)],
    "radiomics": [(128, 0), (1, 0)],
    "whole-head": [(32, 0)],
    "volumes": [(55, 0)],
    "command": [(2000, 0), (1, 0)],
    "stacking-command": [(2000, 0)],
    "radiomics-command": [(2000, 0)],
    "embeddings": [(512, 0)],
    "training": [(0, 0)],
}
WORKS = (*ROWS, "estimates")
DISTINCT_SLICES = 1024


def rows_of(work: str, args: argparse.Namespace) -> list[tuple[int, int]]:
    usual = ROWS[work][: 1 if args.quick else None]
    (count, size), *_ = usual
    if not count or not (args.counts or args.sizes):
        return usual
    return list(product(args.counts or [count], (size and args.sizes) or [size]))


def contests(work: str, args: argparse.Namespace, folder: Path) -> Iterator[Any]:
    # Imported here so that the peers' processes, which import this file, stay free of torch.
    from bench import calls, commands, regions, timing, training

    from slicewise_core.data.slices import SliceSet

    devices = [each for each in timing.devices() if args.device in (None, each.type)]
    if work == "training":
        yield from (each for each in training.contests(args.source) if each.device in devices)
        return
    masked = work in ("radiomics", "whole-head", "radiomics-command")
    source = args.volumes if work == "volumes" else args.masks if masked else args.source
    if not source:
        return
    for (count, size), device in product(rows_of(work, args), devices):
        if kind := {"radiomics": "tumour", "whole-head": work, "volumes": "3D"}.get(work):
            yield from regions.contests(kind, source, count, device, folder, args.peer_python)
            continue
        slices = SliceSet.open(source, labelled=False)
        slices = slices.subset(np.random.default_rng(0).permutation(len(slices))[:count])
        if not size:
            name = "fesae" if work == "command" else work.removesuffix("-command")
            yield from commands.contests(
                name, slices.table, count, device, folder, args.peer_python
            )
            continue
        store = folder / f"{count}-{size}.npy"
        np.save(store, slices.pixels(range(min(len(slices), DISTINCT_SLICES)), size))
        # A pool for each row, or idle workers would count in another's memory.
        with ProcessPoolExecutor(timing.CORES, multiprocessing.get_context("spawn")) as pool:
            yield calls.contest(work, store, count, device, pool)


def lines(args: argparse.Namespace, folder: Path) -> Iterator[str]:
    import torch
    from bench import estimates
    from bench.timing import CORES, HEADER

    from slicewise_core.data.phantoms import write_phantoms

    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    clock = "CPU time" if args.cpu_time else "elapsed time"
    yield f"{CORES} {platform.machine()} cores, {card}, torch {torch.__version__}; {clock}."
    if not args.source:
        yield "The scans are synthetic phantoms."
        args.source = write_phantoms(folder / "slices", subjects=32, slices=4, size=256)
    torch.set_num_threads(CORES)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # For the peers' processes.
    if timed := [work for work in args.work if work in ROWS]:
        yield f"\n{HEADER}"
    for work in timed:
        for contest in contests(work, args, folder):
            yield from contest.rows(
                0 if args.quick and "command" in work else args.seconds, args.cpu_time
            )
    if "estimates" in args.work:
        yield from estimates.lines(args.masks, args.volumes, folder, args.recipes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("source", type=Path, nargs="?", help="labelled 8-bit images; by default, phantoms")
    add("--masks", type=Path, help="a manifest of 8-bit images with masks, for radiomics")
    add("--volumes", type=Path, help="a manifest of volumes with masks")
    add("--work", nargs="+", choices=WORKS, default=WORKS)
    add("--quick", action="store_true", help="only the first row of each work")
    add("--counts", nargs="+", type=int, help="of slices, in place of each work's own")
    add("--sizes", nargs="+", type=int, help="of slices, in place of each work's own")
    add("--recipes", nargs="+", default=[], help="those to estimate; by default all")
    add("--device", choices=("cpu", "cuda"), help="by default both, if there is a GPU")
    add("--seconds", type=float, default=6, help="to spend on repeats, per row")
    add("--cpu-time", action="store_true", help="count CPU time, on a machine that is not idle")
    add("--peer-python", nargs="+", default=[], help="other Pythons that have radiomics peers")
    add("--out", type=Path, help="also write the tables to this file")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        printed = ""
        for line in lines(args, Path(folder)):
            print(line, flush=True)
            printed += f"{line}\n"
            if args.out:
                args.out.write_text(printed, encoding="utf-8")


if __name__ == "__main__":
    main()
