"""Support for PyTorch's two older tracers, `torch.jit.trace` and `torch.fx.symbolic_trace`.

Both pass a function something other than what its caller wrote. Under `jit.trace`, the size in
`encode(x.shape[1], 64)` arrives as a 0-d tensor, which `is_size` tells from a real position. Under
`symbolic_trace`, a tensor arrives as a proxy with no shape, so `defer` puts the whole call in the
graph.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._call.names import Array
from . import internals

_ARITHMETIC = {
    f"aten::{name}"
    for name in ("add", "add_", "sub", "sub_", "rsub", "mul", "mul_", "neg", "div", "pow")
} | {"aten::floor_divide", "aten::floor_divide_", "aten::remainder", "aten::reciprocal"}


def _origins(value: torch.Value) -> set[str]:
    """Return the kinds of the graph's nodes that a value comes from, looking through arithmetic."""
    node = value.node()
    if node.kind() not in _ARITHMETIC:
        return {node.kind()}
    return {kind for each in node.inputs() for kind in _origins(each)}


def is_size(tensor: Tensor) -> bool:
    """Return whether this 0-d tensor is a size, such as `S + 1`, that `jit.trace` has wrapped."""
    if not internals.is_tracing():
        return False
    return _origins(internals.traced_value(tensor)) - {"prim::Constant"} == {"prim::NumToTensor"}


def defer(function: Callable[..., Array], named: dict[str, object]) -> Array:
    """Make the call a node of the graph that `fx.symbolic_trace` is making."""
    tracer = next(each.tracer for each in named.values() if isinstance(each, torch.fx.Proxy))

    def argument(value: Array) -> object:
        if dataclasses.is_dataclass(type(value)):  # The graph builds an encoding from its fields.
            fields = {name: argument(each) for name, each in value.__getstate__().items()}
            return tracer.create_proxy("call_function", type(value), (), fields)
        if isinstance(value, (np.ndarray, np.generic)):  # A graph cannot hold NumPy's values.
            return torch.from_numpy(value.copy()) if value.ndim else value.item()
        return value

    arguments = {name: argument(each) for name, each in named.items()}
    return tracer.create_proxy("call_function", function, (), arguments)
