"""Each operation's derivatives, written with differentiable operations so that they nest.

An operation is linear in its source, and its code depends on a table or on angles. So a rule has
only to say how the source and the code reach the result; the code's own derivatives are shared.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _plan
from .._dispatch import run
from .._execute import at_its_length, follows_length
from .._request import Arrays, Request
from .._shapes import Layout, Problem, spread
from . import tokens
from .library import dtype_name, fresh, holds_values, transforms_active


class Site(NamedTuple):
    """A call that has been made, with those of its inputs that `saved` named."""

    request: Request
    problem: Problem
    layouts: Arrays


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _final() -> bool:
    """Whether what is computed now will not be differentiated or transformed in its turn."""
    return not (torch.is_grad_enabled() or forward_ad._current_level >= 0 or transforms_active())


def _scaled(tensor: Tensor, scale: float) -> Tensor:
    if scale == 1:
        return tensor
    if _final() and holds_values(tensor):  # in huge pages, at a quarter of the time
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


class Rule(NamedTuple):
    """How an operation uses its source and its code."""

    #: The source's gradient from the result's.
    pull_source: Callable[[Site, Tensor], Tensor] | None
    #: The result's tangent from the source's.
    push_source: Callable[[Site, Tensor], Tensor] | None
    #: For a gradient of each of these inputs, the inputs to keep.
    keeps: Mapping[str, tuple[str, ...]]


def _scale(site: Site, tensor: Tensor) -> Tensor:
    return _scaled(tensor, site.request.options.scale)


def _rotate(site: Site, tensor: Tensor, direction: int = 1) -> Tensor:
    scale = direction * site.request.options.scale
    result: Tensor = run(site.request.having(source=tensor, scale=scale))
    return result


def _look_up(site: Site, tangent: Tensor) -> Tensor:
    ids, skipped = site.request.arrays.ids, site.request.options.padding_idx
    rows = tangent[ids.long().clamp(0, tangent.shape[0] - 1)] * site.request.options.scale
    return rows if skipped is None else torch.where((ids != skipped)[..., None], rows, 0)


def _scatter(site: Site, gradient: Tensor) -> Tensor:
    options, ids = site.request.options, site.request.arrays.ids
    return _sum_rows(
        _scaled(gradient, options.scale), ids, site.layouts.source, options.padding_idx
    )


_WHERE = ("positions", "mask", "offsets")
_CODE = {"table": _WHERE, "positions": _WHERE}
_FEATURES = ("positions", "table", "phase")

RULES = {
    "add": Rule(_scale, _scale, _CODE),
    "concat": Rule(
        lambda site, gradient: gradient[..., : site.problem.copied],
        lambda site, tangent: torch.nn.functional.pad(tangent, (0, site.problem.coded)),
        _CODE,
    ),
    "embed": Rule(_scatter, _look_up, {"source": ("ids",), **_CODE}),
    "encode": Rule(None, None, _CODE),
    "rotate": Rule(
        lambda site, gradient: _rotate(site, gradient, -1),
        _rotate,
        {"source": _WHERE, "positions": ("source", *_WHERE)},
    ),
    "features": Rule(None, None, dict.fromkeys(_FEATURES, _FEATURES)),
}


def saved(operation: str, varying: Collection[str]) -> set[str]:
    return {name for field in varying for name in RULES[operation].keeps.get(field, ())}


def _rates(site: Site, device: torch.device) -> Tensor:
    """Radians per coordinate, `(coordinates, columns)`."""
    request = site.request
    if follows_length(request.options.encoding):
        request = at_its_length(site.problem, request)
    return tokens.waves(site.problem, request, device)[0]


def _slope(site: Site, like: Tensor) -> Tensor:
    """The derivative of each column of the code with respect to its own angle."""
    request, problem, order = site.request, site.problem, site.request.options.order + 1
    if request.options.operation == "features":
        points = request.arrays.positions
        return run(request.having(positions=points.to(_wide(points.dtype)), order=order))
    positions, mask = (
        tokens.positions(problem, request, like.device),
        tokens.spread(problem, request, "mask"),
    )
    if mask is not None:
        tail = positions.shape[mask.ndim :]
        lead = torch.broadcast_shapes(positions.shape[: mask.ndim], mask.shape)
        positions = positions.expand(*lead, *tail)
    options = request.options._replace(
        operation="encode",
        axis=problem.counted[-1] if problem.counted else -1,
        width=problem.coded,
        dtype=dtype_name(_wide(like.dtype)),
        order=order,
    )
    return run(Request(options, Arrays(positions=positions, mask=mask)))


def _quarter_turned(site: Site) -> tuple[Tensor, Tensor]:
    """A rotation's derivative with respect to each channel's angle, and that angle's rate."""
    x, problem, options = site.request.arrays.source, site.problem, site.request.options
    rates = _rates(site, x.device)[0, : problem.coded // 2] * options.scale
    turned = _rotate(site, x.to(_wide(x.dtype)))[..., : problem.coded]
    if options.encoding.layout == "halves":
        first, second = turned.chunk(2, dim=-1)
        return torch.cat([-second, first], dim=-1), rates.repeat(2)
    pairs = torch.stack([-turned[..., 1::2], turned[..., ::2]], dim=-1)
    return pairs.reshape(turned.shape), rates.repeat_interleave(2)


def _table_rows(site: Site, device: torch.device) -> tuple[Tensor, Tensor | None]:
    problem, request = site.problem, site.request
    return tokens.positions(problem, request, device), tokens.unmasked(problem, request, device)


def _pull_features(site: Site, gradient: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
    request, problem, found = site.request, site.problem, {}
    points, weights = request.arrays.positions, request.arrays.table
    coded, fused = (
        gradient.narrow(-1, problem.copied, problem.coded),
        _plan.fuses(points.shape[-1], points.is_cuda),
    )
    if "positions" in wanted and fused and _final():
        found["positions"] = run(request.having(operation="pullback", source=coded))
    if missing := set(wanted) - set(found):
        angles = coded * _slope(site, gradient)
        rates, _, rows = tokens.waves(problem, request, gradient.device)
        flat = angles.reshape(-1, problem.coded)
        if "positions" in missing:
            found["positions"] = angles @ rates.T.to(angles.dtype)
        if "table" in missing:
            columns = flat.T @ points.reshape(-1, points.shape[-1]).to(flat.dtype)
            found["table"] = columns.new_zeros(weights.shape).index_add(0, rows, columns)
        if "phase" in missing:
            each = flat.new_zeros(weights.shape[0]).index_add(0, rows, flat.sum(0))
            found["phase"] = each.sum_to_size(site.layouts.phase.shape)
    if "positions" in wanted and problem.copied:
        found["positions"] = found["positions"] + gradient[..., : problem.copied]
    return found


def pull(site: Site, gradient: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
    """The gradients of the wanted inputs."""
    problem, operation = site.problem, site.request.options.operation
    if operation == "features":
        return _pull_features(site, gradient, wanted)
    found, rule = {}, RULES[operation].pull_source
    if "source" in wanted and rule:
        found["source"] = rule(site, gradient)
    first = 0 if operation == "rotate" else problem.copied
    if "table" in wanted or "positions" in wanted:
        coded = gradient.narrow(-1, first, problem.coded).to(_wide(gradient.dtype))
    if "table" in wanted:
        rows, live = _table_rows(site, gradient.device)
        coded = coded if live is None else torch.where(live[..., None], coded, 0)
        coded = coded.sum_to_size(*rows.shape, problem.coded)
        found["table"] = _sum_rows(coded, rows, site.layouts.table)
    if "positions" in wanted:
        if operation == "rotate":
            slope, rates = _quarter_turned(site)
            rates = rates[None]
        else:
            slope, rates = _slope(site, gradient), _rates(site, gradient.device)
        each = (coded.sum_to_size(slope.shape) * slope) @ rates.T.to(slope.dtype)
        given = spread(problem, "positions", site.request.arrays.positions)
        each = each if problem.coordinates else each.squeeze(-1)
        found["positions"] = each.sum_to_size(given.shape).reshape(site.layouts.positions.shape)
    return found


def _push_code(site: Site, tangents: Any, like: Tensor) -> Tensor | None:
    problem, request, device = site.problem, site.request, like.device
    wide = _wide(like.dtype)
    if request.options.operation == "features":
        rates, _, rows = tokens.waves(problem, request, device)
        points, angles = request.arrays.positions.to(wide), like.new_zeros((), dtype=wide)
        if tangents.positions is not None:
            angles = angles + tangents.positions.to(wide) @ rates.to(wide)
        if tangents.table is not None:
            angles = angles + points @ tangents.table.to(wide)[rows].T
        if tangents.phase is not None:
            angles = angles + tangents.phase.to(wide).expand(site.layouts.table.shape[0])[rows]
        return _slope(site, like) * angles
    if tangents.table is not None:
        rows, live = _table_rows(site, device)
        code = tangents.table[rows.clamp(0, tangents.table.shape[0] - 1)]
        return code if live is None else torch.where(live[..., None], code, 0)
    if tangents.positions is None:
        return None
    moved = spread(problem, "positions", tangents.positions).to(wide)
    moved = moved if problem.coordinates else moved[..., None]
    if request.options.operation == "rotate":
        slope, rates = _quarter_turned(site)
        return slope * (moved * rates.to(wide))
    return _slope(site, like) * (moved @ _rates(site, device).to(wide))


def push(site: Site, tangents: Arrays) -> Tensor:
    """The result's tangent."""
    problem, operation = site.problem, site.request.options.operation
    some = next(each for each in tangents if each is not None)
    like = some.new_zeros((), dtype=getattr(torch, problem.dtype))
    terms, rule = [], RULES[operation].push_source
    if tangents.source is not None and rule:
        terms.append(rule(site, tangents.source))
    if (code := _push_code(site, tangents, like)) is not None:
        sides = (0, problem.copied) if operation == "rotate" else (problem.copied, 0)
        terms.append(torch.nn.functional.pad(code, sides))
    if operation == "features" and problem.copied:
        terms.append(torch.nn.functional.pad(tangents.positions, (0, problem.coded)))
    # The sum is never an input's own tangent, which a later in-place operation would change.
    return sum(terms, like).to(like.dtype).expand(problem.shape).contiguous()
