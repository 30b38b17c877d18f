"""The CUDA kernel that adds, writes or rotates. It uses no shared memory and no barrier.

    columns, rows = the 16 bytes of a row, and the few rows, that this thread owns
    rates = the frequencies of those columns                     # they stay in registers
    for each group of 4 rows, and then for each row left over:
        x = load(rows of the group)                              # all in flight together
        pe = cos(2 pi (position(row) * rates + shifts))          # once, if they share a position
        store(rows of the group, scale * x + pe)                 # or pe alone, or x rotated by pe

`build` makes that loop for one `Variant`. The steps that it calls are in `rows.py`, and their
arithmetic is in `parts/`, which the CPU shares. Odd widths, strides and alignments take the same
loop with one element for each thread.
"""

from __future__ import annotations

from numpy import int32

from ..dsl.machine import Part
from ..plan import Variant
from . import arguments, assignment, deferred, primitives
from .arguments import Arguments, Both, KernelConfig
from .rows import RowSteps


def build(variant: Variant, config: KernelConfig, gpu: primitives.Gpu) -> Part:
    lanes, copy_lanes = arguments.lanes(variant, config), arguments.copy_lanes(variant, config)
    group, copies, steps = arguments.unroll(variant), variant.copies, RowSteps(gpu, variant, config)

    # A thread with exactly one group returns after it, so the group is not in a loop. Otherwise the
    # compiler would lift a shared encoding out of the loop, and so above the loads of x.
    single, one_group = config.single, config.reuses and config.align == 16

    choose_arguments = gpu.part(lambda given: assignment.own_arguments(given, config))
    assign = gpu.part(lambda a, blocks: assignment.assign(gpu, a, blocks, variant, config))
    resolve = gpu.part(lambda a: deferred.resolve(gpu, variant, a))
    load_frequencies, enter = gpu.part(steps.load_registers), gpu.part(steps.enter)
    combine_group, combine_row = steps.combiner(group), steps.combiner(1)
    copy_group, copy_row = steps.copier(group), steps.copier(1)

    def fastpe_kernel(given: Arguments | Both) -> None:
        a, blocks = choose_arguments(given)
        has_work, slot, row, rows_left = assign(a, blocks)
        if not has_work:
            return
        a = resolve(a)
        if single:
            rows_left = int32(1)

        if copies:  # The last threads of a row move the columns that pass through unchanged.
            if slot >= a.threads.encoded:
                column = (slot - a.threads.encoded) * copy_lanes
                while rows_left >= group:
                    row = copy_group(a, row, column)
                    rows_left = int32(rows_left - group)
                while rows_left > 0:
                    row = copy_row(a, row, column)
                    rows_left = int32(rows_left - 1)
                return

        column = slot * lanes
        registers = load_frequencies(a, row, column)
        row = enter(a, row, column)
        while rows_left >= group:
            row = combine_group(a, row, registers)
            rows_left = int32(rows_left - group)
            if one_group:
                return
        while rows_left > 0:
            row = combine_row(a, row, registers)
            rows_left = int32(rows_left - 1)

    return fastpe_kernel
