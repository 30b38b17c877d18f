"""A `Form` says how one kind of call of a model's apply function becomes a call of ours.

Apply functions differ in the order of their axes, in which channels they pair, and in which columns
of cos and sin they read. The probe finds a `Form` for each kind of call, and `rotate` follows it:

    form = Form(axes=(0, 2))  # Llama's: x is (B, H, S, D), and cos and sin are (B, S, D).
    q, k = rotate(form, [q, k], [cos, sin], fused)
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
from ..rotary import apply_rotary, apply_rotary_qk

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


_cached_rotary = functools.cache(_rotary)


def _fits(form: Form, x: Tensor, table: Tensor, dim: int) -> bool:
    for axis, size in zip(form.axes, table.shape):  # noqa: B905 (dynamo)
        if axis == form.prefixed:
            if size > x.shape[axis]:
                return False
        elif not ((size == 1 and axis in form.shared) or size == x.shape[axis]):
            return False
    return x.shape[-1] == dim or (form.partial is not None and x.shape[-1] > dim)


def _are_transposed(inputs: list[Tensor], dim: int) -> bool:
    """Returns whether they all lie in memory as `(B, S, H, dim)`, with several tokens."""
    return all(
        x.shape[2] > 1 and x.shape[3] == dim and 0 < x.stride(1) <= x.stride(2) for x in inputs
    )


def fused(inputs: list[Tensor], rotary: Rotary, **more: Any) -> Sequence[Tensor]:
    """Rotates one or two tensors in one launch."""
    if len(inputs) == 1:
        return [apply_rotary(inputs[0], rotary, **more)]
    return apply_rotary_qk(inputs[0], inputs[1], rotary, **more)


def _by_head(
    form: Form, inputs: list[Tensor], tables: Sequence[Tensor], run: Callable[..., Any]
) -> Sequence[Tensor] | None:
    heads = tables[0].shape[1]
    if heads == 0 or inputs[0].shape[-1] % heads or inputs[-1].shape[-1] % heads:
        return None
    inputs = [x.unflatten(-1, (heads, -1)) for x in inputs]
    tables = [each.transpose(1, 2) for each in tables]
    found = rotate(form._replace(joins_heads=False), inputs, tables, run)
    return found and [each.flatten(-2) for each in found]


def rotate(
    form: Form, inputs: list[Tensor], tables: Sequence[Tensor], run: Callable[..., Any]
) -> Sequence[Tensor] | None:
    """Rotates the inputs with `run`, or returns None if the form does not cover their shapes."""
    if form.joins_heads:
        return _by_head(form, inputs, tables, run)
    cos, sin = tables[::-1] if form.sin_first else tables
    dim = cos.shape[-1] * (2 if form.columns == "pairs" else 1)
    if cos.shape != sin.shape or dim == 0 or dim % 2:
        return None
    for x in inputs:
        if not _fits(form, x, cos, dim):
            return None
    if form.columns == "first half":
        cos, sin = cos[..., : dim // 2], sin[..., : dim // 2]
    elif form.columns.startswith("even"):
        cos, sin = cos[..., ::2], sin[..., ::2] if form.columns == "even" else sin[..., 1::2]
    rank = inputs[0].ndim
    # fastpe takes the usual (batch, sequence, channels) as it is, which saves two views.
    is_usual = rank == 4 and cos.ndim == 3 and form.axes[0] == 0 and form.prefixed is None
    if cos.ndim < rank and not is_usual:
        spread = tuple([slice(None) if axis in form.axes else None for axis in range(rank - 1)])
        cos, sin = cos[spread], sin[spread]
    if form.prefixed is not None:
        if inputs[0].shape[form.prefixed] != inputs[-1].shape[form.prefixed]:
            return None
        # The tokens before the tables turn by an angle of 0, which is cheaper than joining them on.
        missing = inputs[0].shape[form.prefixed] - cos.shape[form.prefixed]
        before = [0, 0] * (rank - 1 - form.prefixed) + [missing, 0]
        cos, sin = pad(cos, before, value=1.0), pad(sin, before)
    if form.deinterleaves:
        inputs = [x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in inputs]
    make = _rotary if torch.compiler.is_compiling() else _cached_rotary
    rotary = make(form.layout, int(dim), form.partial == "last")
    along = form.axes if is_usual else [k for k in form.axes if cos.shape[k] != 1] or form.axes
    sin = -sin if form.backwards else sin
    if not (form.keeps_order and _are_transposed(inputs, dim)):
        return run(inputs, rotary, cos=cos, sin=sin, seq_axis=along[-1])
    # fastpe's results are contiguous, so it is given the axes in the order of the memory.
    inputs = [x.transpose(1, 2) for x in inputs]
    cos, sin = (cos, sin) if is_usual else (cos.transpose(1, 2), sin.transpose(1, 2))
    found = run(inputs, rotary, cos=cos, sin=sin, seq_axis=(0, 2, 1)[along[-1]])
    return [each.transpose(1, 2) for each in found]
