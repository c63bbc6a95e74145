"""`demo`: the whole path from scans to predictions, on synthetic phantoms."""

from pathlib import Path
from typing import Any

import numpy as np

import slicewise
from slicewise_core.data.phantoms import draw_study, is_phantom_bids, write_bids, write_phantoms
from slicewise_core.errors import SlicewiseError

SYNTHETIC = "This score is on synthetic phantoms. It says nothing about real scans."

_PARTICIPANTS = 40


def demo(out: str | Path, *, overwrite: bool = False) -> dict[str, Any]:
    """Draw phantoms, fit FESAE to them, predict new ones, and return the run's metrics."""
    from slicewise.runs.run_folder import RunFolder

    folder = RunFolder(out, "fit", overwrite)
    folder.check()
    try:
        training = write_phantoms(folder.path / "phantoms", subjects=30)
        new = write_phantoms(folder.path / "new-phantoms", subjects=2, seed=1)
    except OSError as error:
        raise SlicewiseError(f"Cannot write {error.filename}: {error.strerror}") from error
    metrics = slicewise.fit(
        "fesae", training, out=folder.path, overwrite=overwrite, notes=[SYNTHETIC]
    )
    checkpoint = folder.path / "model.ckpt"
    slicewise.predict(checkpoint, new, out=folder.path / "new-predictions.csv", overwrite=overwrite)
    return metrics


def write_tutorial_data(out: str | Path, *, overwrite: bool = False) -> tuple[Path, Path]:
    """Write two BIDS folders of phantoms, and return them: one to learn from, and new patients.

    Of the new ones, the first has a tumour, the second has none, and the third is mere noise.

    Args:
        out: The folder for both.
        overwrite: Replace phantoms that are there.
    """
    known, new = (Path(out).expanduser() / name for name in ("study", "new-patients"))
    for folder in (each for each in (known, new) if each.exists()):
        if not is_phantom_bids(folder):
            raise SlicewiseError(f"{folder} exists, and is not of phantoms. Choose another --out.")
        if not overwrite:
            raise SlicewiseError(f"{folder} exists. Choose another --out, or add --overwrite.")
    rng = np.random.default_rng(0)
    labels = ["tumour", "control"] * (_PARTICIPANTS // 2)
    studies = {
        f"sub-{n:02d}": draw_study(each == "tumour", rng) for n, each in enumerate(labels, 1)
    }
    write_bids(known, studies, labels)
    tumour, control = draw_study(True, rng), draw_study(False, rng)
    noise = {name: rng.integers(256, size=each.shape, dtype="u1") for name, each in tumour.items()}
    write_bids(new, {"sub-101": tumour, "sub-102": control, "sub-103": noise})
    return known, new
