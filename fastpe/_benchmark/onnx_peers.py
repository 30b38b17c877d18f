"""onnxruntime as a peer, for the operations that ONNX has."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .._run.backends import get_num_threads

# Opset 23 is the first that has RotaryEmbedding.
_OPSET, _IR_VERSION = 23, 11


def call(
    operator: str, x: np.ndarray, constants: list[np.ndarray], out: bool
) -> Callable[[], np.ndarray]:
    """Returns a function that runs the ONNX `operator(x, *constants)` in float32.

    With `out`, it writes into one preallocated array. Otherwise onnxruntime takes the result's
    memory from an arena that it keeps between calls.
    """
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    stored = [numpy_helper.from_array(each, f"constant{k}") for k, each in enumerate(constants)]
    node = helper.make_node(operator, ["x", *(each.name for each in stored)], ["y"])
    given, result = (helper.make_tensor_value_info(n, TensorProto.FLOAT, x.shape) for n in "xy")
    model = helper.make_model(
        helper.make_graph([node], operator, [given], [result], stored),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    if not out:
        return lambda: session.run(None, {"x": x})[0]
    binding, target = session.io_binding(), np.empty_like(x)
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, np.float32, x.shape, target.ctypes.data)
    return lambda: (session.run_with_iobinding(binding), target)[1]
