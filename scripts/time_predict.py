"""CPU seconds of `predict` on one NIfTI volume: time_predict.py MODEL.ckpt MODEL.onnx VOLUME

Each command runs in a new process with an empty cache, in turns, and its least time counts. The
peer has the network of `finetune`, with its mirror average, and weights that were not trained.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import timm
import torch

PEER = """
import sys, nibabel, timm, torch

model = timm.create_model("resnet18", num_classes=2).eval()
model.load_state_dict(torch.load(sys.argv[1]))
volume = torch.from_numpy(nibabel.load(sys.argv[2]).get_fdata(dtype="float32")).movedim(2, 0)
images = torch.nn.functional.interpolate(volume[:, None] / volume.max(), 224, mode="bilinear")
images = images.expand(-1, 3, -1, -1)
with torch.inference_mode():
    print(((model(images) + model(images.flip(-1))) / 2).softmax(1).mean(0))
"""


def cpu_seconds(arguments: list[str]) -> float:
    with tempfile.TemporaryDirectory() as cache:
        settings, before = os.environ | {"SLICEWISE_CACHE": cache}, os.times()
        subprocess.run([sys.executable, *arguments], env=settings, check=True, capture_output=True)
        after = os.times()
    return (after.children_user + after.children_system) - (
        before.children_user + before.children_system
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkpoint", "exported", "volume"):
        parser.add_argument(name)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        weights = str(Path(folder, "peer.pt"))
        torch.save(timm.create_model("resnet18", num_classes=2).state_dict(), weights)
        predict = ["-m", "slicewise", "predict", "--data.source", given.volume, "--overwrite"]
        predict += ["--out", str(Path(folder, "out.csv")), "--ckpt_path"]
        commands = {
            "import torch": ["-c", "import torch"],
            "import lightning": ["-c", "import lightning"],
            "A timm script": ["-c", PEER, weights, given.volume],
            "predict, checkpoint": [*predict, given.checkpoint],
            "predict, ONNX": [*predict, given.exported],
        }
        rounds = [list(map(cpu_seconds, commands.values())) for _ in range(given.repeats)]
    for name, seconds in zip(commands, zip(*rounds, strict=True), strict=True):
        print(f"{name:<22}{min(seconds):.2f} s")


if __name__ == "__main__":
    main()
