"""Turning a module into an ONNX graph that ONNX Runtime can run."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from slicewise_core.onnx_session import open_session

OPSET = 20

_NARROW = (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.INT16)
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_ARITHMETIC = ("Abs", "Add", "Clip", "Div", "Max", "Min", "Mod", "Mul", "Neg", "Sub", "Where")
_REDUCTIONS = ("CumSum", "ReduceMax", "ReduceMin", "ReduceSum")


def to_onnx(
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    metadata: Mapping[str, str],
) -> bytes:
    """The ONNX file of a module that takes `*inputs`, whose first axis is a batch of any size."""
    batch = torch.export.Dim("batch")
    examples = tuple(inputs.values())
    with _quiet_exporter():
        program = torch.onnx.export(
            module,
            examples,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=(tuple({0: batch} for _ in examples),),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model
    _widen_integers(model.graph)
    # The exporter notes each node's source line, and with it this computer's folders.
    ClearMetadataAndDocStringPass()(model)
    model.metadata_props.update(metadata)
    return ir.to_proto(model).SerializeToString()


def run_onnx(content: bytes, inputs: Mapping[str, Tensor]) -> list[np.ndarray]:
    """The outputs of an ONNX file, from ONNX Runtime on the CPU."""
    return open_session(content).run(None, {name: each.numpy() for name, each in inputs.items()})


def _widen_integers(graph: ir.Graph) -> None:
    """Compute in int32 where torch uses 8 or 16 bits, for which runtimes lack kernels.

    Each result is cast back, so that it wraps round as it does in torch.
    """
    for node in list(graph):
        if node.op_type not in (*_COMPARISONS, *_ARITHMETIC, *_REDUCTIONS):
            continue
        narrow = None
        for place, value in enumerate(node.inputs):
            if value is not None and value.dtype in _NARROW:
                narrow = value.dtype
                wide = _cast(value, ir.DataType.INT32)
                graph.insert_before(node, wide)
                node.replace_input_with(place, wide.outputs[0])
        if narrow is not None and node.op_type not in _COMPARISONS:
            (result,) = node.outputs
            readers = list(result.uses())
            result.dtype = ir.DataType.INT32
            back = _cast(result, narrow)
            graph.insert_after(node, back)
            for reader, place in readers:
                reader.replace_input_with(place, back.outputs[0])


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    node = ir.node("Cast", [value], {"to": int(dtype)})
    node.outputs[0].dtype = dtype
    return node


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Drop the exporter's remarks on its own internals; the result is checked by running it."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
