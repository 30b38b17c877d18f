"""Reads the values of ids, positions and offsets on the host, to check them or find their range."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from .._arrays.registry import host_values
from .._call import values
from .._call.names import Array
from .._call.request import Problem, Request
from .._call.shapes import looks_up, spread


def _values_of(problem: Problem, request: Request, field: str) -> Array:
    """Returns a per-token input as a NumPy array that broadcasts over the tokens, or None.

    Each axis of stride 0 is cut to size 1, because a broadcast array may stand for more values than
    could ever be read.
    """
    array = getattr(request.arrays, field)
    if array is None:
        return None
    array = spread(problem, field, host_values(array))
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def position_range(problem: Problem, request: Request) -> tuple[float, float]:
    """Returns the least and the greatest position of the unmasked tokens, offsets included.

    Positions that are not finite are ignored. If none is left, the result is the empty range (0,
    -1).
    """
    positions, offsets, mask = (
        _values_of(problem, request, field) for field in ("positions", "offsets", "mask")
    )
    length = 1
    if positions is None:
        length = problem.tokens[problem.counted[0]]
        if mask is not None:
            shape = [n if k in problem.counted else 1 for k, n in enumerate(problem.tokens)]
            positions, length = np.arange(length).reshape(shape), 1
    if positions is None:
        positions = offsets
    elif offsets is not None:
        offsets = offsets[..., None] if problem.coordinates else offsets
        positions = positions.astype(np.float64) + offsets  # Mixed integer types could wrap.
    if positions is None:
        return request.offset, request.offset + length - 1
    if mask is not None:
        positions, mask = np.broadcast_arrays(positions, mask)
        positions = positions[mask != 0]
    if positions.dtype.kind not in "iu":
        positions = positions[np.isfinite(positions)].astype(np.float64)
    if positions.size == 0:
        return 0, -1
    least, greatest = positions.min().item(), positions.max().item()
    return least + request.offset, greatest + request.offset + length - 1


def _check_rows(what: str, least: float, greatest: float, name: str, rows: int) -> None:
    if least < 0 or greatest >= rows:
        raise IndexError(
            f"{what} {int(least if least < 0 else greatest)} is outside {name}, whose rows are "
            f"0 to {int(rows) - 1}"
        )


def check(problem: Problem, request: Request, hidden: Collection[str] = ()) -> None:
    """Refuses a factor that is not finite, and any offset, id or table position out of range.

    `hidden` names the inputs that must not be read, because they are on a device or are being
    traced. Whatever does not depend on their values is still checked.
    """
    given = request.arrays
    arrays = given._replace(**dict.fromkeys(hidden))
    if arrays.factor is not None:
        factor = float(host_values(arrays.factor))
        values.check_fits(request.options.name("factor"), factor, problem.dtype)
    if arrays.offsets is not None:
        offsets = _values_of(problem, request, "offsets")
        for extreme in (offsets.min(), offsets.max()):
            values.within_reach("offset", int(extreme))
    if arrays.ids is not None:
        ids = _values_of(problem, request, "ids")
        _check_rows("id", int(ids.min()), int(ids.max()), "weight", given.source.shape[0])
    if not looks_up(problem, given) or "positions" in hidden or "mask" in hidden:
        return
    rows, name = given.rows.shape[-2], "the learned table" if given.cos is None else "cos"
    if "offsets" not in hidden:
        _check_rows("position", *position_range(problem, request), name, rows)
    elif given.positions is None and given.mask is None:
        length = problem.tokens[problem.counted[0]]
        if length > rows:
            raise IndexError(f"{int(length)} tokens fit at no offset in {name} of {int(rows)} rows")
