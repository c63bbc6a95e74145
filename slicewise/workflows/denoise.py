"""Comparing the denoisers on the user's slices, against noise that is added to them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from slicewise.runs.targets import check_targets
from slicewise_core.data.options import View
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.files import atomic_path, write_csv
from slicewise_core.ops.denoise import DENOISERS, restoration_errors

Noise = Literal["gaussian", "rician", "salt-and-pepper"]

TABLE, PLOT = "denoise.csv", "denoise.png"

_MEASURES = {"mse": "MSE", "snr": "SNR (dB)", "psnr": "PSNR (dB)"}
_UNFILTERED = "none"


def denoise(
    slices: SliceSet,
    out: Path,
    *,
    device: torch.device | str,
    seed: int = 0,
    noise: Noise = "gaussian",
    noise_levels: Sequence[float] = (0.02, 0.05, 0.1, 0.15),
    max_slices: int = 32,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Score every denoiser and setting, and write `denoise.csv` and `denoise.png` to `out`.

    Args:
        slices: They stand for the clean truth.
        out: The folder to write to.
        device: Where to filter.
        seed: Seeds the choice of slices and the noise.
        noise: The kind of noise to add.
        noise_levels: Deviations as shares of the grey range; for salt and pepper, shares of pixels.
        max_slices: The size of the random sample that is used.
        overwrite: Replace the files of an earlier comparison.

    Returns:
        `ranking`: each denoiser, and `none`, at its best setting, by falling mean PSNR, as
        `denoiser`, `setting`, `value`, `mse`, `snr` and `psnr`. `best`: the first real denoiser
        of these. Also the number of `slices` used, and the paths of the `table` and the `plot`.
    """
    if noise not in get_args(Noise):
        raise SlicewiseError(f"Unknown noise {noise!r}. Choose from {', '.join(get_args(Noise))}.")
    if not noise_levels or not all(0 < level <= 1 for level in noise_levels):
        raise SlicewiseError("Give noise_levels above 0 and up to 1, such as [0.05, 0.1].")
    if max_slices < 1:
        raise SlicewiseError(f"max_slices must be at least 1, not {max_slices}.")
    filled = np.flatnonzero(~slices.table["blank"])
    if not len(filled):
        raise SlicewiseError("Every slice is blank, so there is nothing to denoise.")
    check_targets(out, [TABLE, PLOT], slices.files_read(), overwrite)

    rng = np.random.default_rng(seed)
    sample = slices.subset(np.sort(rng.permutation(filled)[:max_slices]))
    table = _score(sample, noise, sorted(set(noise_levels)), rng, device)
    means = table.groupby(["denoiser", "setting", "value"], as_index=False)[[*_MEASURES]].mean()
    ranked = means.sort_values("psnr", ascending=False, kind="stable").drop_duplicates("denoiser")
    ranking = ranked.to_dict("records")
    best = next(row for row in ranking if row["denoiser"] != _UNFILTERED)
    write_csv(out / TABLE, table)
    _plot(table, best, out / PLOT)
    paths = {"table": str(out / TABLE), "plot": str(out / PLOT)}
    return {"best": best, "ranking": ranking, "slices": len(sample)} | paths


def add_noise(clean: np.ndarray, kind: Noise, level: float, rng: np.random.Generator) -> np.ndarray:
    """Corrupt uint8 slices. The noise is drawn on the host, so every device sees the same."""
    if kind == "salt-and-pepper":
        draw = rng.random(clean.shape, np.float32)
        return np.where(draw < level, 255 * (draw < level / 2), clean).astype(np.uint8)
    noisy = clean + 255 * level * rng.standard_normal(clean.shape, np.float32)
    if kind == "rician":
        noisy = np.hypot(noisy, 255 * level * rng.standard_normal(clean.shape, np.float32))
    return noisy.round().clip(0, 255).astype(np.uint8)


def _score(
    sample: SliceSet,
    noise: Noise,
    levels: list[float],
    rng: np.random.Generator,
    device: torch.device | str,
) -> pd.DataFrame:
    """The mean errors, a row for each noise level, denoiser and setting."""
    trials = [(_UNFILTERED, "", 0.0)] + [
        (name, denoiser.setting, value)
        for name, denoiser in DENOISERS.items()
        for value in denoiser.choices
    ]

    def restore(noisy: Tensor, name: str, value: float) -> Tensor:
        return noisy if name == _UNFILTERED else DENOISERS[name].apply(noisy, value)

    totals = torch.zeros(len(levels), len(trials), 3, dtype=torch.float64, device=device)
    for batch in sample.batches(View(size=None), 2**20):
        clean = torch.from_numpy(batch.pixels).to(device).float()
        for row, level in enumerate(levels):
            noisy = torch.from_numpy(add_noise(batch.pixels, noise, level, rng)).to(device)
            for column, (name, _, value) in enumerate(trials):
                totals[row, column] += restoration_errors(restore(noisy, name, value), clean).sum(0)
    table = pd.DataFrame(
        [(*trial, noise, level) for level in levels for trial in trials],
        columns=["denoiser", "setting", "value", "noise", "noise_level"],
    )
    table[[*_MEASURES]] = (totals / len(sample)).flatten(0, 1).cpu().numpy()
    return table


def _plot(table: pd.DataFrame, best: dict[Any, Any], target: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 8.5))
    figure.subplots_adjust(0.06, 0.07, 0.99, 0.91, wspace=0.06, hspace=0.08)
    grid = figure.subplots(len(_MEASURES), len(DENOISERS), sharex=True, sharey="row")
    unfiltered = table[table["denoiser"] == _UNFILTERED]
    for row, (measure, title) in zip(grid, _MEASURES.items(), strict=True):
        row[0].set_ylabel(title)
        for axes, name in zip(row, DENOISERS, strict=True):
            axes.plot("noise_level", measure, "k.--", data=unfiltered, label="unfiltered")
            for value, lines in table[table["denoiser"] == name].groupby("value"):
                label = f"{DENOISERS[name].setting} {value:g}"
                axes.plot("noise_level", measure, ".-", data=lines, label=label)
            axes.grid(alpha=0.3)
    for top, bottom, name in zip(grid[0], grid[-1], DENOISERS, strict=True):
        top.set_title(name)
        top.legend(fontsize="small", loc="upper left")
        bottom.set_xlabel(f"Added {table['noise'].iloc[0]} noise")
    figure.suptitle(
        f"Best: {best['denoiser']}, {best['setting']} {best['value']:g} "
        f"(mean PSNR {best['psnr']:.1f} dB)"
    )
    with atomic_path(target) as partial:
        figure.savefig(partial, dpi=110)
