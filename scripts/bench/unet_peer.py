"""MONAI's U-Net in a plain loop: unet_peer.py MANIFEST prints its mean Dice per test patient.

The manifest lists NIfTI volumes of one slice size, with `subject`, `sequence`, `mask` and `split`.
"""

import sys
from typing import Any

import nibabel
import numpy as np
import pandas as pd
import torch
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from scipy import ndimage
from torch import Tensor

STEPS, BATCH_SIZE, PEAK_RATE = 1200, 16, 3e-3


def read(path: str) -> Tensor:
    image: Any = nibabel.load(path)
    return torch.from_numpy(image.get_fdata(dtype=np.float32)).movedim(2, 0)


def read_patient(scans: pd.DataFrame, sequences: list[str]) -> tuple[Tensor, Tensor]:
    """Return (slices, sequences, H, W) standardised images, and (slices, 1, H, W) masks."""
    mask = read(scans["mask"].iloc[0])[:, None] > 0
    images = torch.zeros(len(mask), len(sequences), *mask.shape[2:])
    for scan in scans.itertuples():
        values = read(scan.path)
        head = values[values > values.mean()]
        images[:, sequences.index(scan.sequence)] = (values - head.mean()) / head.std()
    return images, mask


def train(images: Tensor, masks: Tensor) -> torch.nn.Module:
    """Half of each batch has a lesion. A GPU computes in bfloat16, as is usual there."""
    network = UNet(2, images.shape[1], 1, (16, 32, 64), (2, 2), num_res_units=2).to(images.device)
    optimizer = torch.optim.AdamW(network.parameters())
    criterion = DiceCELoss(sigmoid=True, batch=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, STEPS)
    has_lesion = masks.flatten(1).any(1)
    chances = 1 / has_lesion.long().bincount()[has_lesion.long()]
    for step in range(STEPS):
        rows, mirrored = chances.multinomial(BATCH_SIZE), [2] * (step % 2)
        with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
            logits = network(images[rows].flip(mirrored))
        optimizer.zero_grad()
        criterion(logits.float(), masks[rows].flip(mirrored).float()).backward()
        optimizer.step()
        schedule.step()
    return network.eval()


@torch.inference_mode()
def dice(network: torch.nn.Module, images: Tensor, mask: Tensor) -> float:
    """Score the largest 3D region of the outline."""
    regions, _ = ndimage.label((network(images)[:, 0] > 0).cpu().numpy())
    sizes = np.bincount(regions.ravel(), minlength=2)[1:]
    found, truth = regions == sizes.argmax() + 1, mask[:, 0].numpy()
    return 2 * (found & truth).sum() / (found.sum() + truth.sum())


def main(manifest: str) -> None:
    torch.manual_seed(0)
    table, device = pd.read_csv(manifest), "cuda" if torch.cuda.is_available() else "cpu"
    sequences = sorted(set(table["sequence"]))
    parts = {
        split: [read_patient(scans, sequences) for _, scans in part.groupby("subject")]
        for split, part in table.groupby("split")
    }
    network = train(*(torch.cat(each).to(device) for each in zip(*parts["train"], strict=True)))
    print(np.mean([dice(network, images.to(device), mask) for images, mask in parts["test"]]))


if __name__ == "__main__":
    main(sys.argv[1])
