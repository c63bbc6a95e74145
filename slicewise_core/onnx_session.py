"""Running an ONNX file. Nothing here imports torch."""

import os
from typing import Any

from slicewise_core.data.threads import usable_cores


def open_session(content: bytes) -> Any:
    """Return an ONNX Runtime session on the CPU, which sends no usage data."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read on import.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors are raised too, and its warnings are about speed.
    # As torch does. By itself it takes all of a node's cores, whatever a scheduler has granted.
    asked = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = int(asked) if asked.isdecimal() else usable_cores()
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
