"""The derivatives of an encoding that is added, appended or alone.

Each such operation is linear in its source, and its encoding depends on a table or on angles. So a
rule has only to say how the source reaches the result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from fastpe_kernels.cpu.memory import HUGE_PAGE

from ..._arrays.dtypes import short_name
from ..._arrays.torch import fresh
from ..._call.operations import ENCODE
from ..._call.request import Arrays, Request
from .. import tokens
from ..state import holds_values
from . import lookups, positions
from .dropout import dropped
from .saved import Rule, SavedCall, is_final, wide

_Linear = Callable[[SavedCall, Tensor], Tensor]


def _scale(saved: SavedCall, tensor: Tensor) -> Tensor:
    """Multiply a gradient or a tangent by the call's scale."""
    scale, factor = saved.options.scale, saved.arrays.factor
    # A GPU would round a 0-d factor to the dtype of a 16-bit tensor, so the tensor is widened
    # first.
    if factor is not None:
        return tensor.to(wide(tensor.dtype)) * factor
    if scale == 1:
        return tensor
    # `fresh` allocates in huge pages, with which the product takes a quarter of the time.
    is_large = type(count := tensor.numel()) is int and count >= HUGE_PAGE // 2
    if is_large and is_final() and holds_values(tensor):
        return torch.mul(tensor, scale, out=fresh(tensor.shape, tensor.dtype, tensor))
    return tensor * scale


def _unscaled(saved: SavedCall) -> Tensor:
    """Return the rows that the scale multiplies, which are the result's derivative by the scale."""
    source, ids = saved.arrays.source, saved.arrays.ids
    return (source if ids is None else lookups.rows(source, ids)).to(wide(source.dtype))


def _look_up(saved: SavedCall, tangent: Tensor) -> Tensor:
    """Return the jvp of the embedding lookup, in which the row `padding_idx` is a constant."""
    ids, skipped = saved.arrays.ids, saved.options.padding_idx
    rows = _scale(saved, lookups.rows(tangent, ids))
    return rows if skipped is None else torch.where((ids != skipped)[..., None], rows, 0)


def _scatter(saved: SavedCall, gradient: Tensor) -> Tensor:
    """Return the vjp of the embedding lookup, which is the gradient of the embedding matrix."""
    ids, skipped = saved.arrays.ids, saved.options.padding_idx
    return lookups.sum_rows(gradient, ids, saved.layouts.source, skipped, ids.is_cpu)


def _slope(saved: SavedCall, like: Tensor) -> Tensor:
    """Return the derivative of each column of the encoding with respect to its own angle."""
    request, problem = saved.request, saved.problem
    where = tokens.positions(problem, request, like.device)
    if (mask := tokens.of(problem, request, like.device).given("mask")) is not None:
        lead = torch.broadcast_shapes(where.shape[: mask.ndim], mask.shape)
        where = where.expand(*lead, *where.shape[mask.ndim :])
    options = request.options._replace(
        operation=ENCODE,
        axis=problem.counted[-1] if problem.counted else -1,
        width=problem.encoded,
        dtype=short_name(wide(like.dtype)),
        order=request.options.order + 1,
        drop_below=0,
    )
    return saved.run(Request(options, Arrays(positions=where, mask=mask)))


def _masked(saved: SavedCall, values: Tensor) -> Tensor:
    """Return the values with zeros for the tokens that get no encoding."""
    live = tokens.of(saved.problem, saved.request, values.device).live()
    return values if live is None else torch.where(live, values, 0)


@functools.cache
def _other_axes(axis: int, count: int) -> tuple[int, ...]:
    """Return all of `count` axes but one. Caching them saves 2% of a small training call."""
    return *range(axis), *range(axis + 1, count)


