"""What the commands that use a checkpoint start from."""

from collections.abc import Sequence
from pathlib import Path

from lightning_modules.staged import Staged
from slicewise.runs.config import Config, load_config
from slicewise.runs.exported import is_exported
from slicewise.runs.job import Job
from slicewise.runs.model import Model, load
from slicewise_core.data.source_options import SourceOptions
from slicewise_core.errors import SlicewiseError
from slicewise_core.specs import describe


def open_checkpoint(
    checkpoint: str | Path, config: Config, trust: Sequence[str]
) -> tuple[Model, Job]:
    """Return the model, and a job that reads files as the model does unless told otherwise.

    Args:
        checkpoint: The model's file.
        config: The user's settings.
        trust: Class paths of the user's own that the checkpoint may use.
    """
    if is_exported(checkpoint):
        raise SlicewiseError(
            f"Only `predict` takes an ONNX file. Give the checkpoint, not {checkpoint}."
        )
    model = load(checkpoint, device="cpu", trust=trust)
    job = job_for(model.recipe, config)
    model.device, job.data.extractors = job.device, model.recipe.extractors
    return model, job


def job_for(recipe: Staged, config: Config) -> Job:
    """Return a job that reads files as a fitted model does, unless the config says otherwise."""
    recipe.check_fitted()
    merged = load_config([{"data": {"read": describe(recipe.read)}}, config])
    given = SourceOptions.from_section(merged["data"]).sequences
    merged["data"]["sequences"] = recipe.sequences_to_read(given)
    return Job(merged)
