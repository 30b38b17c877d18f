"""Choosing the path of a call on tensors.

Launching a kernel directly is fastest, but autograd, torch.func, tracers and tensor subclasses
would not see it happen. So `route` takes the cheapest path that all of those in use can follow:

    fastpe.add_positional(x)  # An ordinary tensor: the call is recorded, and later replayed.
    fastpe.add_positional(x.to("mps"))  # There is no kernel, so the portable backend runs it.
    torch.vmap(fastpe.add_positional)(x)  # An autograd function runs it, with its vmap rule.
    make_fx(lambda x: fastpe.add_positional(x))(x)  # The tracer sees an operator.

The last three go through `with_plain_tensors`, which deals with `out`, DTensors and inputs that are
not tensors, so that the code after it need not.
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
from .._run.pipeline import execute
from .._run.replay import Miss
from . import autograd, guards, internals, onnx, operators, portable  # noqa: F401 (registers them)
from .schemas import call_pair_operator
from .state import holds_values, is_exporting_onnx, is_plain, needs_gradient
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


def _unsharded(request: Request) -> Tensor:
    """Run a request on plain tensors: for ONNX, on the portable backend, or with a kernel."""
    if is_exporting_onnx():
        result: Tensor = onnx.evaluate(request)
        return result
    if portable.is_inline(request):
        return portable.evaluate(request, autograd.run)
    return autograd.run(request)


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


def _tensors(asked: Request | Pair) -> list[Tensor]:
    arrays = [a for each in each_of(asked) for a in (*each.arrays, each.out) if a is not None]
    return [each for each in arrays if isinstance(each, Tensor)]


def _check_out(out: object, tensors: list[Tensor]) -> None:
    if not isinstance(out, Tensor):
        raise ValueError(f"out is a {type(out).__name__}, but must be a tensor as the inputs are")
    if any(needs_gradient(each) for each in tensors):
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


def with_plain_tensors(run: Callable[[Request], Tensor], asked: Request | Pair) -> Array:
    """Run a request or a pair with `run`, and return its result or the pair of them.

    `run` gets only tensors that are dense, on one device and not sharded, and no `out`. This
    function converts the inputs, splits a call on DTensors into shards, and copies each result into
    its `out`.
    """
    outs, tensors = [each.out for each in each_of(asked)], _tensors(asked)
    for out in outs:
        if out is not None:
            _check_out(out, tensors)
    distributed = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    is_sharded = any(isinstance(each, distributed) for each in tensors)
    inline = run is _unsharded and portable.is_inline(each_of(asked)[0])
    keeps_host = inline and not (is_sharded or is_exporting_onnx())
    requests = [_as_tensors(each, keeps_host) for each in each_of(asked)]
    if isinstance(asked, Pair):
        check_together(requests[0].arrays.source, requests[1].arrays.source)
    if is_sharded:
        if not torch.compiler.is_dynamo_compiling():
            _load_sharded()
        import fastpe._torch.sharded as sharded

        results = [sharded.evaluate(each, run) for each in requests]
    elif isinstance(asked, Pair) and run is _unsharded and is_exporting_onnx():
        results = list(onnx.evaluate(Pair(*requests)))
    elif isinstance(asked, Pair) and _uses_pair_operator(asked):
        results = list(call_pair_operator(*Pair(*requests).joined()))
    else:
        results = [run(each) for each in requests]
    for result, out in zip(results, outs):  # noqa: B905 (dynamo)
        if out is not None:
            _check_fit(result, out)
    if any(out is not None for out in outs):
        if not torch.compiler.is_compiling() and internals.is_tracing() and is_exporting_onnx():
            raise ValueError("out is given, which dynamo=False cannot export: use the result")
        _check_out_memory(asked)
    results = [r if out is None else out.copy_(r) for r, out in zip(results, outs)]  # noqa: B905
    return tuple(results) if isinstance(asked, Pair) else results[0]


def _uses_pair_operator(pair: Pair) -> bool:
    """Return whether q and k can go through the operator that rotates both in one launch."""
    if pair.queries.options.apart or portable.is_inline(pair.queries):
        return False
    return not internals.transforms_active()


def route(miss: Miss, asked: Request | Pair) -> Array:
    """Run, and if possible record, a call on tensors that no recording fits."""
    if portable.is_wanted(each_of(asked)[0]):
        return with_plain_tensors(_unsharded, asked)
    if guards.can_record(miss, asked):
        return miss.record(guards.run_guarded)
    if all(holds_values(each) and not needs_gradient(each) for each in _tensors(asked)):
        return execute(asked)
    return with_plain_tensors(_unsharded, asked)
