"""The CPU kernel of spherical harmonics.

Each column is another polynomial, so a vector holds one column of eight directions. Four columns
are transposed in the registers, and stored as rows. The directions that are left over go one at a
time, as do all of them if the result's columns are not adjacent.
"""

from __future__ import annotations

from ..dsl.machine import Part
from ..dsl.values import Value, constant
from ..parts.harmonics import harmonics
from ..parts.tokens import read_point
from ..plan import Cursor, Variant
from . import chunks
from .job import Job
from .routines import routine
from .runs import later, read_points, run_from, tile_of
from .vectors import Cpu

_LANES = 8


def _rows(columns: list[Value]) -> list[Value]:
    """Transpose four columns. No shuffle crosses the middle of a vector, which would be slow."""
    for pattern in ((0, 8, 1, 9), (0, 1, 8, 9)):
        low = [lane + half for half in (0, 4) for lane in pattern]
        high = [lane + 2 for lane in low]
        a, b, c, d = columns
        columns = [a.pick(low, b), c.pick(low, d), a.pick(high, b), c.pick(high, d)]
    ordered = [columns[k].halves() for k in (0, 2, 1, 3)]
    return [each[half] for half in (0, 1) for each in ordered]


def build(variant: Variant) -> Part:
    cpu, size = Cpu(), variant.itemsize

    @cpu.part
    def write_one(a: Job, at: Cursor, k: Value) -> None:
        at = later(a, at, k)
        direction = read_point(cpu, variant, a, at, "positions", variant.compute)
        for column, value in enumerate(harmonics(variant, direction)):
            cpu.write(at.out + column * a.row.out_step, value, variant.dtype)

    @cpu.part
    def write_several(a: Job, at: Cursor, k: Value) -> None:
        tokens = [later(a, at, k + lane) for lane in range(_LANES)]
        which = tokens[0], constant(_LANES, "int64"), _LANES
        columns = harmonics(
            variant, read_points(cpu, variant, a, *which, "positions", variant.compute)
        )
        for first in range(0, len(columns), 4):
            some = columns[first : first + 4]
            for token, row in zip(tokens, _rows(some + some[-1:] * (4 - len(some))), strict=True):
                stored = cpu.narrow(row, variant.dtype).pick(range(len(some)))
                cpu.store(token.out + first * size, stored)

    @routine
    def run(a: Job, _chunk: int, first: int, last: int, _scratch: int) -> None:
        for item in range(first, last):
            number, end = tile_of(a, item)
            while number < end:
                at, count = run_from(a, number, end)
                most = count & -_LANES if a.row.out_step == size else 0
                for k in range(0, most, _LANES):
                    write_several(a, at, k)
                for k in range(most, count):
                    write_one(a, at, k)
                number += count

    return chunks.worker(cpu, run)
