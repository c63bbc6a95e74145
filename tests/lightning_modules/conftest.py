import logging

import pytest
import torch
from lightning.pytorch import Trainer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from datamodules import SliceDataModule
from lightning_modules import FESAE, EstimatorHead, FineTune, Stack, Tuning
from slicewise_core.features.fesae import FESAEFeatures
from slicewise_core.features.network import SmallCNN

TUNING = Tuning(epochs=4, learning_rate=3e-3, batch_size=8)


def make_recipe(name):
    linear = [StandardScaler(), LogisticRegression()]
    match name:
        case "fesae":
            epochs = {"pretrain_epochs": 5, "softmax_epochs": 3, "finetune_epochs": 6}
            return FESAE(FESAEFeatures(), (32, 16), batch_size=16, **epochs)
        case "network":
            return FineTune(SmallCNN(32, (8, 16)), TUNING)
        case "linear":
            return EstimatorHead(FESAEFeatures(), linear)
        case "network-linear":
            return EstimatorHead(SmallCNN(32, (8, 16)), linear, tuning=TUNING)
    return Stack({member: make_recipe(member) for member in ("linear", "network", "fesae")})


@pytest.fixture
def make():
    """Makes a small recipe by name, from the seed that `slicewise fit` would use."""

    def make(name):
        torch.manual_seed(0)
        return make_recipe(name)

    return make


@pytest.fixture(params=["fesae", "network", "linear", "network-linear", "stack"])
def name(request):
    return request.param


@pytest.fixture
def data(phantoms):
    return SliceDataModule(phantoms, val_fraction=0.25)


@pytest.fixture
def trainer(tmp_path, caplog):
    """Makes a Trainer at Lightning's defaults, but quiet, on one device and in a scratch folder."""
    caplog.set_level(logging.WARNING, "lightning.pytorch")
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "devices": 1}
    return lambda **options: Trainer(**quiet | {"default_root_dir": tmp_path} | options)
