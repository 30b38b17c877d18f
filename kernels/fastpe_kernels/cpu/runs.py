"""Finds the points of a job by their numbers, which count through all its four axes."""

from __future__ import annotations

from ..dsl.values import Value, ValueLike, branch, where
from ..parts.tokens import advance, by_lanes, origin, points_in
from ..plan import ITEMSIZE, Cursor, Variant
from .contexts import cpu_part
from .job import Job
from .routines import routine
from .vectors import Cpu


def later(a: Job, at: Cursor, count: ValueLike) -> Cursor:
    """Return the cursor moved along a run, which is the job's last axis."""
    return advance(at, a.shared.step, count)


def read_points(
    cpu: Cpu, variant: Variant, a: Job, at: Cursor, count: Value, lanes: int, field: str, to: str
) -> list[Value]:
    """Read a vector of points of a run, as one vector of that dtype for each coordinate.

    `field` names their array. Lanes beyond the first `count` repeat the first point.
    """
    (dtype, step), axes = points_in(variant, a, field), variant.coordinates
    first, apart, size = getattr(at, field), getattr(a.shared.step, field), ITEMSIZE[dtype]

    def one_by_one() -> list[Value]:
        rows = [first + where(count > lane, apart * lane, 0) for lane in range(lanes)]
        return by_lanes(cpu, rows, step, axes, dtype, to)

    def at_once() -> list[Value]:
        stored = cpu.fetch(first, dtype, lanes * axes)
        columns = (stored.pick(range(axis, stored.lanes, axes)) for axis in range(axes))
        return [cpu.widen(each, dtype, to) for each in columns]

    is_dense = (count >= lanes) & step.equals(size) & apart.equals(size * axes)
    return branch(~is_dense, one_by_one, at_once)


@cpu_part
def _cursor(a: Job, indices: tuple[Value, ...]) -> Cursor:
    at = origin(a.addresses)
    for axis, index in zip((a.own_outer, a.own, a.shared_outer, a.shared), indices, strict=True):
        at = advance(at, axis.step, index)
    return at


@routine
def run_from(a: Job, number: int, end: int) -> tuple[Cursor, int]:
    """Return a point's cursor, and how many points before `end` lie in one run from there."""
    rest, fourth = divmod(number, a.shared.size)
    rest, third = divmod(rest, a.shared_outer.size)
    first, second = divmod(rest, a.own.size)
    return _cursor(a, (first, second, third, fourth)), min(end - number, a.shared.size - fourth)


@routine
def tile_of(a: Job, item: int) -> tuple[int, int]:
    """Return the number of a tile's first point, and the number after its last."""
    count = a.own_outer.size * a.own.size * a.shared_outer.size * a.shared.size
    return item * a.schedule.tile, min((item + 1) * a.schedule.tile, count)
