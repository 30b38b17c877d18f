"""Registering an operator for each operation, which is what compiled and saved programs call."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .._call.names import Array
from .._call.operations import OPERATIONS
from .._call.request import Operation
from .._run.execute import DIRECT
from .._run.replay import Miss, Replayer
from . import autograd, batching, internals, portable, replay, schemas, tokens
from .state import is_plain, needs_gradient

_library = torch.library.Library("fastpe", "DEF")


def _serve(miss: Miss) -> Array:
    """At the dispatcher's autograd key. A replay from here skips the second trip through it."""
    request = miss.request()
    if replay.can_record(miss, request):
        return miss.record(replay.perform)
    if portable.is_exporting():  # a program that was made earlier is being traced again
        return portable.evaluate(request, portable.onnx_constant)
    # While a graph is traced, a tensor may have a tangent that `needs_gradient` cannot see.
    varies = any(a is not None and (needs_gradient(a) or not is_plain(a)) for a in request.arrays)
    if varies and request.options.operation.derivative is not None:
        return autograd.differentiably(request)
    with internals.below_autograd():
        return schemas.call_operator(request)


def _through(replayer: Replayer, operation: Operation, *given: Array) -> Array:
    if len(given) > schemas.FIXED_COUNT:
        given = schemas.fixed(given)
    return replayer.call(schemas.to_request, operation, *given)


def _fake(operation: Operation, *given: Array) -> Tensor:
    request = schemas.to_request(operation, *given)
    tokens.refuse_meta(request)
    problem = tokens.problem_of(request)
    like: Tensor = request.leading_array()
    return like.new_empty(problem.shape, dtype=getattr(torch, problem.dtype))


def _vmap(
    operation: Operation, info: batching.Info, dims: tuple[int | None, ...], *given: Array
) -> tuple[Tensor, int]:
    request = schemas.to_request(operation, *given)
    axes = schemas.arrays_in(schemas.by_name(dims))
    return batching.mapped(request, axes, info.batch_size, autograd.run), 0


def _register(operation: Operation, with_autograd: Replayer) -> None:
    name, full_name, partial = operation.name, f"fastpe::{operation.name}", functools.partial
    _library.define(name + schemas.SCHEMA, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, partial(_through, DIRECT, operation), "CompositeExplicitAutograd")
    _library.impl(name, partial(_through, with_autograd, operation), "Autograd")
    torch.library.register_fake(full_name, partial(_fake, operation), lib=_library)
    torch.library.register_vmap(full_name, partial(_vmap, operation), lib=_library)


_WITH_AUTOGRAD = Replayer(_serve)
for _operation in OPERATIONS.values():
    _register(_operation, _WITH_AUTOGRAD)
