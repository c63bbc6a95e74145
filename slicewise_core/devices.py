"""Choosing a device, and sizing batches to it."""

import torch

from slicewise_core.errors import SlicewiseError

# On a CPU, batches whose intermediates stay in the processor's cache are the fastest.
_CPU_BATCH_BYTES = 48 * 2**20
_GPU_BATCH_BYTES = 4 * 2**30


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """The device called `name`, such as `cpu` or `cuda:1`; `auto` takes a GPU if there is one."""
    if name == "auto":
        return default_device()
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise SlicewiseError(f"Cannot use the device {name}: {error}") from error


def pixels_per_batch(device: torch.device, bytes_per_pixel: int) -> int:
    """How many pixels to work on at once, given the working memory that each needs."""
    budget = _CPU_BATCH_BYTES
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        budget = min((free + reusable) // 2, _GPU_BATCH_BYTES)
    return max(budget // bytes_per_pixel, 1)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device computes in bfloat16 itself; emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_available() and torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
