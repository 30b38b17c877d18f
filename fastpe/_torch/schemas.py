"""A request as the arguments of an operator, and back.

Saved programs hold these names, types and order, so they never change. A new argument goes at the
end, with a default.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _spec
from .._call.names import Array
from .._call.request import Arrays, Operation, Options, Request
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
SCHEMA = f"({', '.join(f'{kind} {name}' for name, kind in _ARGUMENTS.items())}) -> Tensor"


def to_arguments(request: Request) -> dict[str, object]:
    options, arrays = request.options, request.arrays
    encoding, scale = options.encoding, options.scale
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
        "encoding": None if isinstance(encoding, _spec.Learned) else encoding._text,
        "scale": scale,
        "axis": options.axis,
        "width": options.width,
        "dtype": options.dtype,
        "order": options.order,
        "padding_idx": options.padding_idx,
        "backend": options.backend,
    }


def by_name(given: tuple[Array, ...]) -> dict[str, Array]:
    return dict(zip(_ARGUMENTS, given, strict=False))


def arrays_in(named: dict[str, Array]) -> Arrays:
    """The tensors among the arguments, or what stands in their places."""
    return Arrays(**{field: named.get(field) for field in Arrays._fields})


def to_request(operation: Operation, *given: Array) -> Request:
    return from_arguments(operation, by_name(given))


def from_arguments(operation: Operation, named: dict[str, Array]) -> Request:
    encoding = _spec.LEARNED if named["encoding"] is None else _spec.parse(named["encoding"])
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
    )
    return Request(options, arrays_in(named), named["offset"])


def call_operator(request: Request) -> Tensor:
    operator = getattr(torch.ops.fastpe, request.options.operation.name).default
    result: Tensor = operator(**to_arguments(request))
    return result
