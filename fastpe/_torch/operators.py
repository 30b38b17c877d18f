"""Registering an operator for each operation, which is what compiled and saved programs call."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .._call.names import Array
from .._call.operations import OPERATIONS, ROTATE
from .._call.request import Operation, Pair, Request, each_of
from .._portable.operations import problem_of
from .._run import execute
from .._run.replay import Miss, Replayer
from . import autograd, batching, internals, onnx, pairs, portable, replay, schemas, tokens
from .state import is_plain, needs_gradient

_Kernel = Callable[..., Array]
_library = torch.library.Library("fastpe", "DEF")


def _serve(miss: Miss) -> Array:
    """At the dispatcher's autograd key. A replay from here skips the second trip through it."""
    request = miss.request()
    if not portable.is_wanted(each_of(request)[0]) and replay.can_record(miss, request):
        return miss.record(replay.perform)
    return _unrecorded_pair(request) if isinstance(request, Pair) else _unrecorded(request)


def _serve_below(miss: Miss) -> Array:
    """Where inference mode enters, too."""
    asked = miss.request()
    if not portable.is_wanted(each_of(asked)[0]):
        return execute.serve(miss)
    results = tuple(portable.evaluate(each, execute.execute) for each in each_of(asked))
    return results if isinstance(asked, Pair) else results[0]


def _unrecorded_pair(pair: Pair) -> Array:
    if onnx.is_exporting() or portable.is_wanted(pair.queries) or not pairs.can_join(pair):
        return tuple(map(_unrecorded, pair))
    queries, keys = pair.queries, pair.keys.arrays.source
    if needs_gradient(queries.arrays.source) or needs_gradient(keys):
        return pairs.apply(
            autograd.Settings(queries.options, queries.offset), keys, *queries.arrays
        )
    with internals.below_autograd():
        return schemas.call_pair_operator(queries, keys)


def _unrecorded(request: Request) -> Tensor:
    if onnx.is_exporting():  # a program that was made earlier is being traced again
        return onnx.evaluate(request, onnx.node)
    if portable.is_inline(request):
        return portable.evaluate(request, autograd.run)
    # While a graph is traced, a tensor may have a tangent that `needs_gradient` cannot see.
    varies = any(a is not None and (needs_gradient(a) or not is_plain(a)) for a in request.arrays)
    if varies and request.options.operation.derivative is not None:
        return autograd.differentiably(request)
    with internals.below_autograd():
        return schemas.call_operator(request)


def _through(replayer: Replayer, parse: _Kernel, first: object, *given: Array) -> Array:
    """`first` is the operation, or a pair's keys."""
    if len(given) > schemas.FIXED_COUNT:
        given = schemas.fixed(given)
    return replayer.call(parse, first, *given)


def _fake(operation: Operation, *given: Array) -> Tensor:
    request = schemas.to_request(operation, *given)
    tokens.refuse_meta(request)
    problem = problem_of(request)
    like: Tensor = request.leading_array()
    return like.new_empty(problem.shape, dtype=getattr(torch, problem.dtype))


def _vmap(
    operation: Operation, info: batching.Info, dims: tuple[int | None, ...], *given: Array
) -> tuple[Tensor, int]:
    request = schemas.to_request(operation, *given)
    axes = schemas.arrays_in(schemas.by_name(dims))
    return batching.mapped(request, axes, info.batch_size, autograd.run), 0


def _register(
    name: str, schema: str, parse: _Kernel, fake: _Kernel, vmap: _Kernel, *bound: Operation
) -> None:
    # The tag makes Inductor leave an operator out of the CUDA graphs that it captures.
    for each, tags in ((name, ()), (name + schemas.UNCAPTURED, (torch.Tag.cudagraph_unsafe,))):
        _library.define(each + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        for key, replayer in _REPLAYERS.items():
            _library.impl(each, functools.partial(_through, replayer, parse, *bound), key)
        qualified = f"fastpe::{each}"
        torch.library.register_fake(qualified, functools.partial(fake, *bound), lib=_library)
        torch.library.register_vmap(qualified, functools.partial(vmap, *bound), lib=_library)


def _fake_pair(keys: Tensor, queries: Tensor, *rest: Array) -> tuple[Tensor, Tensor]:
    tokens.check_together(queries, keys)
    return _fake(ROTATE, queries, *rest), _fake(ROTATE, keys, *rest)


def _vmap_pair(info: batching.Info, dims: tuple[int | None, ...], *given: Array) -> Array:
    each = (_vmap(ROTATE, info, (dims[k], *dims[2:]), given[k], *given[2:]) for k in (1, 0))
    return tuple(zip(*each, strict=True))


_REPLAYERS = {"CompositeExplicitAutograd": Replayer(_serve_below), "Autograd": Replayer(_serve)}
for _operation in OPERATIONS.values():
    _register(_operation.name, schemas.SCHEMA, schemas.to_request, _fake, _vmap, _operation)
_register("rotate_qk", schemas.PAIR_SCHEMA, schemas.to_pair, _fake_pair, _vmap_pair)
