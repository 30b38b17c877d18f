"""Registering a PyTorch operator for each operation.

A compiled, traced or exported program can hold only operators, and not a Python function that
launches a kernel. So importing this module defines one for each row of `OPERATIONS`, and
`rotate_qk` for queries and keys together:

    program = torch.export.export(fastpe.nn.PositionalEncoding(), (torch.zeros(2, 16, 64),))
    program.graph  # It has one call of torch.ops.fastpe.add.

Each operator has a kernel at the dispatcher's autograd key and one below it, a fake kernel that
gives only the result's shape and dtype, and a `vmap` rule. The first two record and replay their
calls as the public functions do. `router.py` has those two, and `schemas.py` the arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .._call.names import Array
from .._call.operations import OPERATIONS, ROTATE
from .._call.request import Operation
from .._run import replay
from .._run.replay import Entry
from . import batching, router, schemas, tokens
from .state import is_exporting_onnx

_Kernel = Callable[..., Array]
_library = torch.library.Library("fastpe", "DEF")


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
    return tokens.empty(schemas.to_request(operation, *given))


def _vmap(
    operation: Operation, info: batching.Info, dims: tuple[int | None, ...], *given: Array
) -> tuple[Tensor, int]:
    request = schemas.to_request(operation, *given)
    axes = schemas.arrays_in(operation, schemas.by_name(operation, dims))
    return batching.mapped(request, axes, info.batch_size, schemas.call_operator), 0


def _register(name: str, schema: str, parse: _Kernel, fake: _Kernel, vmap: _Kernel) -> None:
    """Define an operator, and a copy of it for the calls that CUDA graphs cannot capture."""
    routes = {"CompositeExplicitAutograd": router.below_autograd, "Autograd": router.at_autograd}
    sizes_at = schemas.position_of_sizes(schema)
    # The tag makes Inductor leave an operator out of the CUDA graphs that it captures.
    for each, tags in ((name, ()), (name + schemas.UNCAPTURED, (torch.Tag.cudagraph_unsafe,))):
        _library.define(each + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        for key, route in routes.items():
            _library.impl(each, functools.partial(_kernel, Entry(parse, route), sizes_at), key)
        torch.library.register_fake(f"fastpe::{each}", fake, lib=_library)
        torch.library.register_vmap(f"fastpe::{each}", vmap, lib=_library)


def register(operation: Operation) -> None:
    bound = (functools.partial(each, operation) for each in (schemas.to_request, _fake, _vmap))
    _register(operation.name, schemas.schema(operation), *bound)


def _fake_pair(keys: Tensor, queries: Tensor, *rest: object) -> tuple[Tensor, ...]:
    tokens.check_together(queries, keys)
    return tuple(_fake(ROTATE, *each) for each in schemas.apart((keys, queries, *rest)))


def _vmap_pair(
    info: batching.Info, dims: tuple[int | None, ...], *given: Array
) -> tuple[object, ...]:
    """Map the rotations of q and k separately. The arguments start with k, the results with q."""
    # The lengths of one example's q and k decide where q starts.
    keys, queries = (
        each if dim is None else torch.empty(each.movedim(dim, 0).shape[1:], device="meta")
        for each, dim in zip(given[:2], dims[:2], strict=True)
    )
    pair = schemas.to_pair(keys, queries, *given[2:])
    results = []
    for request, source, axes in zip(pair, given[1::-1], schemas.apart(dims), strict=True):
        axes = schemas.arrays_in(ROTATE, schemas.by_name(ROTATE, axes))
        request = request.having(source=source)
        results.append(batching.mapped(request, axes, info.batch_size, schemas.call_operator))
    return tuple(results), (0, 0)


for _operation in OPERATIONS.values():
    register(_operation)
_register("rotate_qk", schemas.PAIR_SCHEMA, schemas.to_pair, _fake_pair, _vmap_pair)
