"""Which way a call on tensors goes: the cheapest one that everything watching it can follow."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
from torch import Tensor

from fastpe_kernels import loading

from .._arrays.dtypes import short_name
from .._arrays.torch import on_device
from .._call import shapes
from .._call.names import Array
from .._call.request import Arrays, Layout, Request
from .._run.execute import execute
from .._run.replay import Miss
from . import autograd, operators, portable, replay  # noqa: F401 (registers them)
from .state import holds_values, needs_gradient
from .tokens import adopt, refuse_meta


def _as_tensors(request: Request) -> Request:
    refuse_meta(request)
    options, like = request.options, request.leading_array()
    if not isinstance(like, Tensor):
        raise TypeError(
            f"{options.name(options.leader(request.arrays))} is a {type(like).__name__}, so the "
            "result would be no tensor and would lose another argument's gradient: pass a tensor, "
            "or detach the other"
        )
    arrays = []
    for field, array in zip(Arrays._fields, request.arrays):  # noqa: B905 (dynamo)
        if array is not None:
            array = adopt(array)
            if array.layout != torch.strided or array.is_nested:
                raise TypeError(f"{options.name(field)} is sparse or nested, but must be dense")
            if array.device != like.device and array.is_cpu and not shapes.is_bulky(options, field):
                array = on_device(array, like.device)
        arrays.append(array)
    return Request(options, Arrays(*arrays), request.offset)


def _unsharded(request: Request) -> Tensor:
    return portable.evaluate(request) if portable.is_exporting() else autograd.run(request)


def _write(result: Tensor, out: Tensor) -> Tensor:
    def layout(tensor: Tensor) -> Layout:
        return Layout(tuple(tensor.shape), short_name(tensor.dtype))

    if out.shape != result.shape or out.dtype != result.dtype:
        shapes.check_out(layout(result), layout(out))
    if out.device != result.device:
        raise ValueError(f"out is on {out.device}, but the result is on {result.device}")
    return out.copy_(result)


@loading.once
def _load_sharded() -> None:
    from . import sharded  # noqa: F401


def _tensors(request: Request) -> list[Tensor]:
    return [each for each in (*request.arrays, request.out) if isinstance(each, Tensor)]


def through(run: Callable[[Request], Tensor], request: Request) -> Tensor:
    """`run` takes tensors alone: dense, on one device, not sharded, and with no `out`."""
    out, tensors = request.out, _tensors(request)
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
    distributed = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    if any(isinstance(each, distributed) for each in tensors):
        if not torch.compiler.is_dynamo_compiling():
            _load_sharded()
        import fastpe._torch.sharded as sharded

        result = sharded.evaluate(request, run)
    else:
        result = run(request)
    return result if out is None else _write(result, out)


def serve(miss: Miss, request: Request) -> Array:
    """A request with a tensor among its inputs."""
    if replay.can_record(miss, request):
        return miss.record(replay.perform)
    if all(holds_values(each) and not needs_gradient(each) for each in _tensors(request)):
        return execute(request)
    return through(_unsharded, request)
