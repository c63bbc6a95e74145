"""FESAE's training beside the same network and epochs in plain Lightning loops."""

import logging
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from bench.timing import Contest, Entrant, devices
from slicewise.runs.config import load_config
from slicewise.runs.job import Job


class PlainStage(LightningModule):
    """One stage: `trained` learns on top of `frozen`, from reconstruction or from labels."""

    def __init__(self, frozen: nn.Module, trained: Any, fesae: Any, stage: str) -> None:
        super().__init__()
        self.frozen, self.trained, self.stage = frozen, trained, stage
        self.penalties, self.noise = fesae.penalties, fesae.input_noise
        pretraining = stage.startswith("pretrain")
        self.rate = fesae.pretrain_learning_rate if pretraining else fesae.learning_rate
        self.decay = fesae.weight_decay * (stage == "finetune")

    def training_step(self, batch: list[Tensor]) -> Tensor:
        with torch.no_grad():
            inputs = self.frozen(batch[0])
        if self.stage.startswith("pretrain"):
            loss = self.trained.loss(inputs, self.penalties)
        else:
            if self.stage == "finetune":
                inputs = inputs + self.noise * torch.randn_like(inputs)
            loss = nn.functional.cross_entropy(self.trained(inputs), batch[1], label_smoothing=0.05)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.trained.parameters(), self.rate, weight_decay=self.decay)
        epochs = self.trainer.max_epochs or 1
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)]


def _accuracy(job: Job, model: Any) -> float:
    rows = job.data.split.test
    features, labels = job.data.features(model.extractors, rows), job.data.labels[rows]
    return float((model.cpu().scores(features).argmax(1) == labels).float().mean())


def ours(job: Job, _: Any) -> float:
    model = job.new_model()
    job.trainers.fit(model, job.data, Path())
    return _accuracy(job, model)


def plain(job: Job, _: Any) -> float:
    model: Any = job.new_model()
    model.set_classes(job.data.class_names)
    features, labels, _ = job.data.training_data().train.examples(model.extractors)
    model.scale.fit(features)
    loader = DataLoader(
        TensorDataset(model.scale(features), labels), model.batch_size, shuffle=True
    )
    layers = nn.Sequential(*model.autoencoders, model.output)
    parts = [
        *((layers[:depth], layer) for depth, layer in enumerate(layers)),
        (nn.Identity(), layers),
    ]
    for (stage, epochs), (frozen, trained) in zip(model.epochs.items(), parts, strict=True):
        Trainer(
            accelerator=job.device.type,
            devices=1,
            max_epochs=epochs,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(PlainStage(frozen, trained, model, stage), loader)
    return _accuracy(job, model)


def contests(source: Path) -> Iterator[Contest]:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    for device in devices():
        settings = {
            "model.alpha": 0.7,
            "data.val_fraction": 0,
            "trainer.enable_progress_bar": False,
        }
        job = Job(load_config("fesae", source, settings | {"trainer.accelerator": device.type}))
        entrant = Entrant("Slicewise", partial(ours, job))
        peer = Entrant("plain Lightning + DataLoader", partial(plain, job))
        # They shuffle differently, so it is their held-out accuracy that must agree.
        cases = range(len(job.data.split.train))
        yield Contest("FESAE training", "features", cases, device, entrant, [peer], atol=0.05)
