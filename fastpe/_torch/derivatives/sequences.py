"""The derivatives of an encoding that is added, appended or alone.

Each such operation is linear in its source, and its encoding depends on a table or on angles. So a
rule has only to say how the source reaches the result.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from ..._arrays.dtypes import short_name
from ..._arrays.torch import fresh
from ..._call.operations import ENCODE
from ..._call.request import Arrays, Layout, Request
from .. import tokens
from ..state import holds_values
from . import positions
from .site import Rule, Site, is_final, wide

_Linear = Callable[[Site, Tensor], Tensor]


def _scale(site: Site, tensor: Tensor) -> Tensor:
    scale, factor = site.request.options.scale, site.request.arrays.factor
    if factor is not None:  # which a GPU would round to a 16-bit tensor's type
        return tensor.to(wide(tensor.dtype)) * factor
    if scale == 1:
        return tensor
    if is_final() and holds_values(tensor):  # in huge pages, at a quarter of the time
        return torch.mul(tensor, scale, out=fresh(tensor.shape, tensor.dtype, tensor))
    return tensor * scale


def _sum_rows(values: Tensor, rows: Tensor, like: Layout, skipped: int | None = None) -> Tensor:
    """The gradient of `matrix[rows]`. A row outside the matrix, which gave NaN, adds nothing."""
    count, width = like.shape
    values, rows = values.reshape(-1, width), rows.reshape(-1).long()
    if not values.is_cpu:
        values = torch.where(((rows >= 0) & (rows < count))[:, None], values, 0)
    rows = rows.clamp(0, count - 1)
    skipped = -1 if skipped is None else skipped
    return torch.ops.aten.embedding_dense_backward(values, rows, count, skipped, False)


def _rows(matrix: Tensor, ids: Tensor) -> Tensor:
    return matrix[ids.long().clamp(0, matrix.shape[0] - 1)]


def _unscaled(site: Site) -> Tensor:
    """What the scale multiplies, which is the result's derivative with respect to it."""
    source, ids = site.request.arrays.source, site.request.arrays.ids
    return (source if ids is None else _rows(source, ids)).to(wide(source.dtype))


def _look_up(site: Site, tangent: Tensor) -> Tensor:
    ids, skipped = site.request.arrays.ids, site.request.options.padding_idx
    rows = _scale(site, _rows(tangent, ids))
    return rows if skipped is None else torch.where((ids != skipped)[..., None], rows, 0)


def _scatter(site: Site, gradient: Tensor) -> Tensor:
    ids, skipped = site.request.arrays.ids, site.request.options.padding_idx
    return _sum_rows(_scale(site, gradient), ids, site.layouts.source, skipped)


def _slope(site: Site, like: Tensor) -> Tensor:
    """The derivative of each column of the encoding with respect to its own angle."""
    request, problem = site.request, site.problem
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
    )
    return site.run(Request(options, Arrays(positions=where, mask=mask)))


def _masked(site: Site, values: Tensor) -> Tensor:
    live = tokens.of(site.problem, site.request, values.device).live()
    return values if live is None else torch.where(live, values, 0)


def _pull_encoding(site: Site, gradient: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
    if "table" not in wanted and "positions" not in wanted:
        return {}
    problem, device = site.problem, gradient.device
    encoded = gradient.narrow(-1, problem.copied, problem.encoded).to(wide(gradient.dtype))
    if "positions" in wanted:  # which are real, so there is no table
        slope, rates = _slope(site, gradient), positions.rates(site, device)
        return {"positions": positions.pull(site, encoded, slope, rates)}
    rows = tokens.positions(problem, site.request, device)
    each_row = _masked(site, encoded).sum_to_size(*rows.shape, problem.encoded)
    return {"table": _sum_rows(each_row, rows, site.layouts.table)}


def _push_encoding(site: Site, tangents: Arrays, zero: Tensor) -> Tensor | None:
    if tangents.table is not None:
        rows = tokens.positions(site.problem, site.request, zero.device)
        return _masked(site, tangents.table[rows.clamp(0, tangents.table.shape[0] - 1)])
    if tangents.positions is None:
        return None
    moved = positions.moved(site, tangents.positions, wide(zero.dtype))
    return _slope(site, zero) * (moved @ positions.rates(site, zero.device).to(moved.dtype))


def _rule(pull_source: _Linear, push_source: _Linear, source_keeps: tuple[str, ...] = ()) -> Rule:
    def pull(site: Site, gradient: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
        found = {"source": pull_source(site, gradient)} if "source" in wanted else {}
        if "factor" in wanted:
            found["factor"] = (gradient * _unscaled(site)).sum()
        return found | _pull_encoding(site, gradient, wanted)

    def push(site: Site, tangents: Arrays, zero: Tensor) -> Iterator[Tensor]:
        if tangents.source is not None:
            yield push_source(site, tangents.source)
        if tangents.factor is not None:
            yield _unscaled(site) * tangents.factor
        if (encoding := _push_encoding(site, tangents, zero)) is not None:
            yield torch.nn.functional.pad(encoding, (site.problem.copied, 0))

    keeps = {
        "source": ("factor", *source_keeps),
        "factor": ("source", *source_keeps),
        "table": positions.WHERE,
        "positions": positions.WHERE,
    }
    return Rule(pull, push, keeps)


SUM = _rule(_scale, _scale)
CONCATENATION = _rule(
    lambda site, gradient: gradient[..., : site.problem.copied],
    lambda site, tangent: torch.nn.functional.pad(tangent, (0, site.problem.encoded)),
)
LOOKUP = _rule(_scatter, _look_up, source_keeps=("ids",))
