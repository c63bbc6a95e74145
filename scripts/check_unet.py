"""Time `fit --config unet` to the Dice of MONAI's U-Net, on one fold of a manifest of volumes.

It fits for more and more epochs, until it has that Dice. Times are of whole commands.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import folds

PEER = Path(__file__).parent / "bench" / "unet_peer.py"
EPOCHS = (1, 2, 3, 5, 8, 15, 30)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--fold", type=int, default=0)
    given = parser.parse_args()

    lines = ["| Model | Mean Dice | Seconds |", "|---|--:|--:|"]
    with tempfile.TemporaryDirectory() as folder:
        manifest = folds.write_split(folds.read_manifest(given.manifest), given.fold, Path(folder))
        started = time.perf_counter()
        wanted = float(subprocess.check_output([sys.executable, PEER, manifest]))
        lines.append(f"| MONAI's U-Net | {wanted:.3f} | {time.perf_counter() - started:.0f} |")
        for epochs in EPOCHS:
            started = time.perf_counter()
            with folds.fitted(manifest, "--config=unet", f"--model.tuning.epochs={epochs}") as run:
                dice = json.loads((run / "metrics.json").read_bytes())["dice"]
            seconds = time.perf_counter() - started
            lines.append(f"| `unet`, epochs: {epochs} | {dice:.3f} | {seconds:.0f} |")
            if dice >= wanted:
                break
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
