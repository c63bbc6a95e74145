"""Recipes as LightningModules: an extractor plus a head."""

from lightning_modules.ensemble import FoldEnsemble
from lightning_modules.estimator import EstimatorHead
from lightning_modules.fesae import FESAE
from lightning_modules.finetune import FineTune
from lightning_modules.network import Tuning
from lightning_modules.recipe import Recipe
from lightning_modules.stack import Stack
from lightning_modules.unet import MaskTuning, UNet

__all__ = [
    "FESAE",
    "EstimatorHead",
    "FineTune",
    "FoldEnsemble",
    "MaskTuning",
    "Recipe",
    "Stack",
    "Tuning",
    "UNet",
]
