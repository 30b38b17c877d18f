"""The kernel for a tile of tokens whose columns are not adjacent, as in a permuted view.

Vectors need adjacent columns. So this copies a tile of x into rows of scratch memory, runs the
ordinary row kernel on those, and copies the results to out. They therefore have the same bits as
that kernel's. An array whose columns are already adjacent is not copied: with a transposed x and a
contiguous out, for example, only x is staged.
"""

from __future__ import annotations

from ..dsl.machine import Part
from ..plan import Cursor, Variant
from . import encoders, row
from .job import Job, LoopConfig
from .routines import routine
from .vectors import Cpu, invoke


def steps(cpu: Cpu, variant: Variant, config: LoopConfig) -> tuple[Part, Part]:
    """Return the kernel for a single row, and a part that calls the function in `transpose.py`."""
    rows = row.build(cpu, variant, config, encoders.choose(cpu, variant, config.paired))
    return rows, cpu.part(lambda a, words: invoke(a.tiles.move, *words))


def staged(cpu: Cpu, variant: Variant, config: LoopConfig) -> Part:
    (rows, move), place, size = steps(cpu, variant, config), cpu.part(Job.place), variant.itemsize
    width = cpu.part(lambda a: a.row.columns(variant))
    # In a rotation in place, `Row.columns` does not count the columns that pass through, and they
    # need not be moved.
    skipped = cpu.part(lambda a: a.row.encoded_from * int(variant.rotates and not variant.copies))
    read = width if variant.combine.reads_source else cpu.part(lambda a: a.row.copied)
    redirect = cpu.part(lambda at, source, out: at._replace(source=source, out=out))

    @routine
    def walk(a: Job, corner: Cursor, count: int, first: int, end: int, scratch: int) -> None:
        t, step, skip = a.tiles, a.own.step, skipped(a)
        inward, outward = scratch + t.first, scratch + t.second
        for copy in range(first, end):
            at = place(a, corner, 0, copy)
            if t.source_step:
                source = at.source + skip * t.source_step
                move(
                    a,
                    (
                        source,
                        step.source,
                        t.source_step,
                        inward,
                        t.first_pitch,
                        size,
                        count,
                        read(a),
                    ),
                )
            for k in range(count):
                here = place(a, at, k, 0)
                source = inward + k * t.first_pitch - skip * size if t.source_step else here.source
                out = outward + k * t.second_pitch - skip * size if t.out_step else here.out
                here = redirect(here, source, out)
                rows(a, here, here, 1, scratch)
            if t.out_step:
                out = at.out + skip * t.out_step
                move(a, (outward, t.second_pitch, size, out, step.out, t.out_step, count, width(a)))

    return walk
