"""A setting of the C library's allocator, for processes that Slicewise owns."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4


def reuse_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the system, only to fault it in again.

    Those page faults cost a quarter or more of a network's training time on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, 2**30)
