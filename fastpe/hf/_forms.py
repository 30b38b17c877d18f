"""A `Form` says how one kind of call of a model's apply function becomes a call of ours.

Apply functions differ in the order of their axes, in which channels they pair, and in which columns
of cos and sin they read. The probe finds a `Form` for each kind of call. From that and the shapes,
`planned` works out the views that fastpe needs, and `rotate` takes them and calls it:

    form = Form(axes=(0, 2))  # Llama's: x is (B, H, S, D), and cos and sin are (B, S, D).
    call = planned(form, [q.shape, k.shape], cos.shape)
    q, k = rotate(call, [q, k], [cos, sin])
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._call.names import ColumnLayout
from ..encodings import Rotary
from ..rotation import apply_rotary, apply_rotary_qk

#: The columns of cos and sin that a function may read. "channels" is one for each rotated channel,
#: and "pairs" one for each pair. The others take one for each pair from a table of the full width.
COLUMNS = ("channels", "first half", "even", "even cos and odd sin", "pairs")


class Form(NamedTuple):
    #: The axes of x along which the axes of the tables lie, without the channels.
    axes: tuple[int, ...]
    columns: str = "channels"
    layout: ColumnLayout = "halves"
    #: Whether the channels are first reordered from `a0 b0 a1 b1 ...` to `a0 a1 ... b0 b1 ...`.
    deinterleaves: bool = False
    sin_first: bool = False
    backwards: bool = False
    #: Which channels turn if x has more than the tables cover: the "first", the "last", or None if
    #: the function does not accept that.
    partial: str | None = None
    #: The axes of x along which a table of length 1 is shared.
    shared: tuple[int, ...] = ()
    #: The axis of x along which the tables may cover only the last tokens, as in DINOv3.
    prefixed: int | None = None
    #: Whether x is `(B, S, H * D)` and the tables are `(B, H, S, D)`, as in LTX-2.
    joins_heads: bool = False
    #: Whether a `(B, H, S, D)` view of `(B, S, H, D)` memory gives a result in that order too.
    keeps_order: bool = False


def unpacked(given: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """Returns how a function's table arguments hold cos and sin, and the two of them."""
    if len(given) == 2:
        return "apart", given
    if isinstance(given[0], Tensor) and given[0].is_complex():
        return "complex", torch.view_as_real(given[0].resolve_conj()).unbind(-1)
    return "pair", given[0] if type(given[0]) in (tuple, list) else ()


def _rotary(layout: ColumnLayout, dim: int, last: bool) -> Rotary:
    return Rotary(layout=layout, dim=dim, first=-dim if last else 0)


#: A call finds its recording sooner with the same `Rotary` than with an equal one.
_cached_rotary = functools.cache(_rotary)
_Step = Callable[[Tensor], Tensor]


class Call(NamedTuple):
    """A call of fastpe for particular shapes, with the steps before and after it."""

    rotary: Rotary
    seq_axis: int
    sin_first: bool
    for_inputs: list[_Step]
    for_cos: list[_Step]
    for_sin: list[_Step]
    for_results: list[_Step]


def _fits(form: Form, shape: Sequence[int], table: Sequence[int], dim: int) -> bool:
    for axis, size in zip(form.axes, table):  # noqa: B905 (dynamo)
        if axis == form.prefixed:
            if size > shape[axis]:
                return False
        elif not ((size == 1 and axis in form.shared) or size == shape[axis]):
            return False
    return shape[-1] == dim or (form.partial is not None and shape[-1] > dim)


def _transposed(x: Tensor) -> Tensor:
    return x.transpose(1, 2)


