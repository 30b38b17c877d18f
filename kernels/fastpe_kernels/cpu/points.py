"""Divides the work of `hashing.py` and `harmonics.py`, whose vectors lie along the points.

The points are numbered through all four axes of the job. An item is usually a tile of them.

For the gradient of a hash grid's table, an item has one level. Spare threads get work in two ways.
If the table is small beside the points, each tile adds to a table of its own, and the caller sums
those. If it is large, threads divide a level's rows into *groups*.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..plan import ITEMSIZE, Level, Plan, Variant, unflatten
from ..replay.tape import least
from .job import Schedule

#: A hash grid finds a point's corners this many points before it uses them. They wait in a ring
#: that has room for one more vector of points.
AHEAD, RING = 16, 32
#: It takes a tile of this many points through one level after another. A level's table is then read
#: often while it is in the cache, and the tile's results still stay there from level to level.
TILE = 1 << 15
#: Threads that share a level each find all its corners, and divide only the work on memory. That
#: gains nothing for a level of fewer bytes than this.
SHARED_BYTES = 4 << 20


class Scratch(NamedTuple):
    """Where a hash grid's kernel keeps what, in bytes. The first is each corner's ring of rows."""

    #: Each corner's ring of weights, or of its products with the gradient.
    weights: int
    #: For the table's gradient, a row for each entry of the ring, which takes any unwanted term.
    spare: int
    #: For the points' gradient, its sums so far, for all the points of the tile.
    totals: int


def scratch(variant: Variant) -> Scratch:
    entries, size = RING << variant.coordinates, ITEMSIZE[variant.compute]
    spare = entries * (8 + size)
    return Scratch(
        8 * entries, spare, spare + entries * variant.features * size * variant.combine.scatters
    )


def bytes_touched(plan: Plan) -> int:
    """Return a measure of the work, by which to decide how many threads it is worth."""
    if plan.hash_grid is None:
        return plan.out_bytes
    variant, finest = plan.variant, unflatten(Level, iter(plan.hash_grid[-1].tolist()).__next__)
    cleared: int = (finest.first + finest.rows) * variant.features * variant.itemsize
    return plan.out_bytes * (1 << variant.coordinates) + cleared * variant.combine.scatters


def schedule(plan: Plan, threads: int, is_shared_out: bool) -> Schedule:
    """Return the schedule. Its items are chunks of their own if the job `is_shared_out`."""
    variant, count = plan.variant, math.prod(axis.size for axis in plan.axes)
    size = 0 if plan.hash_grid is None else scratch(variant).totals
    if variant.combine.scatters:
        # Only one thread adds to a row, and it goes through its points in their order. So the sums
        # need no atomics, and have the same bits however many threads there are.
        passes = plan.row.partials * (plan.row.width // variant.features)
        groups, tile = -(-threads // passes), -(-count // plan.row.partials)
        items = passes * groups
    else:
        tile = -(-count // (threads * -(-count // (threads * TILE))))
        items, groups = -(-count // tile), 1
    # A vector may overrun the last point's total.
    pitch = (tile + RING) * ITEMSIZE[variant.compute] if variant.combine.reduces else 0
    return Schedule(
        chunks=items if is_shared_out else least(items, threads),
        items=items,
        tile=tile,
        groups=groups,
        pitch=pitch,
        scratch=size + pitch * variant.coordinates,
    )
