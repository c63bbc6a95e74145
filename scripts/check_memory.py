"""Measure the peak memory of `slicewise fit` on synthetic studies of four 240 × 240 × 155 volumes.

    python scripts/check_memory.py SCRATCH --studies 10 30 100 -- --config fesae

SCRATCH needs 72 MB for each study. It runs on Linux and macOS.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from scipy.ndimage import zoom

from slicewise_core.data.phantoms import draw_subject

SEQUENCES = ("t1", "t1ce", "t2", "flair")


def write_studies(folder: Path, count: int, side: int) -> Path:
    """Write the studies that are not there yet, and return a manifest of the first `count`."""
    rows = []
    for number in range(count):
        label, rng = ("normal", "tumour")[number % 2], np.random.default_rng(number)
        files = [folder / f"{number}_{side}_{sequence}.nii" for sequence in SEQUENCES]
        if not files[-1].exists():
            head = zoom(draw_subject(label, 31, side // 2, rng), (5, 1, 1), order=1)
            head = head.repeat(2, 1).repeat(2, 2).T.astype(np.int16)
            for contrast, file in enumerate(files):
                values = head + contrast * (head // 16) ** 2
                nibabel.save(
                    nibabel.Nifti1Image(values, np.diag([240 / side, 240 / side, 1, 1])), file
                )
        rows += [(file, label, number, name) for file, name in zip(files, SEQUENCES, strict=True)]
    manifest = folder / f"{count}.csv"
    table = pd.DataFrame(rows, columns=["path", "label", "subject", "sequence"])
    table.to_csv(manifest, index=False)
    return manifest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--studies", type=int, nargs="+", default=[10, 30, 100])
    parser.add_argument("--side", type=int, default=240, help="Of a slice; less saves disk space.")
    parser.add_argument("options", nargs="*", help="Options for `slicewise fit`, after --.")
    given = parser.parse_intermixed_args()
    given.scratch.mkdir(parents=True, exist_ok=True)
    for count in given.studies:
        source = write_studies(given.scratch.absolute(), count, given.side)
        with tempfile.TemporaryDirectory(dir=given.scratch) as work:
            command = [sys.executable, "-m", "slicewise", "fit", *given.options]
            command += [f"--data.source={source}", f"--out={work}/run"]
            environment = os.environ | {"SLICEWISE_CACHE": f"{work}/cache"}
            _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, environment), 0)
        if status:
            sys.exit("The fit failed.")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        seconds = usage.ru_utime + usage.ru_stime
        print(f"{count} studies: {peak / 1e9:.2f} GB, {seconds:.0f} s of CPU time", flush=True)


if __name__ == "__main__":
    main()
