"""The recipe that learns masks."""

from lightning_modules.unet.module import UNet
from lightning_modules.unet.stage import MaskTuning

__all__ = ["MaskTuning", "UNet"]
