"""The derivatives of a hash grid's three operations, which are made of those same operations.

Each operation is one derivative of the same number, `sum(source * features)`:

    by the source       the features
    by params           the gradient of params, if the source is the features' gradient
    by the points       the gradient of the points

So a vjp puts the result's gradient in the place of that input, and takes the other derivatives. For
the points, that place is a *direction* along which the features are differentiated first. The
kernels take one direction, which is enough for second derivatives. With more, ordinary operations
take over.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from ..._arrays.dtypes import short_name
from ..._call import operations
from ..._call.names import Array
from ..._call.request import Arrays, Request
from ..._portable.hashing import Corners
from .. import portable
from .saved import Rule, SavedCall, is_final, wide

_INPUTS = ("positions", "params", "source", "level_weights", "direction")
_BY = {"hash": "source", "hash_scatter": "params", "hash_pullback": "positions"}


def _ordinary(request: Request, directions: Sequence[Tensor], field: str) -> Tensor:
    """Return what `_derivative` does, in PyTorch's operations, which take a level at a time."""
    arrays, grid, pieces = request.arrays, request.options.encoding, []
    like = arrays.params if field == "source" else arrays.source
    space, dtype, width = portable.space(like.device), wide(like.dtype), grid._features
    for k in range(len(grid._for_kernels)):
        corners = Corners(space, request, short_name(dtype), slice(k, k + 1))
        if field != "source":
            gradient = arrays.source.narrow(-1, k * width, width).to(dtype)[..., None, None, :]
        if field == "params":
            terms = (corners.weights(directions)[..., None] * gradient).reshape(-1, width)
            rows = corners.rows()
            terms = torch.where(corners.finite.expand(rows.shape).reshape(-1, 1), terms, 0)
            zeros = terms.new_zeros(corners.levels[0].rows, width)
            pieces.append(zeros.index_add(0, rows.reshape(-1), terms).reshape(-1))
        elif field == "source":
            rows = corners.table_rows(arrays.params)
            pieces.append((corners.weights(directions)[..., None] * rows).sum((-3, -2)))
        else:
            products = (corners.table_rows(arrays.params) * gradient).sum(-1)
            axes = range(arrays.positions.shape[-1])
            slopes = [(corners.weights(directions, [k]) * products).sum((-2, -1)) for k in axes]
            pieces.append(torch.stack(slopes, -1))
    return torch.stack(pieces).sum(0) if field == "positions" else torch.cat(pieces, -1)


def _needs_order(like: Tensor) -> bool:
    """Return whether the GPU's atomics, whose order varies, must give way to `index_add`."""
    return like.is_cuda and torch.are_deterministic_algorithms_enabled()


def _kernel(request: Request, field: str, count: int, *arrays: Tensor | None) -> Request:
    changes = dict(zip(_INPUTS, arrays, strict=True))
    return operations.hash_derivative(request.having(partial_rows=count, **changes), field)


def _derivative(
    saved: SavedCall, given: dict[str, Array], directions: Sequence[Tensor], field: str
) -> Tensor:
    """Differentiate `sum(source * features)` along each of the directions, and then by a field."""
    source, count = given["source"], 1
    if len(directions) > 1 or (field == "params" and _needs_order(source)):
        return _ordinary(saved.request.having(**given), directions, field)
    if field == "params" and source.is_cpu and is_final():
        # A table that is small beside the points is summed in several copies, for more threads.
        size = saved.options.encoding.size  # type: ignore[attr-defined]
        count = next((n for n in (8, 4, 2) if source.numel() >= 4 * n * size), 1)
    arrays = given | {"direction": directions[0] if directions else None}
    found: Tensor = saved.derived(_kernel, field, count, *map(arrays.get, _INPUTS))
    return found if count == 1 else found.view(count, -1).sum(0)


def _of_level_weights(saved: SavedCall, given: dict[str, Array], along: Sequence[Tensor]) -> Tensor:
    features = _derivative(saved, given | {"level_weights": None}, along, "source")
    is_finite, source = given["positions"].isfinite().all(-1, keepdim=True), given["source"]
    terms = source.to(wide(source.dtype)) * torch.where(is_finite, features, 0)
    levels, width = saved.layouts.level_weights.shape[0], saved.options.encoding._features
    return terms.reshape(-1, levels, width).sum((0, 2))


def _inputs(saved: SavedCall) -> tuple[dict[str, Array], str]:
    """Return the call's inputs by their fields, and the field by which it differentiates."""
    given = {name: getattr(saved.arrays, name) for name in _INPUTS}
    return given, _BY[saved.options.operation.name]


def _vjp(saved: SavedCall, gradient: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
    (given, by), found = _inputs(saved), {}
    own = [] if saved.layouts.direction is None else [given["direction"]]
    new = [gradient] if by == "positions" else []
    given |= {} if new else {by: gradient}
    for field in wanted:
        if field == "level_weights":
            found[field] = _of_level_weights(saved, given, own + new)
        elif field == "direction":
            found[field] = _derivative(saved, given, new, "positions")
        else:
            found[field] = _derivative(saved, given, own + new, field)
    return found


def _jvp(saved: SavedCall, tangents: Arrays, _zero: Tensor) -> Iterator[Tensor]:
    """The operations are linear in all their inputs but the points."""
    given, by = _inputs(saved)
    for field, tangent in tangents.given():
        changed = given if field == "positions" else given | {field: tangent}
        own = [] if changed["direction"] is None else [changed["direction"]]
        yield _derivative(saved, changed, own + [tangent] * (field == "positions"), by)


#: Only the gradient of the points depends on that input itself.
_KEEPS = {field: tuple(set(_INPUTS) - ({field} - {"positions"})) for field in _INPUTS}
RULE = Rule(_vjp, _jvp, _KEEPS, is_costly=True)
