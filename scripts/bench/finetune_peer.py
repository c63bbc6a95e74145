"""A fine-tune the usual way: timm's ResNet-18 at 224², in a plain loop."""

from collections.abc import Sequence

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import v2

EPOCHS, BATCH_SIZE, PEAK_RATE = 8, 32, 2e-3
_READ = v2.Compose([v2.Grayscale(), v2.Resize((224, 224)), v2.PILToTensor()])
_MOVE = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomAffine(10, (0.05, 0.05), (0.9, 1.1))])
_SCALE = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)


def read(files: Sequence[str]) -> Tensor:
    """Decode every file once, to (N, 1, 224, 224) bytes."""
    return torch.stack([_READ(Image.open(file)) for file in files])


class PlainFineTune:
    """Classifies (N, 1 or 3, 224, 224) bytes.

    Args:
        classes: How many there are.
        device: Where it trains.
        halved: Compute in bfloat16, with the channels last.
    """

    def __init__(self, classes: int, device: torch.device, halved: bool) -> None:
        self.device, self.halved = device, halved
        self.network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)
        layout = torch.channels_last if halved else torch.contiguous_format
        self.network.to(device).to(memory_format=layout)

    def logits(self, images: Tensor) -> Tensor:
        colours = images.to(self.device).expand(-1, 3, -1, -1)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.halved):
            return self.network(_SCALE(colours / 255)).float()

    def fit(self, images: Tensor, labels: Tensor) -> None:
        """Train by one-cycle AdamW."""
        batches = -(-len(images) // BATCH_SIZE)
        optimizer = torch.optim.AdamW(self.network.train().parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, EPOCHS * batches)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(images)).tensor_split(batches):
                scores = self.logits(torch.stack([_MOVE(each) for each in images[rows]]))
                optimizer.zero_grad()
                nn.functional.cross_entropy(scores, labels[rows].to(self.device)).backward()
                optimizer.step()
                schedule.step()

    @torch.inference_mode()
    def predict(self, images: Tensor) -> Tensor:
        self.network.eval()
        return torch.cat([self.logits(each).argmax(1).cpu() for each in images.split(BATCH_SIZE)])
