"""What differs between classifying and outlining, so that the workflows need not know which."""

from lightning_modules.staged import Staged
from slicewise.runs.job import Job
from slicewise.runs.tasks.base import Task
from slicewise.runs.tasks.classification import Classification
from slicewise.runs.tasks.segmentation import Segmentation

__all__ = ["Task", "task_of"]


def task_of(job: Job, recipe: Staged) -> Task:
    """Return what scores and reports this kind of model."""
    return (Segmentation if recipe.learns_masks else Classification)(job)
