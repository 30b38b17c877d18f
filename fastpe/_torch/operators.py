"""Registering a PyTorch operator for each operation.

A compiled, traced or exported program can hold only operators, and not a Python function that
launches a kernel. So importing this module defines one for each row of `OPERATIONS`, and
`rotate_qk` for queries and keys together:

    program = torch.export.export(fastpe.nn.PositionalEncoding(), (torch.zeros(2, 16, 64),))
    program.graph  # It has one call of torch.ops.fastpe.add.

Each operator has a kernel at the dispatcher's autograd key and one below it, a fake kernel that
gives only the result's shape and dtype, and a `vmap` rule. The first two record and replay their
calls as the public functions do. `schemas.py` has the arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .._call.names import Array
from .._call.operations import OPERATIONS, ROTATE
from .._call.request import Layout, Operation, Pair, Request, each_of, map_requests
from .._portable.operations import problem_of
from .._run import pipeline, replay
from .._run.replay import Entry, Miss
from . import (
    autograd,
    batching,
    guards,
    internals,
    onnx,
    pairs,
    portable,
    schemas,
    tokens,
)
from .state import is_exporting_onnx, is_plain, needs_gradient

_Kernel = Callable[..., Array]
_library = torch.library.Library("fastpe", "DEF")


def _route_at_autograd(miss: Miss) -> Tensor | tuple[Tensor, ...]:
    """Run a call that fits no recording, at the dispatcher's autograd key.

    It is recorded here if possible, so that a replay skips the second trip through the dispatcher.
    """
    asked = miss.request()
    if is_exporting_onnx():
        # A program that holds our operator is being traced again for ONNX. Without a tracer, the
        # exporter is only asking for the results' shapes.
        is_traced = get_proxy_mode() is not None or internals.is_tracing()
        result: Tensor = (
            onnx.evaluate(asked, onnx.node) if is_traced else map_requests(_empty, asked)
        )
        return result
    if not portable.is_wanted(each_of(asked)[0]) and guards.can_record(miss, asked):
        return miss.record(guards.run_guarded)
    return _unrecorded_pair(asked) if isinstance(asked, Pair) else _unrecorded(asked)


def _route_below_autograd(miss: Miss) -> Tensor | tuple[Tensor, ...]:
    """Run a call that fits no recording, below autograd. Calls in inference mode start here."""
    asked = miss.request()
    if portable.is_wanted(each_of(asked)[0]):
        return map_requests(lambda each: portable.evaluate(each, pipeline.execute), asked)
    return miss.record(pipeline.run) if miss.can_record(asked) else pipeline.execute(asked)


def _unrecorded_pair(pair: Pair) -> Tensor | tuple[Tensor, ...]:
    """Rotate q and k at the autograd key, without a recording: together if possible, else apart."""
    if portable.is_wanted(pair.queries) or not pairs.can_join(pair):
        return tuple(map(_unrecorded, pair))
    queries, keys = pair.joined()
    if any(each is not None and needs_gradient(each) for each in (keys, *queries.arrays)):
        return pairs.apply(
            autograd.Settings(queries.options, queries.offset), keys, *queries.arrays
        )
    with internals.below_autograd():
        return schemas.call_pair_operator(queries, keys)


def _unrecorded(request: Request) -> Tensor:
    """Run a request at the autograd key, without a recording."""
    if portable.is_inline(request):
        return portable.evaluate(request, autograd.run)
    # While a graph is traced, a tensor may have a tangent that `needs_gradient` cannot see.
    varies = any(a is not None and (needs_gradient(a) or not is_plain(a)) for a in request.arrays)
    if varies and request.options.operation.derivative is not None:
        return autograd.differentiably(request)
    with internals.below_autograd():
        return schemas.call_operator(request)


def _kernel(entry: Entry, sizes_at: int, *given: object) -> Tensor | tuple[Tensor, ...]:
    """Replay or route an operator's call. This is the function that PyTorch's dispatcher calls.

    The dispatcher leaves out any trailing arguments that have their defaults, so `given` may end
    before `sizes_at`, the index of the `sizes` argument.
    """
    if len(given) > sizes_at and given[sizes_at] is not None:
        given = schemas.with_sizes_in_text(given, sizes_at)
    return replay.call(entry, *given)


def _fake(operation: Operation, *given: object) -> Array:
    if is_exporting_onnx():  # The autograd key, where the call would be replaced, was skipped.
        raise ValueError(
            "a call of fastpe cannot be exported to ONNX from inside torch.cond or another "
            "control-flow operator, nor in inference mode: move the call out of it"
        )
    return _empty(schemas.to_request(operation, *given))


def _empty(request: Request) -> Array:
    """Check a request and return empty results of the right shapes and dtypes, for tracers."""
    tokens.refuse_meta(request)
    problem = problem_of(request)
    like: Tensor = request.like()
    first, *others = (
        like.new_empty(each.shape, dtype=getattr(torch, each.dtype))
        for each in (Layout(problem.shape, problem.dtype), *dict(problem.extra).values())
    )
    return (first, *others) if others else first


def _vmap(
    operation: Operation, info: batching.Info, dims: tuple[int | None, ...], *given: object
) -> tuple[Tensor, int]:
    request = schemas.to_request(operation, *given)
    axes = schemas.arrays_in(operation, schemas.by_name(dims))
    return batching.mapped(request, axes, info.batch_size, autograd.run), 0


def _register(name: str, schema: str, parse: _Kernel, fake: _Kernel, vmap: _Kernel) -> None:
    """Define an operator, and a copy of it for the calls that CUDA graphs cannot capture."""
    routes = {"CompositeExplicitAutograd": _route_below_autograd, "Autograd": _route_at_autograd}
    sizes_at = schemas.position_of("sizes", schema)
    # The tag makes Inductor leave an operator out of the CUDA graphs that it captures.
    for each, tags in ((name, ()), (name + schemas.UNCAPTURED, (torch.Tag.cudagraph_unsafe,))):
        _library.define(each + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        for key, route in routes.items():
            _library.impl(each, functools.partial(_kernel, Entry(parse, route), sizes_at), key)
        torch.library.register_fake(f"fastpe::{each}", fake, lib=_library)
        torch.library.register_vmap(f"fastpe::{each}", vmap, lib=_library)


def register(operation: Operation) -> None:
    bound = (functools.partial(each, operation) for each in (schemas.to_request, _fake, _vmap))
    _register(operation.name, schemas.schema(operation.results), *bound)


def _fake_pair(keys: Tensor, queries: Tensor, *rest: object) -> tuple[Tensor, ...]:
    tokens.check_together(queries, keys)
    return tuple(_fake(ROTATE, *each) for each in schemas.apart((keys, queries, *rest)))


def _vmap_pair(
    info: batching.Info, dims: tuple[int | None, ...], *given: object
) -> tuple[object, ...]:
    """Map the rotations of q and k separately. The arguments start with k, the results with q."""
    both = zip(schemas.apart(dims), schemas.apart(given), strict=True)
    each = (_vmap(ROTATE, info, axes, *arguments) for axes, arguments in both)
    return tuple(zip(*each, strict=True))


for _operation in OPERATIONS.values():
    register(_operation)
_register("rotate_qk", schemas.PAIR_SCHEMA, schemas.to_pair, _fake_pair, _vmap_pair)
