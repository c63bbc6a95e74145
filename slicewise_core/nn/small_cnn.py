"""The small convolutional network of the XG-Ada-RF paper."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn


def small_cnn(channels: Sequence[int], dropout: float) -> nn.Sequential:
    """Blocks of convolution and max-pooling that halve a grey image's side, then dropout."""
    blocks = [
        nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            # Pooling first leaves a quarter of the values to normalise.
            nn.MaxPool2d(2),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
        )
        for inputs, outputs in pairwise([1, *channels])
    ]
    return nn.Sequential(*blocks, nn.Dropout(dropout))
