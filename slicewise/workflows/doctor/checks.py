"""Running every op and a short fit of every recipe on a device, against the CPU."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from lightning_modules import UNet
from slicewise.runs.config import load_config, shipped
from slicewise.runs.job import Job
from slicewise.runs.model import Model
from slicewise.workflows.doctor.ops import OPS
from slicewise_core.data.phantoms import CLASSES, draw_subject, write_phantoms
from slicewise_core.data.source_options import SourceOptions

_CAP = "SLICEWISE_CACHE_GB"
# Differences as a share of the largest value. Networks may compute in bfloat16 on one side only.
_OP_TOLERANCE, _RECIPE_TOLERANCE = 1e-3, 0.1


class Check(NamedTuple):
    """One op or recipe: how far the device was from the CPU, and what went wrong, if anything."""

    name: str
    difference: float | None
    fault: str


def check_device(device: torch.device) -> Iterator[Check]:
    """Yield the outcome of each op, then of each shipped recipe, on synthetic phantoms.

    A recipe is fitted on the device for one epoch a stage, from random weights so that nothing is
    downloaded. It then predicts there and on the CPU.

    Args:
        device: The device to check.
    """
    rng = np.random.default_rng(1)
    slices = np.stack([draw_subject(label, 1, 64, rng) for label in CLASSES])
    for name, op in OPS.items():
        yield _check(
            name, partial(_op_outputs, op, torch.from_numpy(slices), device), _OP_TOLERANCE
        )
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # Cached features would spare the device the very work that is being checked.
        stack.callback(os.environ.update, {_CAP: os.environ.get(_CAP, "")})
        os.environ[_CAP] = "0"
        logging.disable(logging.WARNING)  # Advice on so small a set is of no use here.
        stack.callback(logging.disable, logging.NOTSET)
        heads = [draw_subject(label, 2, 64, rng) for label in CLASSES]
        sources = {
            whole: write_phantoms(folder / str(whole), subjects=6, slices=2, size=64, volumes=whole)
            for whole in (False, True)
        }
        for name in shipped():
            if "model" in (config := load_config(name)):
                whole = SourceOptions.from_section(config["data"]).read.volumes
                scans = heads if whole else list(slices[:, 0])
                outputs = partial(_recipe_outputs, name, sources[whole], scans, device)
                yield _check(f"recipe {name}", outputs, _RECIPE_TOLERANCE)


def _check(name: str, outputs: Callable[[], list[Tensor]], tolerance: float) -> Check:
    try:
        on_device, on_cpu = outputs()
        difference = float((on_device - on_cpu).abs().max() / on_cpu.abs().max().clamp(min=1e-9))
    except Exception as error:  # Finding whatever fails is this command's job.
        return Check(name, None, f"{type(error).__name__}: {str(error).strip()}".splitlines()[0])
    return Check(name, difference, "" if difference <= tolerance else "differs from the CPU")


def _op_outputs(op: Callable[[Tensor], Any], slices: Tensor, device: torch.device) -> list[Tensor]:
    return [_flat(op(slices.to(place))) for place in (device, "cpu")]


def _flat(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output.cpu().double().flatten()
    return torch.cat([_flat(each) for each in output])


def _recipe_outputs(
    name: str, source: Path, slices: list[np.ndarray], device: torch.device
) -> list[Tensor]:
    trainer = {"accelerator": device.type, "max_epochs": 1, "enable_progress_bar": False}
    trainer["devices"] = 1 if device.index is None else [device.index]
    job = Job(load_config([with_random_weights(load_config(name)), {"trainer": trainer}], source))
    recipe: Any = job.new_model()
    places = device, torch.device("cpu")
    if isinstance(recipe, UNet):
        recipe.tuning = replace(recipe.tuning, slices_per_epoch=32)
        add_masks(source)
        job.trainers.fit(recipe, job.data, source.parent)
        depth = recipe.segmenter.architecture.depth
        pixels = torch.from_numpy(np.stack(slices))[:, None].repeat(1, depth, 1, 1)
        return [recipe.to(place)(pixels.to(place)).detach().cpu() for place in places]
    job.trainers.fit(recipe, job.data, source.parent)
    tables = (Model(recipe, place).predict(slices) for place in places)
    return [torch.tensor(table.filter(like="p_").to_numpy()) for table in tables]


def add_masks(manifest: Path) -> None:
    """Give each phantom a mask of what is bright in it."""
    table = pd.read_csv(manifest)
    table["mask"] = table["path"].str.replace(".png", "_mask.png")
    for path, mask in zip(table["path"], table["mask"], strict=True):
        with Image.open(manifest.parent / path) as image:
            Image.fromarray(np.asarray(image) > 190).save(manifest.parent / mask)
    table.to_csv(manifest, index=False)


def with_random_weights(spec: Any) -> Any:
    if isinstance(spec, dict):
        if spec.get("class_path", "").endswith(".Backbone"):
            spec["init_args"]["weights"] = "random"
        if spec.get("class_path", "").endswith(".UNet"):
            spec["init_args"]["network"]["weights"] = "random"
        for item in spec.values():
            with_random_weights(item)
    return spec
