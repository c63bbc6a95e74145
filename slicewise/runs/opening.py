"""What a command says before it starts work."""

import logging

import torch

from slicewise_core.data.slices import SliceSet
from slicewise_core.devices import describe_device

logger = logging.getLogger(__name__)


def announce(slices: SliceSet, device: torch.device, processes: int = 1) -> None:
    """Log what was understood of the scans, and the device."""
    for line in (*slices.summary(), describe_device(device, processes)):
        logger.info("%s", line)
