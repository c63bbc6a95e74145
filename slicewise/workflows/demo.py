"""`demo`: the whole path from scans to predictions, on synthetic phantoms."""

from pathlib import Path
from typing import Any

from slicewise.runs.run_folder import RunFolder
from slicewise.workflows.fit import fit
from slicewise.workflows.predict import predict
from slicewise_core.data.phantoms import write_phantoms
from slicewise_core.errors import SlicewiseError

SYNTHETIC = "This score is on synthetic phantoms. It says nothing about real scans."


def demo(out: str | Path, *, overwrite: bool = False) -> dict[str, Any]:
    """Draw phantoms, fit FESAE to them, predict new ones, and return the run's metrics."""
    folder = RunFolder(out, "fit", overwrite)
    folder.check()
    try:
        training = write_phantoms(folder.path / "phantoms", subjects=30)
        new = write_phantoms(folder.path / "new-phantoms", subjects=2, seed=1)
    except OSError as error:
        raise SlicewiseError(f"Cannot write {error.filename}: {error.strerror}") from error
    metrics = fit("fesae", training, out=folder.path, overwrite=overwrite, notes=[SYNTHETIC])
    checkpoint = folder.path / "model.ckpt"
    predict(checkpoint, new, out=folder.path / "new-predictions.csv", overwrite=overwrite)
    return metrics
