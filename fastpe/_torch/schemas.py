"""Converting a request to the arguments of a PyTorch operator, and back.

An operator takes only tensors, numbers, strings and lists of them. So a `Request` is flattened into
one list of arguments that all operators share, with its encoding as text. For example,
`add_positional(x, offset=7)` becomes

    torch.ops.fastpe.add(source=x, offset=7, encoding="['Sinusoidal', {...}]", scale=1.0, ...)

Saved programs hold these names, types and order, so they never change. A new argument goes at the
end, with a default.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from .. import _spec
from .._arrays.torch import has_kernels
from .._call import operations, rotations
from .._call.names import Array
from .._call.request import Arrays, Operation, Options, Pair, Request
from ..encodings import RMSNorm, Rotary

_ARGUMENTS = {
    "source": "Tensor?",
    "table": "Tensor?",
    "positions": "Tensor?",
    "ids": "Tensor?",
    "mask": "Tensor?",
    "offsets": "Tensor?",
    "phase": "Tensor?",
    "offset": "SymInt",
    # This is the text of a `Spec`, or None for a learned table.
    "encoding": "str?",
    # For features this holds their amplitude. For a rotation it is 1, or -1 to undo the rotation.
    "scale": "float",
    "axis": "int",
    "width": "SymInt?",
    "dtype": "str?",
    "order": "int",
    "padding_idx": "int?",
    "backend": "str?",
}
#: These arguments were added after those above, so each has a default as well as a type.
_OPTIONAL = {
    "varying_scale": ("Tensor?", None),  # This holds a scale or an amplitude that is a tensor.
    "sizes": ("SymInt[]?", None),  # If these are given, `encoding` is the `Spec`'s template.
    "channel_axis": ("int?", None),
    "usual_axis": ("bool?", None),
    "extra_length": ("SymInt", 0),
    "threshold": ("int", 0),
    "seed": ("Tensor?", None),
    "norm": ("str?", None),  # This is the text of an `RMSNorm`.
    "norm_weight": ("Tensor?", None),
    "key_weight": ("Tensor?", None),
    "normed": ("Tensor?", None),
    # Programs that were saved without these two flags take a guess where they would now refuse.
    "same_length": ("bool", False),  # q and k must be equally long.
    "whole_head": ("bool", False),  # Without a `dim`, cos must not be half as wide as the head.
}
#: These fields of `Arrays` are passed in an argument of another name, as in the first release.
_RENAMED = {"cos": "table", "sin": "phase", "weights": "table", "factor": "varying_scale"}
# Any other new input gets an argument of its own, at the end.
_OPTIONAL |= {
    field: ("Tensor?", None) for field in Arrays._fields if field not in _ARGUMENTS | _RENAMED
}
_NAMES = (*_ARGUMENTS, *_OPTIONAL)
_DECLARED = ", ".join(
    [f"{kind} {name}" for name, kind in _ARGUMENTS.items()]
    + [f"{kind} {name}={default}" for name, (kind, default) in _OPTIONAL.items()]
)
#: The schema of `rotate_qk` has the keys, and then the arguments of the queries' rotation.
PAIR_SCHEMA = f"(Tensor keys, {_DECLARED}) -> (Tensor, Tensor)"
#: Each operator has a copy whose name ends in this, which Inductor leaves out of CUDA graphs. It
#: takes the calls for which `reads_on_host` is true.
UNCAPTURED = "_uncaptured"


def schema(results: int) -> str:
    return f"({_DECLARED}) -> ({', '.join(['Tensor'] * results)})"


def is_symbolic(number: float) -> bool:
    if torch.compiler.is_dynamo_compiling():  # Dynamo reports a symbolic number as int or float.
        return not torch.fx.experimental.symbolic_shapes.has_static_value(number)
    return isinstance(number, (torch.SymInt, torch.SymFloat))


def with_varying_factors(request: Request) -> Request:
    """Return the request with a symbolic scale or amplitude replaced by a 0-d tensor.

    A float argument would be compiled in as a constant. For a CUDA kernel the tensor is made on the
    GPU, where a CUDA graph can compute it anew at each replay.
    """
    like = request.like()
    for name in ("scale", "amplitude"):
        if is_symbolic(number := getattr(request.options, name)):
            request = request.having(**{name: 1.0})
            if number != 1:  # Under dynamic=True even the default is symbolic.
                device = like.device if like.is_cuda else "cpu"  # Other devices may lack float64.
                factor = torch.ones((), dtype=torch.float64, device=device) * number
                request = request.having(factor=factor)
    return request


def _encoding_arguments(encoding: _spec.Spec) -> dict[str, object]:
    if not encoding._computed:
        return {"encoding": None}
    for size in encoding._sizes:
        if is_symbolic(size):
            return {"encoding": encoding._template, "sizes": list(encoding._sizes)}
    return {"encoding": encoding._text}


def to_arguments(request: Request) -> dict[str, object]:
    options, arrays, *_ = with_varying_factors(request)
    encoding, scale = options.encoding, options.scale
    tensors = dict.fromkeys(("source", "table", "positions", "ids", "mask", "offsets", "phase"))
    for field, array in arrays.given():
        tensors[_RENAMED.get(field, field)] = array
    rare: dict[str, object] = {}
    if encoding._follows_length:
        rare["extra_length"] = options.extra_length
    if options.threshold:
        rare["threshold"] = options.threshold
    if options.norm is not None:
        rare["norm"] = options.norm._text
    if options.channel_axis != -1:
        rare |= {"channel_axis": options.channel_axis, "usual_axis": options.usual_axis}
    if isinstance(encoding, Rotary):
        scale = -1.0 if options.backwards else 1.0
        if arrays.cos is not None and encoding.dim is None:
            rare["whole_head"] = True
    elif encoding._of_points:
        scale = options.amplitude
    return {
        **tensors,
        "offset": request.offset,
        **_encoding_arguments(encoding),
        "scale": scale,
        "axis": options.axis,
        "width": options.width,
        "dtype": options.dtype,
        "order": options.order,
        "padding_idx": options.padding_idx,
        "backend": options.backend,
        **rare,
    }


def by_name(given: tuple[object, ...]) -> dict[str, Array]:
    """Return an operator's positional arguments by their names. Trailing ones may be missing."""
    return dict(zip(_NAMES, given, strict=False))


