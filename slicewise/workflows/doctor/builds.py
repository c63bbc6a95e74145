"""What is installed, and what is wrong with it."""

import platform
from importlib.metadata import distributions, version

import torch
import xgboost

from slicewise_core.devices import cuda_problem, driver_gpus, has_bfloat16
from slicewise_core.estimators.boosting import gpu_works


def builds() -> dict[str, str]:
    """Name the devices, the driver and the libraries' builds."""
    cpu = torch.device("cpu")
    found = {
        "System": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "CPU": f"{torch.get_num_threads()} threads, {_bfloat16(cpu)}",
    }
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        found[f"GPU {index}"] = (
            f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, compute capability "
            f"{gpu.major}.{gpu.minor}, {_bfloat16(torch.device('cuda', index))}"
        )
    if not torch.cuda.is_available():
        found["GPU"] = "none that torch can use"
    drivers = {line.rpartition(",")[2].strip() for line in driver_gpus()}
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPU only"
    boosting = "CUDA" if xgboost.build_info()["USE_CUDA"] else "CPU only"
    return found | {
        "NVIDIA driver": ", ".join(sorted(drivers)) or "not found",
        "torch": f"{torch.__version__}, {cuda}",
        "xgboost": f"{xgboost.__version__}, {boosting}",
        **{name: version(name) for name in ("torchvision", "lightning", "slicewise")},
    }


def problems() -> list[str]:
    """Say what keeps a GPU from being used in full."""
    found = [cuda_problem()]
    if torch.cuda.is_available() and not gpu_works():
        found.append("XGBoost cannot use the GPU. Install a build for torch's version of CUDA.")
    installed = {str(each.name).lower().replace("_", "-") for each in distributions()}
    if len(copies := sorted(name for name in installed if name.startswith("nvidia-nccl"))) > 1:
        found.append(
            f"{' and '.join(copies)} overwrite each other's files, which can break DDP. Uninstall "
            "both, then install the one for torch's version of CUDA."
        )
    return list(filter(None, found))


def _bfloat16(device: torch.device) -> str:
    return "has bfloat16" if has_bfloat16(device) else "no bfloat16"
