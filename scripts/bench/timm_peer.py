"""Embeddings the usual way: timm_peer.py LIST_OF_FILES OUT.parquet MODEL DEVICE"""

import os
import sys

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets.folder import default_loader

TRANSFORM = transforms.Compose(
    [
        transforms.Resize((224, 224)),
        transforms.Grayscale(3),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
)


class Files(Dataset):
    """ImageFolder's loader and transforms, over a list of files."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        image: Image.Image = default_loader(self.paths[index]).convert("L")
        return TRANSFORM(ImageOps.autocontrast(image, cutoff=0.1))


if __name__ == "__main__":
    manifest, out, name, device = sys.argv[1:]
    paths = pd.read_csv(manifest)["path"].tolist()
    model = timm.create_model(name, pretrained=True, num_classes=0).to(device).eval()
    workers = int(os.environ["PEER_CORES"])
    loader = DataLoader(Files(paths), 64, num_workers=workers, pin_memory=device == "cuda")
    with torch.inference_mode():
        rows = np.concatenate([model(batch.to(device)).cpu().numpy() for batch in loader])
    pd.DataFrame(rows).rename(columns=str).assign(path=paths).to_parquet(out)
