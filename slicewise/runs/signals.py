"""Ending a command on a signal: in words, with a status that is not 0, and requeued under SLURM."""

import logging
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

logger = logging.getLogger(__name__)


class Stopped(SystemExit):
    """A signal has ended the command. The status is the one that shells use for that signal."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number
        super().__init__(self.status)


def slurm_job() -> str:
    """Return the ID of the SLURM job that this process is part of, or ""."""
    return os.environ.get("SLURM_JOB_ID", "")


def stop(number: int, _: Any) -> None:
    """End the command, as a signal's handler."""
    logger.error("Stopped by %s.", signal.Signals(number).name)
    raise Stopped(number)


def stopping_on_sigterm() -> AbstractContextManager[None]:
    """Have SIGTERM end the block as an exception would, so that files are left in order."""
    return _handling(signal.SIGTERM, stop)


def requeueing_on(number: int, leads: bool) -> AbstractContextManager[None]:
    """Have a signal put the SLURM job back in its queue.

    Lightning's own handler saves a file that any later fit in that folder loads, another fold's
    included. It stands back when a handler is in place.

    Args:
        number: The signal.
        leads: Whether this is the first process, which acts for all.
    """

    def requeue(*arguments: Any) -> None:
        if leads:
            failed = subprocess.run(["scontrol", "requeue", slurm_job()], check=False).returncode
            logger.error(
                "%s SLURM job %s.", "Cannot requeue" if failed else "Requeued", slurm_job()
            )
            stop(*arguments)

    return _handling(number, requeue)


@contextmanager
def _handling(number: int, handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle a signal during the block, unless the calling program has a handler of its own."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_ours := is_main and signal.getsignal(number) == signal.SIG_DFL:
        signal.signal(number, handler)
    try:
        yield
    finally:
        if is_ours:
            signal.signal(number, signal.SIG_DFL)