def _of_table(saved: SavedCall, gradient: Tensor) -> Tensor:
    problem, given = saved.problem, saved.layouts
    encoded = gradient.narrow(-1, problem.copied, problem.encoded) if problem.copied else gradient
    dtype = torch.float64 if problem.dtype == "float64" else torch.float32
    if given.positions is given.offsets is given.mask is None and 0 not in problem.shape:
        # The tokens take consecutive rows, so the gradient is their sum with zeros around it.
        (axis,), first, count = problem.counted, saved.offset, len(problem.tokens)
        rows = encoded.sum(_other_axes(axis, count), dtype=dtype) if count > 1 else encoded
        unused = given.table.shape[0] - first - problem.tokens[axis]
        return torch.constant_pad_nd(rows, (0, 0, first, unused))
    where = tokens.positions(problem, saved.request, gradient.device)
    each_row = _masked(saved, encoded.to(dtype)).sum_to_size(*where.shape, problem.encoded)
    return lookups.sum_rows(each_row, where, given.table)


def _of_positions(saved: SavedCall, gradient: Tensor) -> Tensor:
    encoded = gradient.narrow(-1, saved.problem.copied, saved.problem.encoded)
    slope, rates = _slope(saved, gradient), positions.rates(saved, gradient.device)
    return positions.vjp(saved, encoded.to(wide(gradient.dtype)), slope, rates)


def _encoding_jvp(saved: SavedCall, tangents: Arrays, zero: Tensor) -> Tensor | None:
    if tangents.table is not None:
        rows = tokens.positions(saved.problem, saved.request, zero.device)
        return _masked(saved, lookups.rows(tangents.table, rows))
    if tangents.positions is None:
        return None
    moved = positions.spread_tangent(saved, tangents.positions, wide(zero.dtype))
    return _slope(saved, zero) * (moved @ positions.rates(saved, zero.device).to(moved.dtype))


def _rule(
    source_vjp: _Linear | None, source_jvp: _Linear, source_keeps: tuple[str, ...] = ()
) -> Rule:
    """Return the rule of an operation, given the vjp and the jvp of its source.

    The vjp gets a gradient that is scaled already, and None passes that on. `source_keeps` names
    any further inputs that the two read.
    """

    def vjp(saved: SavedCall, gradient: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
        options, found = saved.options, {}
        is_scaled = options.scale != 1 or saved.arrays.factor is not None
        if options.drop_below and wanted == ("source",) and saved.arrays.factor is None:
            # The scale can go in the same pass.
            gradient, is_scaled = dropped(saved, gradient, options.scale), False
        elif options.drop_below:
            gradient = dropped(saved, gradient)
        if "source" in wanted:
            scaled = _scale(saved, gradient) if is_scaled else gradient
            found["source"] = scaled if source_vjp is None else source_vjp(saved, scaled)
        if "factor" in wanted:
            found["factor"] = (gradient * _unscaled(saved)).sum()
        if "table" in wanted:
            found["table"] = _of_table(saved, gradient)
        if "positions" in wanted:  # Only real positions have a gradient, and they index no table.
            found["positions"] = _of_positions(saved, gradient)
        return found

    def jvp(saved: SavedCall, tangents: Arrays, zero: Tensor) -> Iterator[Tensor]:
        if tangents.source is not None:
            yield source_jvp(saved, tangents.source)
        if tangents.factor is not None:
            yield _unscaled(saved) * tangents.factor
        if (encoding := _encoding_jvp(saved, tangents, zero)) is not None:
            yield torch.nn.functional.pad(encoding, (saved.problem.copied, 0))

    keeps = {
        "source": ("factor", *source_keeps),
        "factor": ("source", *source_keeps),
        "table": positions.WHERE,
        "positions": positions.WHERE,
    }
    return Rule(vjp, jvp, {field: (*names, "seed") for field, names in keeps.items()})


SUM = _rule(None, _scale)
CONCATENATION = _rule(
    lambda saved, gradient: gradient[..., : saved.problem.copied],
    lambda saved, tangent: torch.nn.functional.pad(tangent, (0, saved.problem.encoded)),
)
LOOKUP = _rule(_scatter, _look_up, source_keeps=("ids",))
