"""The radiomic features of slices and of volumes, beside those of other libraries."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from bench.timing import CORES, Contest, Entrant
from slicewise_core.data.options import ReadOptions
from slicewise_core.data.slices import SliceSet
from slicewise_core.devices import pixels_per_batch
from slicewise_core.features.radiomics import Radiomics, Radiomics3D
from slicewise_core.ops.head import head_mask

# A slice or a volume, its mask, and its spacing.
Case = tuple[np.ndarray, np.ndarray, np.ndarray]

# By the number of dimensions.
EXTRACTORS = {2: Radiomics(raw=True, millimetres=True), 3: Radiomics3D(raw=True)}
SCRIPT = str(Path(__file__).with_name("radiomics_peers.py"))
# Each peer's package, the dimensions that it takes, and the devices that it runs on.
PEERS = {
    "PyRadiomics": ("radiomics", (2, 3), ("cpu",)),
    "flash-radiomics": ("flash_radiomics", (2, 3), ("cpu", "cuda")),
    "Pictologics": ("pictologics", (3,), ("cpu",)),
    "fastrad": ("fastrad", (3,), ("cpu", "cuda")),
}


def read_cases(source: Path, dims: int, most: int) -> list[Case]:
    """Up to `most` scans, spread evenly over a source. A study of volumes gives one."""
    options, view = ReadOptions(volumes=dims == 3), EXTRACTORS[dims].view
    slices = SliceSet.open(source, options=options, labelled=False).channel()
    slices = slices.subset(np.unique(np.arange(most) * len(slices) // most))
    spacing = np.nan_to_num(slices.spacing(view), nan=1)
    return [
        (pixels, mask, spacing[row])
        for batch in slices.batches(view)
        if batch.masks is not None
        for row, pixels, mask in zip(batch.rows, batch.pixels[:, 0], batch.masks[:, 0], strict=True)
        if mask.any() and np.ptp(mask.nonzero(), axis=1).all()  # PyRadiomics refuses thin ones.
    ]


def with_head_mask(case: Case) -> Case:
    scaled = torch.from_numpy(case[0] / case[0].max() * 255)
    return case[0], head_mask(scaled[None, None])[0, 0].numpy(), case[2]


@cache
def python_with(name: str, others: tuple[str, ...]) -> str | None:
    """The first Python that has a peer: one of `others`, or else this one."""
    probe = f"import importlib.util as u; raise SystemExit(not u.find_spec({PEERS[name][0]!r}))"
    for python in (*others, sys.executable):
        if not subprocess.run([python, "-c", probe]).returncode:
            return python
    print(f"{name} is not installed, so its rows are left out.", file=sys.stderr)
    return None


def write_spec(name: str, dims: int, device: str, folder: Path) -> str:
    spec = folder / f"{name}-{device}.json"
    spec.write_text(json.dumps([PEERS[name][0], EXTRACTORS[dims].feature_names, device]))
    return str(spec)


@contextmanager
def serving(name: str, python: str, dims: int, device: str, store: Path) -> Iterator[Entrant]:
    """A peer that waits, with a process on each core, to measure the first cases in `store`."""
    out = store.with_name("values.npy")
    spec = write_spec(name, dims, device, store.parent)
    line = [python, SCRIPT, "serve", spec, str(store), str(out)]
    settings = os.environ | {"PEER_CORES": str(CORES), "PICTOLOGICS_NUM_THREADS": "1"}
    pipe = subprocess.PIPE
    with subprocess.Popen(line, stdin=pipe, stdout=pipe, env=settings, text=True) as peer:

        def run(cases: Sequence[Case]) -> np.ndarray:
            assert peer.stdin and peer.stdout
            print(len(cases), file=peer.stdin, flush=True)
            if "done\n" not in iter(peer.stdout.readline, ""):
                raise SystemExit(f"{name} has failed.")
            return np.load(out)

        # The others define many features differently, so they are only timed.
        title = name + " on CUDA" * (device == "cuda")
        yield Entrant(title, run, in_workers=True, checked=name == "PyRadiomics", pid=peer.pid)


def run_slicewise(device: torch.device, cases: Sequence[Case]) -> np.ndarray:
    extractor = EXTRACTORS[cases[0][0].ndim]
    features = np.empty((len(cases), len(extractor.feature_names)))
    budget = pixels_per_batch(device, extractor.bytes_per_pixel)
    for shape in {case[0].shape for case in cases}:
        alike = [row for row, case in enumerate(cases) if case[0].shape == shape]
        step = max(budget // math.prod(shape), 1)
        for rows in (alike[start : start + step] for start in range(0, len(alike), step)):
            pixels, masks, spacing = (
                torch.from_numpy(np.stack([cases[row][part] for row in rows])).to(device)
                for part in range(3)
            )
            features[rows] = extractor(pixels[:, None], masks[:, None], spacing).cpu().numpy()
    return features


def contests(
    kind: str, source: Path, count: int, device: torch.device, folder: Path, pythons: Sequence[str]
) -> Iterator[Contest]:
    """Time `count` regions of a kind: `tumour`, `whole-head` or `3D`."""
    dims = 3 if kind == "3D" else 2
    cases = read_cases(source, dims, count)
    cases = list(map(with_head_mask, cases)) if kind == "whole-head" else cases
    np.savez(store := folder / "cases.npz", *(part for case in cases for part in case))
    with ExitStack() as stack:
        peers = [
            stack.enter_context(serving(name, python, dims, place, store))
            for name, (_, takes, places) in PEERS.items()
            if dims in takes and (python := python_with(name, tuple(pythons)))
            for place in places
            if place in ("cpu", device.type)
        ]
        ours, size = Entrant("Slicewise", partial(run_slicewise, device)), cases[0][0].shape[-2]
        if peers:
            yield Contest(
                f"Radiomics, {kind}",
                size,
                cases,
                device,
                ours,
                peers,
                rtol=1e-4,
                atol=1e-10,
                warm_up=max(len(cases) // 8, 2 * CORES),
            )
