"""A fine-tune the usual way: timm's ResNet-18 at 224², in a plain loop."""

from collections.abc import Iterator, Sequence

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


def new_network(classes: int, device: torch.device) -> nn.Module:
    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes).to(device)


def logits(network: nn.Module, images: Tensor) -> Tensor:
    """On a GPU in bfloat16, as is usual there."""
    device = next(network.parameters()).device
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        return network(_SCALE(images.to(device).expand(-1, 3, -1, -1) / 255)).float()


def train(network: nn.Module, images: Tensor, labels: Tensor) -> Iterator[int]:
    """Train by one-cycle AdamW, and yield each epoch as it ends."""
    batches = -(-len(images) // BATCH_SIZE)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, EPOCHS * batches)
    for epoch in range(EPOCHS):
        network.train()
        for rows in torch.randperm(len(images)).tensor_split(batches):
            scores = logits(network, torch.stack([_MOVE(each) for each in images[rows]]))
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, labels[rows].to(scores.device)).backward()
            optimizer.step()
            schedule.step()
        yield epoch


@torch.inference_mode()
def accuracy(network: nn.Module, images: Tensor, labels: Tensor) -> float:
    scores = torch.cat([logits(network.eval(), each).cpu() for each in images.split(BATCH_SIZE)])
    return float((scores.argmax(1) == labels).float().mean())