def _by_head(form: Form, shapes: list[Sequence[int]], table: Sequence[int]) -> Call | None:
    batch, heads, tokens, width = table
    if heads == 0 or shapes[0][-1] % heads or shapes[-1][-1] % heads:
        return None
    shapes = [(*shape[:-1], heads, shape[-1] // heads) for shape in shapes]
    call = planned(form._replace(joins_heads=False), shapes, (batch, tokens, heads, width))
    return call and call._replace(
        for_inputs=[lambda x: x.unflatten(-1, (heads, -1)), *call.for_inputs],
        for_cos=[_transposed, *call.for_cos],
        for_sin=[_transposed, *call.for_sin],
        for_results=[*call.for_results, lambda x: x.flatten(-2)],
    )


def _columns(form: Form, dim: int) -> tuple[list[_Step], list[_Step]]:
    """Returns the steps that take the columns which the function reads, from cos and from sin."""
    if form.columns == "first half":
        return [lambda cos: cos[..., : dim // 2]], [lambda sin: sin[..., : dim // 2]]
    if form.columns.startswith("even"):
        first = 0 if form.columns == "even" else 1
        return [lambda cos: cos[..., ::2]], [lambda sin: sin[..., first::2]]
    return [], []


def planned(
    form: Form, shapes: list[Sequence[int]], table: Sequence[int], transposed: bool = False
) -> Call | None:
    """Returns the call for inputs and tables of these shapes, or None if the form has none.

    `transposed` says that axes 1 and 2 of the inputs lie in memory the other way round.
    """
    if form.joins_heads:
        return _by_head(form, shapes, table)
    shape, rank = shapes[0], len(shapes[0])
    dim = int(table[-1]) * (2 if form.columns == "pairs" else 1)
    if dim == 0 or dim % 2 or not all(_fits(form, each, table, dim) for each in shapes):
        return None
    for_cos, for_sin = _columns(form, dim)
    for_sin += [torch.neg] if form.backwards else []
    if form.prefixed is not None:
        if shape[form.prefixed] != shapes[-1][form.prefixed]:
            return None
        # The tokens before the tables turn by an angle of 0, which is cheaper than joining them on.
        place = form.axes.index(form.prefixed)
        before = [0, 0] * (len(table) - 1 - place) + [shape[form.prefixed] - table[place], 0]
        for_cos.append(lambda cos: pad(cos, before, value=1.0))
        for_sin.append(lambda sin: pad(sin, before))

    along = [axis for k, axis in enumerate(form.axes) if table[k] != 1 or axis == form.prefixed]
    # fastpe takes the usual (batch, sequence, channels) as it is, which saves two views.
    as_it_is = rank == 4 and len(table) == 3 and form.axes[0] == 0
    seq_axis = form.axes[-1] if as_it_is or not along else along[-1]
    for_tables: list[_Step] = []
    if len(table) < rank and not as_it_is:
        spread = tuple([slice(None) if axis in form.axes else None for axis in range(rank - 1)])
        for_tables.append(lambda each: each[spread])

    for_inputs: list[_Step] = []
    for_results: list[_Step] = []
    if transposed and form.keeps_order and shape[-1] == dim:
        # fastpe's results are contiguous, so it is given the axes in the order of the memory.
        for_inputs, for_results, seq_axis = [_transposed], [_transposed], (0, 2, 1)[seq_axis]
        for_tables += [] if as_it_is else [_transposed]
    if form.deinterleaves:
        for_inputs.append(lambda x: x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2))
    make = _rotary if torch.compiler.is_compiling() else _cached_rotary
    rotary = make(form.layout, dim, form.partial == "last")
    for_cos, for_sin = for_cos + for_tables, for_sin + for_tables
    return Call(rotary, seq_axis, form.sin_first, for_inputs, for_cos, for_sin, for_results)


def rotate(
    call: Call,
    inputs: Sequence[Tensor],
    tables: Sequence[Tensor],
    alone: Callable[..., Any] = apply_rotary,
) -> Sequence[Tensor]:
    """Returns the rotated inputs. A single input is rotated by `alone`."""
    rotary, seq_axis, sin_first, for_inputs, for_cos, for_sin, for_results = call
    cos, sin = tables[::-1] if sin_first else tables
    for step in for_inputs:
        inputs = [step(x) for x in inputs]
    for step in for_cos:
        cos = step(cos)
    for step in for_sin:
        sin = step(sin)
    if len(inputs) == 1:
        results: Sequence[Tensor] = [alone(inputs[0], rotary, cos=cos, sin=sin, seq_axis=seq_axis)]
    else:
        results = apply_rotary_qk(inputs[0], inputs[1], rotary, cos=cos, sin=sin, seq_axis=seq_axis)
    for step in for_results:
        results = [step(each) for each in results]
    return results
