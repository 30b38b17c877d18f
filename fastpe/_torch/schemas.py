"""Converting a request to the arguments of a PyTorch operator, and back.

An operator takes only tensors, numbers, strings and lists of them, so a `Request` is flattened.
The fields that an operation lists as its `schema` become arguments of the same names:

    fastpe::dropout(Tensor? source=None, Tensor? seed=None, int drop_below=0, float scale=1., ...)

An operation with no such list has the arguments of `shared_schema.py`.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .. import _spec
from .._arrays.torch import has_kernels
from .._call import operations
from .._call.inputs import INPUTS
from .._call.names import Array
from .._call.request import Arrays, Operation, Options, Pair, Request
from . import shared_schema
from .symbols import is_symbolic, with_varying_factors

#: The schema of `rotate_qk` has the keys, and then the arguments of the queries' rotation.
PAIR_SCHEMA = f"(Tensor keys, {shared_schema.DECLARED}) -> (Tensor, Tensor)"
#: Each operator has a copy whose name ends in this, which Inductor leaves out of CUDA graphs. It
#: takes the calls for which `reads_on_host` is true.
UNCAPTURED = "_uncaptured"


def _declared(field: str) -> str:
    """Return the declaration of an input, of a string, or of an option that is a number."""
    if field in INPUTS or field in ("encoding", "backend"):
        return f"{'Tensor' if field in INPUTS else 'str'}? {field}=None"
    default = Options._field_defaults[field]
    return f"{type(default).__name__} {field}={default}"


def schema(operation: Operation) -> str:
    own = operation.schema
    declared = shared_schema.DECLARED if own is None else ", ".join(map(_declared, own))
    return f"({declared}) -> ({', '.join(['Tensor'] * operation.results)})"


def to_arguments(request: Request) -> dict[str, object]:
    options, arrays, *_ = request = with_varying_factors(request)
    if options.operation.schema is None:
        return shared_schema.to_arguments(request)
    named = {f: getattr(arrays if f in INPUTS else options, f) for f in options.operation.schema}
    return named | {"encoding": options.encoding._text} if "encoding" in named else named


def by_name(operation: Operation, given: tuple[object, ...]) -> dict[str, Array]:
    """Return an operator's positional arguments by their names. Trailing ones may be missing."""
    return dict(zip(operation.schema or shared_schema.NAMES, given, strict=False))


def arrays_in(operation: Operation, named: dict[str, Array]) -> Arrays:
    """Return the tensor arguments, or one fact about each, as `Arrays`."""
    if operation.schema is None:
        return shared_schema.arrays_in(operation, named)
    return Arrays(**{name: named[name] for name in named if name in INPUTS})


def from_arguments(operation: Operation, named: dict[str, Array]) -> Request:
    if operation.schema is None:
        return shared_schema.from_arguments(operation, named)
    encoding = _spec.parse(named["encoding"]) if "encoding" in named else _spec.NO_ENCODING
    bare = Request(Options(operation, encoding), Arrays())
    return bare.having(**named | {"encoding": encoding})


def to_request(operation: Operation, *given: object) -> Request:
    return from_arguments(operation, by_name(operation, given))


def with_sizes_in_text(given: tuple[Array, ...], sizes_at: int) -> tuple[Array, ...]:
    """Return the arguments with `sizes` written into the encoding's text, unless one is symbolic.

    The native replay code cannot read a list, so a call that kept `sizes` would never be replayed.
    """
    names = shared_schema.NAMES
    changed, text_at = list(given), sizes_at - names.index("sizes") + names.index("encoding")
    if not any(map(is_symbolic, given[sizes_at])):
        changed[text_at] = _spec.parse(given[text_at], *given[sizes_at])._text
        changed[sizes_at] = None
    return tuple(changed)


def position_of_sizes(schema: str) -> int:
    """Return the index of the `sizes` argument, or the number of arguments if there is none."""
    arguments = schema.partition(") -> ")[0].split(", ")
    return next((k for k, each in enumerate(arguments) if " sizes=" in each), len(arguments))


def reads_on_host(request: Request) -> bool:
    """Return whether a GPU call would wait for values, or depend on host memory that may change.

    A CUDA graph refuses to capture the wait, and would freeze the host's values at those it saw.
    """
    options, arrays, like = request.options, request.arrays, request.like()
    if options.backend in ("cpu", "reference"):
        return True
    if not like.is_cpu:
        for each in arrays:
            if each is not None and each.is_cpu:
                return True
    if not options.encoding._follows_length:
        return False
    if options.backend == "portable" or not (has_kernels(like) or like.is_meta):
        return True
    dynamic = (options.encoding._scaling or {})["rope_type"] == "dynamic"
    return dynamic and (arrays.positions is not None or arrays.offsets is not None)


def _operator(name: str, request: Request) -> Callable[..., Array]:
    operator: Callable[..., Array] = getattr(
        torch.ops.fastpe, name + UNCAPTURED if reads_on_host(request) else name
    ).default
    return operator


def call_operator(request: Request) -> Tensor:
    result: Tensor = _operator(request.options.operation.name, request)(**to_arguments(request))
    return result


def to_pair(keys: Tensor, *given: object) -> Pair:
    return operations.paired(to_request(operations.ROTATE, *given), keys)


def apart(given: tuple[Array, ...]) -> list[tuple[Array, ...]]:
    """Split the arguments of `rotate_qk`, or one fact about each, into those of two rotations."""
    queries = by_name(operations.ROTATE, given[1:])
    keys = queries | {"source": given[0]}
    if "norm_weight" in queries:
        keys["norm_weight"] = queries.get("key_weight")
    return [
        tuple(None if n == "key_weight" else v for n, v in each.items()) for each in (queries, keys)
    ]


def call_pair_operator(queries: Request, keys: Tensor) -> tuple[Tensor, ...]:
    named = to_arguments(queries) | {"align": queries.options.align}
    results: tuple[Tensor, ...] = _operator("rotate_qk", queries)(keys, **named)
    return results
