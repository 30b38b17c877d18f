"""How a plan's rows and columns are dealt out to a GPU's threads."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..plan import ITEMSIZE, Axis, Cursor, Plan, Word, reciprocal
from ..replay.tape import greatest, least
from . import arguments
from .arguments import Digit, KernelConfig, ThreadMap
from .driver import Device

BLOCK_THREADS = 128
#: Rows per thread, when memory limits it and when arithmetic does. `bench/sweep.py` times others.
ROWS = 4
BUSY_ROWS = 8
#: A thread takes fewer rows where the grid would otherwise have fewer threads than this per SM.
RESIDENT_THREADS = 1024

_WARP = 32
_MOST_BLOCKS = 2**16 - 1  # along y and z. x has 2**31 - 1.


class Dimensions(NamedTuple):
    """Blocks in the grid, then threads in a block."""

    x: Word
    y: Word
    z: Word
    width: Word
    height: Word


def _loop_axis(plan: Plan) -> Axis:
    """A shared axis if one is long enough to be worth it, else the one with the nearest rows."""
    enough = [axis for axis in plan.axes if axis.size >= arguments.unroll(plan.variant)]
    shared = [axis for axis in enough if axis.shared and plan.dense]
    if not enough:
        return max(plan.axes)
    return min(shared or enough, key=lambda axis: abs(axis.step.source or axis.step.out))


def _rows(plan: Plan, config: KernelConfig, threads: Word, multiprocessors: int) -> int:
    """For each thread, given how many threads one row each would take."""
    variant, group = plan.variant, arguments.unroll(plan.variant)
    rows = BUSY_ROWS if not variant.combine.reads_source and not config.reuses else ROWS
    if config.align != 16 or variant.encoding == "weights" or variant.coordinates > 1:
        rows *= 4  # more set-up for each byte moved
    if config.reuses and config.align == 16:
        rows = group
    while rows > 1 and threads < rows * multiprocessors * RESIDENT_THREADS:
        rows //= 2
    return 1 if rows == 1 else max(rows, group)  # part of a group would load row by row


def _lean_shape(threads: ThreadMap) -> tuple[int, Dimensions] | None:
    """`KernelConfig.lean` and its grid, if the layout allows one."""
    pieces = -(-threads.columns // BLOCK_THREADS)
    count = 3 if pieces == 1 else 2
    digits = [threads.first, threads.second, threads.third, threads.last]
    sizes = threads.loop.size | digits[0].base
    for steps in (threads.loop.step, *(digit.step for digit in digits[:count])):
        for step in steps:
            sizes |= abs(step)
    if digits[count].base > 1 or sizes >= 2**31 - 2 * BLOCK_THREADS:
        return None
    width = -(-threads.columns // pieces)
    height = BLOCK_THREADS // width
    if width * height % _WARP:  # a larger block leaves a smaller share of its last warp idle
        height = 2 * BLOCK_THREADS // width
    height = least(height, digits[0].base)
    blocks = [-(-digits[0].base // height), digits[1].base]
    blocks.insert(*((2, digits[2].base) if count == 3 else (0, pieces)))
    shape = Dimensions(*blocks, width, height)  # type: ignore[call-arg]
    sparse = width * height < _WARP and threads.total > 32 * _WARP
    return None if sparse or (shape.y | shape.z) > _MOST_BLOCKS else (count, shape)


def _thread_map(plan: Plan, config: KernelConfig, loop: Axis, device: Device) -> ThreadMap:
    variant, row = plan.variant, plan.row
    encoded = row.width // arguments.lanes(variant, config)
    columns = encoded + row.copied // arguments.copy_lanes(variant, config)
    others = [axis for axis in plan.axes if axis is not loop]
    around = math.prod(axis.size for axis in others)
    if variant.combine.reduces:
        rows = columns = encoded = 1
    else:
        rows = _rows(plan, config, columns * around * loop.size, device.multiprocessors)
    # In the output's order, this much passes between two uses of a table's row. The cache of a
    # large GPU is two halves, and each may hold its own copy of a line.
    evicts = (
        variant.reads_rows
        and config.reuses
        and 2 * rows * abs(loop.step.out) > device.cache_bytes // 2
    )
    return _mapped(columns, encoded, rows, loop, others, loop_first=evicts)


def _mapped(
    columns: Word,
    encoded: Word,
    rows: int,
    loop: Axis,
    others: list[Axis],
    loop_first: bool = False,
) -> ThreadMap:
    runs = Axis(-(-loop.size // rows), Cursor(*(step * rows for step in loop.step)))

    def rank(axis: Axis) -> tuple[bool, Word]:
        return axis.size == 1, 0 if loop_first and axis is runs else abs(axis.step.out)

    digits = [
        Digit(axis.size, reciprocal(axis.size), axis.step, rows if axis is runs else 0)
        for axis in sorted([runs, *others], key=rank)
    ]
    total = columns * runs.size * math.prod(axis.size for axis in others)
    first, second, third, last = digits
    return ThreadMap(
        total, columns, reciprocal(columns), encoded, rows, loop, first, second, third, last
    )


class LaunchConfig(NamedTuple):
    config: KernelConfig
    threads: list[ThreadMap]
    shape: Dimensions
    #: `Both.split`.
    split: Word = 0


def _side_by_side(
    config: KernelConfig, threads: list[ThreadMap], shapes: list[Dimensions]
) -> LaunchConfig:
    """The grids meet along the axis where they differ, so that few blocks are idle."""
    if len(shapes) == 1:
        return LaunchConfig(config, threads, *shapes)
    first, second = shapes
    axis = next((k for k in (2, 1) if first[k] != second[k]), 0)
    if first[axis] + second[axis] > _MOST_BLOCKS:
        axis = 0
    sizes = list(map(greatest, first, second))
    sizes[axis] = first[axis] + second[axis]
    return LaunchConfig(
        config._replace(joined="xyz"[axis]), threads, Dimensions(*sizes), first[axis]
    )


def launch_config(plans: list[Plan], align: int, device: Device) -> LaunchConfig:
    """For one plan, or two of one variant."""
    variant, loops = plans[0].variant, list(map(_loop_axis, plans))
    reuses = loops[0].shared and loops[0].size > 1 and not variant.combine.reduces
    if reuses:  # a single head of keys goes the way of its queries
        loops = [loop if loop.shared else p.axes[-1] for p, loop in zip(plans, loops, strict=True)]
    config = KernelConfig(align, reuses)
    threads = [_thread_map(p, config, loop, device) for p, loop in zip(plans, loops, strict=True)]
    adjacent = plans[0].row.coordinate_step in (0, ITEMSIZE.get(str(variant.positions)))
    if align == 16 and adjacent and all(each.columns == threads[0].columns for each in threads):
        leans = list(filter(None, map(_lean_shape, threads)))
        if len(leans) == len(plans):
            single = all(each.rows == 1 for each in threads)
            config = KernelConfig(align, reuses and not single, leans[0][0], single)
            return _side_by_side(config, threads, [shape for _, shape in leans])
    shapes = [
        Dimensions(-(-each.total // BLOCK_THREADS), 1, 1, BLOCK_THREADS, 1) for each in threads
    ]
    return _side_by_side(config, threads, shapes)


def lengthwise_launch_config(plan: Plan, config: KernelConfig) -> LaunchConfig:
    """A thread takes `config.tokens` of one column, or of a vector of them, through a few rows."""
    (own_outer, line, shared_outer, shared), row = plan.axes, plan.row
    along_row = arguments.THREADS_ALONG_ROW if config.transposed else 1
    slots = (row.width + row.copied) // arguments.lanes(plan.variant, config)
    others = [Axis(-(-slots // along_row), Cursor(column=along_row)), own_outer, shared_outer]
    threads = _mapped(line.size // config.tokens * along_row, 0, BUSY_ROWS, shared, others)
    shape = Dimensions(-(-threads.total // BLOCK_THREADS), 1, 1, BLOCK_THREADS, 1)
    return LaunchConfig(config, [threads._replace(line=line.step)], shape)
