"""A request as the arguments of an operator, and back.

Saved programs hold these names, types and order, so they never change. A new argument goes at the
end, with a default.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .. import _spec
from .._arrays.torch import has_kernels
from .._call import operations
from .._call.names import Array
from .._call.request import Arrays, Operation, Options, Pair, Request
from .._call.shapes import follows_length
from ..encodings import Rotary

_ARGUMENTS = {
    "source": "Tensor?",
    "table": "Tensor?",
    "positions": "Tensor?",
    "ids": "Tensor?",
    "mask": "Tensor?",
    "offsets": "Tensor?",
    "phase": "Tensor?",
    "offset": "SymInt",
    "encoding": "str?",  # a `Spec`'s text, or None for a learned table
    "scale": "float",  # for features, their amplitude; for a rotation, -1 to undo it
    "axis": "int",
    "width": "SymInt?",
    "dtype": "str?",
    "order": "int",
    "padding_idx": "int?",
    "backend": "str?",
}
#: These default to None. They hold what changes from one call of a compiled program to the next.
_VARYING = {
    "varying_scale": "Tensor?",  # `Arrays.factor`
    "sizes": "SymInt[]?",  # if given, `encoding` is the `Spec`'s template
}
#: These too, and are passed only for channels that are not last.
_CHANNELS = {"channel_axis": "int?", "usual_axis": "bool?"}
FIXED_COUNT = len(_ARGUMENTS)
_DECLARED = [f"{kind} {name}" for name, kind in _ARGUMENTS.items()]
_DECLARED += [f"{kind} {name}=None" for name, kind in (_VARYING | _CHANNELS).items()]
_DECLARED += ["SymInt extra_length=0"]
SCHEMA = f"({', '.join(_DECLARED)}) -> Tensor"
#: That of `rotate_qk`: the keys, and then the arguments of the queries' rotation.
PAIR_SCHEMA = f"(Tensor keys, {', '.join(_DECLARED)}) -> (Tensor, Tensor)"
#: Each operator has a twin with this ending, for the calls that `reads_on_host`.
UNCAPTURED = "_uncaptured"


def is_symbolic(number: float) -> bool:
    if torch.compiler.is_dynamo_compiling():  # which calls every one an int or a float
        return not torch.fx.experimental.symbolic_shapes.has_static_value(number)
    return isinstance(number, (torch.SymInt, torch.SymFloat))


def with_varying_factors(request: Request) -> Request:
    """A symbolic scale or amplitude becomes a tensor, since a float argument would be compiled in.

    For a CUDA kernel it is made on the GPU, where a CUDA graph can compute it anew at each replay.
    """
    for name, number in (
        ("scale", request.options.scale),
        ("amplitude", request.options.amplitude),
    ):
        if not is_symbolic(number):
            continue
        factor, like = None, request.leading_array()
        if number != 1:  # Under dynamic=True even the default is symbolic.
            device = like.device if like.is_cuda else "cpu"  # Other devices may lack float64.
            factor = torch.ones((), dtype=torch.float64, device=device) * number
        return request.having(**{name: 1.0}, factor=factor)
    return request


def _encoding_arguments(encoding: _spec.Spec) -> dict[str, object]:
    if isinstance(encoding, _spec.Learned):
        return {"encoding": None}
    for size in encoding._sizes:
        if is_symbolic(size):
            return {"encoding": encoding._template, "sizes": list(encoding._sizes)}
    return {"encoding": encoding._text}


def to_arguments(request: Request) -> dict[str, object]:
    options, arrays, *_ = with_varying_factors(request)
    encoding, scale = options.encoding, options.scale
    rare: dict[str, object] = {} if arrays.factor is None else {"varying_scale": arrays.factor}
    if follows_length(encoding):
        rare["extra_length"] = options.extra_length
    if options.channel_axis != -1:
        rare |= {"channel_axis": options.channel_axis, "usual_axis": options.usual_axis}
    if isinstance(encoding, Rotary):
        scale = -1.0 if options.backwards else 1.0
    elif isinstance(encoding, (_spec.Fourier, _spec.Nerf)):
        scale = options.amplitude
    return {
        "source": arrays.source,
        "table": arrays.table,
        "positions": arrays.positions,
        "ids": arrays.ids,
        "mask": arrays.mask,
        "offsets": arrays.offsets,
        "phase": arrays.phase,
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


def by_name(given: tuple[Array, ...]) -> dict[str, Array]:
    return dict(zip((*_ARGUMENTS, *_VARYING, *_CHANNELS, "extra_length"), given, strict=False))


def fixed(given: tuple[Array, ...]) -> tuple[Array, ...]:
    """The same call with the sizes in its encoding's text, so that it can be replayed."""
    named = by_name(given)
    sizes = named.get("sizes")
    if sizes is None or any(map(is_symbolic, sizes)):
        return given
    text = _spec.parse(named["encoding"], *sizes)._text
    return tuple((named | {"encoding": text, "sizes": None}).values())


def arrays_in(named: dict[str, Array]) -> Arrays:
    """The tensors among the arguments, or what stands in their places."""
    named = named | {"factor": named.get("varying_scale")}
    return Arrays(**{field: named.get(field) for field in Arrays._fields})


def to_request(operation: Operation, *given: Array) -> Request:
    return from_arguments(operation, by_name(given))


def from_arguments(operation: Operation, named: dict[str, Array]) -> Request:
    encoding: _spec.Spec = _spec.LEARNED
    if named.get("sizes") is not None:
        encoding = _spec.build(named["encoding"], named["sizes"])
    elif named["encoding"] is not None:
        encoding = _spec.parse(named["encoding"])
    scale, rotates = named["scale"], isinstance(encoding, Rotary)
    of_points = isinstance(encoding, (_spec.Fourier, _spec.Nerf))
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
    )
    return Request(options, arrays_in(named), named["offset"])


def reads_on_host(request: Request) -> bool:
    """Whether on a GPU it would wait for values, or depend on host memory that may change.

    A CUDA graph refuses the first, and would freeze the second.
    """
    options, arrays, like = request.options, request.arrays, request.leading_array()
    if options.backend in ("cpu", "reference"):
        return True
    if not like.is_cpu:
        for each in arrays:
            if each is not None and each.is_cpu:
                return True
    if not (isinstance(options.encoding, Rotary) and follows_length(options.encoding)):
        return False
    if options.backend == "portable" or not (has_kernels(like) or like.is_meta):
        return True
    dynamic = (options.encoding.scaling or {})["rope_type"] == "dynamic"
    return dynamic and (arrays.positions is not None or arrays.offsets is not None)


def _operator(name: str, request: Request) -> Callable[..., Array]:
    operator: Callable[..., Array] = getattr(
        torch.ops.fastpe, name + UNCAPTURED if reads_on_host(request) else name
    ).default
    return operator


def call_operator(request: Request) -> Tensor:
    result: Tensor = _operator(request.options.operation.name, request)(**to_arguments(request))
    return result


def to_pair(keys: Tensor, *given: Array) -> Pair:
    return operations.paired(to_request(operations.ROTATE, *given), keys)


def call_pair_operator(queries: Request, keys: Tensor) -> tuple[Tensor, ...]:
    results: tuple[Tensor, ...] = _operator("rotate_qk", queries)(keys, **to_arguments(queries))
    return results
