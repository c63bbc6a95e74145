"""Memory settings for processes that Slicewise owns; a library call leaves them alone."""

import atexit
import ctypes
import gc
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4


def collect_garbage_seldom() -> None:
    """Torch's imports make many objects that are not worth searching, least of all at exit."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def reuse_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the system, only to fault it in again.

    Those page faults cost a quarter or more of a network's training time on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, 2**30)
