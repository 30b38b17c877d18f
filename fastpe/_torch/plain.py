"""Reducing a call to plain tensors, and putting its results where the caller wants them.

A caller may pass an `out`, DTensors, and inputs that are not tensors or are on another device. The
functions here deal with those, so that operators and autograd functions need not.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fastpe_kernels import loading
from fastpe_kernels.replay.tape import Tape

from .._arrays.base import ArrayProxy
from .._arrays.dtypes import short_name
from .._arrays.numpy import NUMPY
from .._arrays.registry import find
from .._arrays.torch import TORCH, on_device
from .._call import shapes
from .._call.inputs import INPUTS
from .._call.names import Array
from .._call.request import Arrays, Layout, Pair, Request, each_of
from .._run import checks, proxies
from . import internals
from .state import is_exporting_onnx, is_plain, needs_gradient
from .tokens import adopt, check_together, refuse_meta


def _as_tensors(request: Request, keeps_host: bool) -> Request:
    """Return the request without `out`, with its inputs as dense tensors.

    Small inputs on the host move to the result's device. With `keeps_host` they stay where they
    are, and NumPy's stay NumPy's, since the device may lack their dtype.
    """
    refuse_meta(request)
    options, like = request.options, request.like()
    if not isinstance(like, Tensor):
        raise TypeError(
            f"{options.like_name(request.arrays)} is a {type(like).__name__}, so the "
            "result would be no tensor and would lose another argument's gradient: pass a tensor, "
            "or detach the other"
        )
    arrays = []
    for field, array in zip(Arrays._fields, request.arrays):  # noqa: B905 (dynamo)
        if (
            keeps_host
            and array is not None
            and not isinstance(array, Tensor)
            and find(array) is NUMPY
        ):
            array = NUMPY.readable(array)
        elif array is not None:
            array = adopt(array)
            if array.layout != torch.strided or array.is_nested:
                raise TypeError(f"{options.name(field)} is sparse or nested, but must be dense")
            if not torch.compiler.is_dynamo_compiling():
                TORCH.check_memory(array, options.name(field))
            small = not (keeps_host or INPUTS[field].bulky)
            if array.device != like.device and array.is_cpu and small:
                array = on_device(array, like.device)
        arrays.append(array)
    return Request(options, Arrays(*arrays), request.offset)


def _check_fit(result: Tensor, out: Tensor) -> None:
    """Raise an error unless `out` has the result's shape, dtype and device."""

    def layout(tensor: Tensor) -> Layout:
        return Layout(tuple(tensor.shape), short_name(tensor.dtype))

    if out.shape != result.shape or out.dtype != result.dtype:
        shapes.check_out(layout(result), layout(out))
    if out.device != result.device:
        raise ValueError(f"out is on {out.device}, but the result is on {result.device}")


@loading.once
def _load_sharded() -> None:
    from . import sharded  # noqa: F401


def tensors(asked: Request | Pair) -> list[Tensor]:
    arrays = [a for each in each_of(asked) for a in (*each.arrays, each.out) if a is not None]
    return [each for each in arrays if isinstance(each, Tensor)]


def _check_out(out: object, given: list[Tensor]) -> None:
    if not isinstance(out, Tensor):
        raise ValueError(f"out is a {type(out).__name__}, but must be a tensor as the inputs are")
    if any(needs_gradient(each) for each in given):
        raise RuntimeError(
            "functions with out= do not support automatic differentiation, but an argument "
            "requires grad: leave out unset, or call under torch.no_grad()"
        )


def _proxy(tape: Tape, array: Array) -> ArrayProxy | None:
    """Return a proxy of the array for the overlap checks, or None if it cannot be checked.

    That is so if its memory cannot be seen, or if it is neither a tensor nor a NumPy array, which
    may share a tensor's memory.
    """
    if not (is_plain(array) if isinstance(array, Tensor) else isinstance(array, np.ndarray)):
        return None
    proxy = proxies.plain_proxy(tape, array)
    # On MPS, addresses can be compared only within a storage. Treating each storage as a device of
    # its own keeps the checks from comparing any others.
    if proxy.layout.device is not None:
        proxy.layout = proxy.layout._replace(device=array.untyped_storage().data_ptr())
    return proxy


def _check_out_memory(asked: Request | Pair) -> None:
    """Check `out` for overlaps as the kernels' path does, unless a tracer hides the memory."""
    first, *others = (each.out for each in each_of(asked))
    if others and first is others[0] and 0 not in first.shape:
        raise ValueError("out[0] overlaps out[1]: pass (q, k) themselves, or separate arrays")
    if torch.compiler.is_dynamo_compiling() or internals.is_tracing():
        return
    tape, requests = Tape(), []
    for each in each_of(asked):
        TORCH.check_memory(each.out, "out")
        arrays = Arrays(*(_proxy(tape, array) for array in each.arrays))
        requests.append(each._replace(arrays=arrays, out=_proxy(tape, each.out)))
        checks.check_out_memory(tape, requests[-1])
    if isinstance(asked, Pair):
        checks.check_apart(tape, *requests)
    tape.erase()


def is_sharded(asked: Request | Pair) -> bool:
    distributed = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return any(isinstance(each, distributed) for each in tensors(asked))


def by_shards(request: Request, run: Callable[[Request], Tensor]) -> Tensor:
    if not torch.compiler.is_dynamo_compiling():
        _load_sharded()
    import fastpe._torch.sharded as sharded

    return sharded.evaluate(request, run)


def inputs(asked: Request | Pair, keeps_host: bool) -> list[Request]:
    """Return each request as `_as_tensors` does, once it is known that any `out` can be used."""
    for each in each_of(asked):
        if each.out is not None:
            _check_out(each.out, tensors(asked))
    requests = [_as_tensors(each, keeps_host) for each in each_of(asked)]
    if isinstance(asked, Pair):
        check_together(requests[0].arrays.source, requests[1].arrays.source)
    return requests


def outputs(asked: Request | Pair, results: list[Tensor]) -> Array:
    """Copy each result into its `out`, if it has one, and return the result or the pair."""
    outs = [each.out for each in each_of(asked)]
    for result, out in zip(results, outs):  # noqa: B905 (dynamo)
        if out is not None:
            _check_fit(result, out)
    if any(out is not None for out in outs):
        if not torch.compiler.is_compiling() and internals.is_tracing() and is_exporting_onnx():
            raise ValueError("out is given, which dynamo=False cannot export: use the result")
        _check_out_memory(asked)
    results = [r if out is None else out.copy_(r) for r, out in zip(results, outs)]  # noqa: B905
    return tuple(results) if isinstance(asked, Pair) else results[0]
