"""The one list of arguments that the operators of most operations share.

Saved programs hold these names, types and order, so they never change, even where fastpe has since
come to use other names. A new argument goes at the end, with a default. A new operator lists its
own arguments instead, in `Operation.schema`. `add_positional(x, offset=7)` becomes

    torch.ops.fastpe.add(source=x, offset=7, encoding="['Sinusoidal', {...}]", scale=1.0, ...)
"""

from __future__ import annotations

from typing import cast

from .. import _spec
from .._call import operations, rotations
from .._call.names import Array
from .._call.request import Arrays, Operation, Options, Request
from ..encodings import RMSNorm, Rotary
from .symbols import is_symbolic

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
    # In a norm's backward pass, this holds `Options.partial_rows`.
    "width": "SymInt?",
    "dtype": "str?",
    "order": "int",
    "padding_idx": "int?",
    "backend": "str?",
}
#: Each of these has a default as well as a type.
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
    # Programs that were saved without these two take a guess where they would now refuse.
    "align": ("str?", '"start"'),
    "whole_head": ("bool", False),  # Without a `dim`, cos must not be half as wide as the head.
    "level_weights": ("Tensor?", None),
    "variance": ("Tensor?", None),
}
#: These fields of `Arrays` are passed in an argument of another name.
_RENAMED = {"factor": "varying_scale", "key_norm_weight": "key_weight", "norm_input": "normed"}
#: These borrow the argument of another field, in the operations that list them as `arguments`.
_BORROWED = {"cos": "table", "sin": "phase", "fourier_weights": "table"}
_ARGUMENT_OF = _RENAMED | _BORROWED
# Any other new input gets an argument at the end, unless an operation lists it in its `schema`.
_PLACED = {*_ARGUMENTS, *_ARGUMENT_OF}.union(
    *(o.schema or () for o in operations.OPERATIONS.values())
)
_OPTIONAL |= {field: ("Tensor?", None) for field in Arrays._fields if field not in _PLACED}
NAMES = (*_ARGUMENTS, *_OPTIONAL)
DECLARED = ", ".join(
    [f"{kind} {name}" for name, kind in _ARGUMENTS.items()]
    + [f"{kind} {name}={default}" for name, (kind, default) in _OPTIONAL.items()]
)


def _encoding_arguments(encoding: _spec.Spec) -> dict[str, object]:
    if not encoding._computed:
        return {"encoding": None}
    for size in encoding._sizes:
        if is_symbolic(size):
            return {"encoding": encoding._template, "sizes": list(encoding._sizes)}
    return {"encoding": encoding._text}


def to_arguments(request: Request) -> dict[str, object]:
    options, arrays, *_ = request
    encoding, scale = options.encoding, options.scale
    tensors = dict.fromkeys(("source", "table", "positions", "ids", "mask", "offsets", "phase"))
    for field, array in arrays.given():
        tensors[_ARGUMENT_OF.get(field, field)] = array
    rare: dict[str, object] = {}
    if encoding._follows_length:
        rare["extra_length"] = options.extra_length
    if options.drop_below:
        rare["threshold"] = options.drop_below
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
        "width": options.width if arrays.norm_input is None else options.partial_rows,
        "dtype": options.dtype,
        "order": options.order,
        "padding_idx": options.padding_idx,
        "backend": options.backend,
        **rare,
    }


def arrays_in(operation: Operation, named: dict[str, Array]) -> Arrays:
    """Return the tensor arguments as `Arrays`, by the fields that they have in this operation.

    `named` may also hold one fact about each argument, such as its mapped axis under `vmap`.
    """
    used = [*_RENAMED, *(field for field in _BORROWED if field in operation.arguments)]
    fields = {_ARGUMENT_OF[field]: field for field in used}
    names = [name for name in named if name in Arrays._fields or name in fields]
    return Arrays(**{fields.get(name, name): named[name] for name in names})


def from_arguments(operation: Operation, named: dict[str, Array]) -> Request:
    encoding: _spec.Spec = _spec.LEARNED
    if named.get("sizes") is not None:
        encoding = _spec.build(named["encoding"], named["sizes"])
    elif named["encoding"] is not None:
        encoding = _spec.parse(named["encoding"])
    if isinstance(encoding, Rotary) and named["table"] is not None and not named.get("whole_head"):
        encoding = rotations.of_whole_head(encoding, named["source"])
    scale, rotates, of_points = named["scale"], operation.rotates, encoding._of_points
    is_pullback = named.get("normed") is not None
    if operation is operations.ROTATE and named.get("norm"):
        operation = operations.NORMED_ROTATE
    options = Options(
        operation,
        encoding,
        scale=1.0 if rotates or of_points else scale,
        amplitude=scale if of_points else 1.0,
        backwards=rotates and scale < 0,
        axis=named["axis"],
        width=None if is_pullback else named["width"],
        partial_rows=named["width"] if is_pullback else 1,
        dtype=named["dtype"],
        order=named["order"],
        padding_idx=named["padding_idx"],
        backend=named["backend"],
        channel_axis=-1 if named.get("channel_axis") is None else named["channel_axis"],
        usual_axis=bool(named.get("usual_axis")),
        extra_length=named.get("extra_length", 0),
        drop_below=named.get("threshold", 0),
        norm=cast(RMSNorm, _spec.parse(named["norm"])) if named.get("norm") else None,
        align=named.get("align", "start"),
    )
    return Request(options, arrays_in(operation, named), named["offset"])
