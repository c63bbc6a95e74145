"""Choosing a device, describing it, and sizing batches to it."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from slicewise_core.errors import SlicewiseError

# On a CPU, batches whose intermediates stay in the processor's cache are the fastest.
_CPU_BATCH_BYTES = 48 * 2**20
GPU_BATCH_BYTES = 2 * 2**30

_run_device: ContextVar[torch.device | None] = ContextVar("run_device", default=None)


def default_device() -> torch.device:
    """Return the GPU if there is one, else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device of that name, once it is known to work.

    Args:
        name: Such as `cpu` or `cuda:1`; `auto` takes a GPU if there is one.
    """
    if name == "auto":
        return default_device()
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        reason = cuda_problem() or error
        raise SlicewiseError(f"Cannot use the device {name}: {reason}") from error


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Tell estimators the run's device, which scikit-learn's `fit` has no argument for."""
    token = _run_device.set(device)
    try:
        yield
    finally:
        _run_device.reset(token)


def run_device() -> torch.device:
    """Return the device of the run that is under way, or else the default one."""
    return _run_device.get() or default_device()


def driver_gpus() -> list[str]:
    """List NVIDIA's GPUs as `name, driver version`, whether or not torch can use them."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return answer.stdout.strip().splitlines()


def cuda_problem() -> str:
    """Say why torch cannot use an NVIDIA GPU that is present; "" if it can, or there is none."""
    if torch.cuda.is_available() or not (gpus := driver_gpus()):
        return ""
    name, _, driver = (part.strip() for part in gpus[0].partition(","))
    if torch.version.cuda is None:
        cause = "this torch is a CPU-only build. Install a CUDA build as pytorch.org describes"
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        cause = "CUDA_VISIBLE_DEVICES hides it"
    else:
        cause = (
            f"torch's CUDA {torch.version.cuda} does not start on driver {driver}. CUDA 13 needs "
            "driver 580 or later: update it, or install a torch for an earlier CUDA"
        )
    return f"The GPU {name} goes unused: {cause}."


def describe_device(device: torch.device, processes: int = 1) -> str:
    """Name a command's device, and say why any GPU goes unused.

    Args:
        device: This process's device.
        processes: How many processes work, each on a device of its own.
    """
    several = f", in {processes} processes" if processes > 1 else ""
    if device.type != "cuda":
        asked = "The GPU goes unused, as this work was given to the CPU."
        unused = asked if torch.cuda.is_available() else cuda_problem()
        return f"Device: {device.type}{several}. {unused}".strip()
    idle = torch.cuda.device_count() - processes
    unused = f" Other GPUs left unused: {idle}. To train on all, add --config ddp." * (idle > 0)
    return f"Device: {device} ({torch.cuda.get_device_name(device)}){several}.{unused}"


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still use on a CUDA device."""
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def pixels_per_batch(device: torch.device, bytes_per_pixel: int) -> int:
    """Return how many pixels to work on at once.

    Args:
        device: Where the work is done.
        bytes_per_pixel: The working memory that each pixel needs.
    """
    on_gpu = device.type == "cuda"
    budget = min(free_memory(device) // 2, GPU_BATCH_BYTES) if on_gpu else _CPU_BATCH_BYTES
    return max(budget // bytes_per_pixel, 1)


def has_bfloat16(device: torch.device) -> bool:
    """Tell whether the device computes in bfloat16 itself; emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_available() and torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
