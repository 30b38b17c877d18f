"""onnxruntime as a peer, for the operations that ONNX has and for exported PyTorch code."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from fastpe._call.names import Array
from fastpe._run.backends import get_num_threads

# Opset 23 is the first that has RotaryEmbedding.
_OPSET, _IR_VERSION = 23, 11


def _session(model: Any) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def exported(
    function: Callable[[Array], Array], x: Array, longest: int | None
) -> Callable[[], np.ndarray]:
    """Returns a function that runs `function(x)` from an ONNX file.

    In the file, the last axis but one may have any length up to `longest`.
    """
    import torch

    class Model(torch.nn.Module):
        def forward(self, x: Array) -> Array:
            return function(x)

    # The exporter would fix a length of 1, so it is shown a longer example.
    example = x.new_zeros(*x.shape[:-2], 2, x.shape[-1])
    shapes = ({x.ndim - 2: torch.export.Dim("length", max=longest)},)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # The exporter warns of its own code.
        program = torch.onnx.export(
            Model().eval(), (example,), dynamic_shapes=shapes, verbose=False
        )
    assert program is not None
    session, feed = _session(program.model_proto), {"x": x.numpy()}
    return lambda: session.run(None, feed)[0]


def call(
    operator: str, x: np.ndarray, constants: list[np.ndarray], out: bool
) -> Callable[[], np.ndarray]:
    """Returns a function that runs the ONNX `operator(x, *constants)` in float32.

    With `out`, it writes into one preallocated array. Otherwise onnxruntime takes the result's
    memory from an arena that it keeps between calls.
    """
    from onnx import TensorProto, helper, numpy_helper

    stored = [numpy_helper.from_array(each, f"constant{k}") for k, each in enumerate(constants)]
    node = helper.make_node(operator, ["x", *(each.name for each in stored)], ["y"])
    given, result = (helper.make_tensor_value_info(n, TensorProto.FLOAT, x.shape) for n in "xy")
    model = helper.make_model(
        helper.make_graph([node], operator, [given], [result], stored),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    session = _session(model)
    if not out:
        return lambda: session.run(None, {"x": x})[0]
    binding, target = session.io_binding(), np.empty_like(x)
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, np.float32, x.shape, target.ctypes.data)
    return lambda: (session.run_with_iobinding(binding), target)[1]
