"""Keeping libraries from importing extras that a command has no use for."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# What torchmetrics, and so Lightning, imports for its plots and its audio, image and text metrics.
_EXTRAS = ("matplotlib", "scipy", "torchvision", "transformers")


def import_lightning_without_extras() -> None:
    """Import Lightning as if torchmetrics' extras were not installed, which starts sooner.

    Other code can still import them. Torchmetrics cannot plot afterwards, so this suits only a
    process that runs none of the user's code.
    """
    from lightning_utilities.core import imports

    checks: Any = imports
    is_met, is_installed = checks.RequirementCache.__bool__, checks.package_available
    checks.RequirementCache.__bool__ = lambda self: self.requirement not in _EXTRAS and is_met(self)
    checks.package_available = lambda name: name not in _EXTRAS and is_installed(name)
    try:
        import lightning  # noqa: F401
    finally:
        checks.RequirementCache.__bool__, checks.package_available = is_met, is_installed


@contextmanager
def without_wandb() -> Iterator[None]:
    """Keep timm from importing W&B, which takes half a second and serves no prediction."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("wandb", None)  # Python's mark for a module that cannot be imported.
    try:
        yield
    finally:
        if modules["wandb"] is None:
            del modules["wandb"]
