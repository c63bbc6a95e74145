"""Starting a process on each device, and ending them all when one fails."""

import atexit
import gc
import importlib.util
import itertools
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist
from lightning.pytorch import Trainer

from slicewise_core import distributed
from slicewise_core.errors import SlicewiseError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 1.5  # For a process that is about to report the same error itself.
_commands = itertools.count()


def launch(trainer: Trainer) -> None:
    """Start the Trainer's other processes, unless torchrun or SLURM has, and join them."""
    strategy = trainer.strategy
    if strategy.launcher is None or strategy.launcher.is_interactive_compatible:
        raise SlicewiseError("Several devices need the ddp strategy, outside a notebook.")
    # Lightning would start Windows' slicewise.exe again as `python -m __main__`.
    main = sys.modules["__main__"]
    if main.__spec__ and main.__spec__.name == "__main__":
        main.__spec__ = importlib.util.find_spec("slicewise.__main__")
    strategy.launcher.launch(strategy.setup_environment, trainer=trainer)
    atexit.register(_leave)


def _leave() -> None:
    """Close the process group before Python shuts down, or gloo's threads abort the process."""
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()  # A finished DDP wrapper keeps the group, and so its threads, alive in a cycle.


@contextmanager
def ending_together() -> Iterator[None]:
    """End every process within seconds if the block fails in any, whatever the others are doing.

    A thread in each watches a key in the store through which the processes found each other.
    """
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    key = f"slicewise-failure-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}-{next(_commands)}"
    finished, rank = threading.Event(), distributed.rank()

    def failure() -> str:
        try:
            return store.get(key).decode() if store.check([key]) else ""
        except dist.DistError:
            return "The first process has ended."

    def watch() -> None:
        while not finished.wait(_POLL_SECONDS):
            if (message := failure()) and not finished.wait(_GRACE_SECONDS):
                logger.error("error: %s", message)
                os._exit(1)  # The main thread may be waiting in a collective.

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
        distributed.gather(lambda: None)
    except BaseException as error:
        if dist.get_backend() == "nccl":  # Closing would wait for a peer that is in a collective.
            atexit.unregister(_leave)
        if isinstance(error, RuntimeError) and (message := failure()):
            raise SlicewiseError(message) from None  # It only lost its connection to that process.
        with suppress(dist.DistError):
            store.compare_set(
                key, "", f"Process {rank} failed: {str(error) or type(error).__name__}"
            )
        raise
    finally:
        finished.set()
