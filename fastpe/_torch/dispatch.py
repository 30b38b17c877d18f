"""Which way a call on tensors goes: the cheapest one that everything watching it can follow."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from .. import _shapes
from .._execute import execute
from .._request import Array, Arrays, Request
from . import operators
from .library import (
    adopt,
    dtype_name,
    holds_values,
    is_plain,
    needs_gradient,
    transforms_active,
    watched,
)


def _direct(tensors: list[Tensor]) -> bool:
    if torch.compiler.is_compiling() or watched():
        return False
    return all(is_plain(each) and not needs_gradient(each) for each in tensors)


def _as_tensors(request: Request) -> Request:
    options = request.options
    leader = options.leader(request.arrays)
    like = getattr(request.arrays, leader)
    if not isinstance(like, Tensor):
        raise TypeError(
            f"{options.name(leader)} is a {type(like).__name__}, so the result would be no tensor "
            "and would lose another argument's gradient: pass a tensor, or detach the other"
        )
    arrays = []
    for field, array in zip(Arrays._fields, request.arrays):  # noqa: B905 (dynamo)
        if array is not None:
            array = adopt(array)
            if array.layout != torch.strided or array.is_nested:
                raise TypeError(f"{options.name(field)} is sparse or nested, but must be dense")
            bulky = field == "source" or (field == "table" and options.encoding is None)
            if array.device != like.device and array.device.type == "cpu" and not bulky:
                array = array.to(like.device, non_blocking=True)
        arrays.append(array)
    return Request(options, Arrays(*arrays), request.offset)


def _traced(request: Request, tensors: list[Tensor]) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        if transforms_active():
            import fastpe._torch.compiled as compiled

            return compiled.transformed(request.options.operation, *operators.arguments(request))
    elif "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        from . import portable

        return portable.evaluate(request)
    elif transforms_active() or all(map(holds_values, tensors)):
        return operators.differentiably(request)
    return operators.call_operator(request)


def _write(result: Tensor, out: Tensor) -> Tensor:
    def layout(tensor: Tensor) -> _shapes.Layout:
        return _shapes.Layout(tuple(tensor.shape), dtype_name(tensor.dtype))

    if out.shape != result.shape or out.dtype != result.dtype:
        _shapes.check_out(layout(result), layout(out))
    if out.device != result.device:
        raise ValueError(f"out is on {out.device}, but the result is on {result.device}")
    return out.copy_(result)


def run(request: Request, out: Array, settings: tuple[Any, ...] | None) -> Array:
    tensors = [each for each in (*request.arrays, out) if isinstance(each, Tensor)]
    if _direct(tensors):
        return execute(request, out, settings)
    if out is not None:
        if not isinstance(out, Tensor):
            raise ValueError(
                f"out is a {type(out).__name__}, but must be a tensor as the inputs are"
            )
        if any(needs_gradient(each) for each in tensors):
            raise RuntimeError(
                "functions with out= do not support automatic differentiation, but an argument "
                "requires grad: leave out unset, or call under torch.no_grad()"
            )
    request = _as_tensors(request)
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed is not None and any(isinstance(each, distributed.DTensor) for each in tensors):
        import fastpe._torch.sharded as sharded

        result = sharded.evaluate(request)
    else:
        result = _traced(request, tensors)
    return result if out is None else _write(result, out)