def with_sizes_in_text(given: tuple[Array, ...], sizes_at: int) -> tuple[Array, ...]:
    """Return the arguments with `sizes` written into the encoding's text, unless one is symbolic.

    The native replay code cannot read a list, so a call that kept `sizes` would never be replayed.
    """
    changed, text_at = list(given), sizes_at - _NAMES.index("sizes") + _NAMES.index("encoding")
    if not any(map(is_symbolic, given[sizes_at])):
        changed[text_at] = _spec.parse(given[text_at], *given[sizes_at])._text
        changed[sizes_at] = None
    return tuple(changed)


def position_of(name: str, schema: str) -> int:
    """Return the index of an argument. The pair's schema has the keys before all the others."""
    return _NAMES.index(name) + (schema == PAIR_SCHEMA)


def arrays_in(operation: Operation, named: dict[str, Array]) -> Arrays:
    """Return the tensor arguments as `Arrays`, undoing `_RENAMED` for this operation.

    `named` may also hold one fact about each argument, such as its mapped axis under `vmap`.
    """
    fields = {_RENAMED[field]: field for field in _RENAMED if field in operation.arguments}
    names = [name for name in named if name in Arrays._fields or name in fields]
    return Arrays(**{fields.get(name, name): named[name] for name in names})


def to_request(operation: Operation, *given: object) -> Request:
    return from_arguments(operation, by_name(given))


def from_arguments(operation: Operation, named: dict[str, Array]) -> Request:
    encoding: _spec.Spec = _spec.LEARNED
    if named.get("sizes") is not None:
        encoding = _spec.build(named["encoding"], named["sizes"])
    elif named["encoding"] is not None:
        encoding = _spec.parse(named["encoding"])
    if isinstance(encoding, Rotary) and named["table"] is not None and not named.get("whole_head"):
        encoding = rotations.of_whole_head(encoding, named["source"])
    scale, rotates, of_points = named["scale"], operation.rotates, encoding._of_points
    options = Options(
        operation,
        encoding,
        scale=1.0 if rotates or of_points else scale,
        amplitude=scale if of_points else 1.0,
        backwards=rotates and scale < 0,
        axis=named["axis"],
        width=named["width"],
        dtype=named["dtype"],
        order=named["order"],
        padding_idx=named["padding_idx"],
        backend=named["backend"],
        channel_axis=-1 if named.get("channel_axis") is None else named["channel_axis"],
        usual_axis=bool(named.get("usual_axis")),
        extra_length=named.get("extra_length", 0),
        threshold=named.get("threshold", 0),
        norm=cast(RMSNorm, _spec.parse(named["norm"])) if named.get("norm") else None,
        align=None if named.get("same_length") else "start",
    )
    return Request(options, arrays_in(operation, named), named["offset"])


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
    queries = by_name(given[1:])
    keys = queries | {"source": given[0]}
    if "norm_weight" in queries:
        keys["norm_weight"] = queries.get("key_weight")
    return [
        tuple(None if n == "key_weight" else v for n, v in each.items()) for each in (queries, keys)
    ]


def call_pair_operator(queries: Request, keys: Tensor) -> tuple[Tensor, ...]:
    named = to_arguments(queries) | {"same_length": queries.options.align is None}
    results: tuple[Tensor, ...] = _operator("rotate_qk", queries)(keys, **named)
    return results
