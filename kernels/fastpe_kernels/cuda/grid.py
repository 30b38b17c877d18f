"""Chooses a launch configuration: how a plan's rows and columns are shared among threads.

A thread owns 16 bytes of a row, and takes a few rows along one *loop axis*. More rows spread the
cost of its frequencies and its encoding, but leave fewer threads to fill the GPU. For example, an
add to a float32 array of shape (8, 1024, 512) is launched like this:

    block = 128 threads        # They cover one row of 512 columns.
    grid = (1024, 2, 1)        # x is the position, and y is a run of 4 rows along the batch.

The loop axis is the batch, so each thread computes its encoding once and uses it four times. This
grid is *lean*: its axes are the plan's own, so a thread finds its rows without dividing. A layout
that does not allow that gets a flat grid. `assignment.py` is the kernel's side of both.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..plan import ITEMSIZE, Axis, Cursor, Plan, Variant, Word
from ..replay.tape import greatest, least, reciprocal
from . import arguments
from .arguments import NORM_RUN, WARP, Digit, KernelConfig, ThreadMap
from .driver import Device

BLOCK_THREADS = 128
#: A thread takes `ROWS` rows when memory limits its speed, and `BUSY_ROWS` when arithmetic does.
#: `bench/sweep.py` times other values.
ROWS = 4
BUSY_ROWS = 8
#: With a norm it takes up to this many, because its set-up and its encoding cost more.
NORM_ROWS = 16
#: A thread takes fewer rows where the grid would otherwise have fewer threads than this per SM.
RESIDENT_THREADS = 1024

#: The most blocks that a grid may have along y or z. Along x it may have 2**31 - 1.
_MOST_BLOCKS = 2**16 - 1


class Dimensions(NamedTuple):
    """The number of blocks along each axis of the grid, and the width and height of a block."""

    x: Word
    y: Word
    z: Word
    width: Word
    height: Word


def _loop_axis(plan: Plan) -> Axis:
    """Returns the axis that each thread's rows lie along.

    That is a shared axis if one is long enough to be worth it, and otherwise the axis whose rows
    are nearest to each other in memory.
    """
    if plan.variant.norm and plan.variant.norm.across:
        return next(axis for axis in plan.axes if axis.step.head)
    enough = [axis for axis in plan.axes if axis.size >= arguments.unroll(plan.variant)]
    shared = [axis for axis in enough if axis.shared and plan.dense]
    if not enough:
        return max(plan.axes)
    return min(shared or enough, key=lambda axis: abs(axis.step.source or axis.step.out))


def _rows(plan: Plan, config: KernelConfig, threads: int, multiprocessors: int) -> int:
    """Returns how many rows each thread takes, given the number of `threads` at one row each."""
    variant, group = plan.variant, arguments.unroll(plan.variant)
    rows = BUSY_ROWS if not variant.combine.reads_source and not config.reuses else ROWS
    if config.align != 16 or variant.encoding == "weights" or variant.coordinates > 1:
        rows *= 4  # These kernels have more set-up for each byte that they move.
    if config.reuses and config.align == 16:
        rows = group
    while rows > 1 and threads < rows * multiprocessors * RESIDENT_THREADS:
        rows //= 2
    # Less than a whole unrolled group would be loaded row by row, so it is rounded up to one.
    return 1 if rows == 1 else max(rows, group)


def _lean_shape(threads: ThreadMap) -> tuple[int, Dimensions] | None:
    """Returns the value of `KernelConfig.lean` and its grid, or None if the layout allows none."""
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
    if width * height % WARP:
        # The last warp has idle lanes, and they are a smaller share of a larger block.
        height = 2 * BLOCK_THREADS // width
    height = least(height, digits[0].base)
    blocks = [-(-digits[0].base // height), digits[1].base]
    blocks.insert(*((2, digits[2].base) if count == 3 else (0, pieces)))
    shape = Dimensions(*blocks, width, height)  # type: ignore[call-arg]
    sparse = width * height < WARP and threads.total > 32 * WARP
    return None if sparse or (shape.y | shape.z) > _MOST_BLOCKS else (count, shape)


def _team_map(plan: Plan, loop: Axis, others: list[Axis], device: Device) -> ThreadMap:
    """Returns the thread map for `norm.py`.

    A thread has one run of each row, unless that would take more than a warp. A mean across the
    heads takes a whole warp. Neither may depend on the dtype or the alignment.
    """
    assert plan.variant.norm is not None
    runs = -(-int(plan.row.columns(plan.variant)) // (2 * NORM_RUN))
    bits, group = (min(runs, WARP) - 1).bit_length(), arguments.unroll(plan.variant)
    if plan.variant.norm.across:
        return _with_digits(WARP, 0, loop.size, loop, others)._replace(row_bits=bits)
    teams = plan.row.partials or max(device.multiprocessors * RESIDENT_THREADS >> bits, 1)
    most = least(loop.size * math.prod(axis.size for axis in others) // teams, NORM_ROWS)
    # The loop axis is cut into equal parts, each of which is a whole number of groups.
    parts = -(-loop.size // greatest(most, group))
    rows = -(-loop.size // (parts * group)) * group
    return _with_digits(1 << bits, 0, rows, loop, others)._replace(row_bits=bits)


def _can_hold(variant: Variant) -> bool:
    """Returns whether a thread of `norm.py` has the registers for all that one run needs."""
    if variant.norm is None or variant.norm.across or variant.itemsize > 4:
        return False
    return not (variant.norm_input and variant.norm.per_head)


def _thread_map(plan: Plan, config: KernelConfig, loop: Axis, device: Device) -> ThreadMap:
    variant, row = plan.variant, plan.row
    encoded = row.width // arguments.lanes(variant, config)
    columns = encoded + row.copied // arguments.copy_lanes(variant, config)
    others = [axis for axis in plan.axes if axis is not loop]
    if variant.norm:
        return _team_map(plan, loop, others, device)
    around = math.prod(axis.size for axis in others)
    if variant.combine.reduces:
        rows = columns = encoded = 1
    else:
        rows = _rows(plan, config, columns * around * loop.size, device.multiprocessors)
    # In the output's order, a run of rows is read and written between two uses of a table's row. If
    # that would evict the row, the threads go along the loop axis first. Only half of the cache
    # counts: a large GPU's is in two halves, and each may hold its own copy of a line.
    evicts = (
        variant.reads_rows
        and config.reuses
        and 2 * rows * abs(loop.step.out) > device.cache_bytes // 2
    )
    return _with_digits(columns, encoded, rows, loop, others, loop_first=evicts)


def _with_digits(
    columns: int,
    encoded: int,
    rows: int,
    loop: Axis,
    others: list[Axis],
    loop_first: bool = False,
) -> ThreadMap:
    """Returns the thread map whose digits are the `others` and the runs of `rows` along `loop`.

    The digits follow the output's order in memory, unless `loop_first` puts those runs first.
    """
    runs = Axis(-(-loop.size // rows), Cursor(*(step * rows for step in loop.step)))

    def rank(axis: Axis) -> tuple[bool, int]:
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
    """The kernel to compile, the thread map of each plan, and the grid to launch."""

    config: KernelConfig
    threads: list[ThreadMap]
    shape: Dimensions
    #: If there are two plans, the index at which the second one's blocks start. See `Both.split`.
    split: Word = 0


def _join_grids(
    config: KernelConfig, threads: list[ThreadMap], shapes: list[Dimensions]
) -> LaunchConfig:
    """Returns one launch for the grids of one or two plans.

    Two grids are joined along the axis where they differ, so that few blocks are idle.
    """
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
    """Returns the launch configuration for one plan, or for two that have the same variant."""
    variant, loops = plans[0].variant, list(map(_loop_axis, plans))
    reuses = loops[0].shared and loops[0].size > 1 and not variant.combine.reduces
    if variant.norm:
        reuses = all(loop.shared for loop in loops)
    elif reuses:
        # Both plans run one kernel, so both must loop along a shared axis, even if the keys have
        # only a single head.
        loops = [loop if loop.shared else p.axes[-1] for p, loop in zip(plans, loops, strict=True)]
    holds = align == 16 and _can_hold(variant)
    holds = holds and all(each.row.width <= NORM_RUN * WARP for each in plans)
    config = KernelConfig(align, reuses, holds=holds)
    threads = [_thread_map(p, config, loop, device) for p, loop in zip(plans, loops, strict=True)]
    adjacent = plans[0].row.coordinate_step in (0, ITEMSIZE.get(str(variant.positions)))
    alike = all(each.columns == threads[0].columns for each in threads)
    if align == 16 and adjacent and alike and not variant.norm:
        leans = list(filter(None, map(_lean_shape, threads)))
        if len(leans) == len(plans):
            single = all(each.rows == 1 for each in threads)
            config = KernelConfig(align, reuses and not single, leans[0][0], single)
            return _join_grids(config, threads, [shape for _, shape in leans])
    totals = [plans[0].row.partials * t.columns if variant.norm_input else t.total for t in threads]
    shapes = [Dimensions(-(-each // BLOCK_THREADS), 1, 1, BLOCK_THREADS, 1) for each in totals]
    return _join_grids(config, threads, shapes)


def all_configs(variant: Variant, vectors: bool, joined: bool) -> list[KernelConfig]:
    """Returns all that `launch_config` can choose for one plan, and with `joined` also for two.

    `vectors` says whether the alignment can be 16.
    """
    reusing = [False] if variant.combine.reduces else [False, True]
    aligns = (0, 1, 16) if vectors else (0, 1)
    configs = [KernelConfig(align, reuses) for align in aligns for reuses in reusing]
    if vectors and _can_hold(variant):
        configs += [KernelConfig(16, reuses, holds=True) for reuses in reusing]
    for lean in (2, 3) if vectors and not variant.norm else ():
        configs.append(KernelConfig(16, False, lean, single=True))
        if not variant.combine.reduces:  # A thread that sums a row always has just that one.
            configs += [KernelConfig(16, reuses, lean) for reuses in reusing]
    if joined:  # A flat grid has only the axis x.
        configs += [c._replace(joined=axis) for c in configs for axis in ("xyz" if c.lean else "x")]
    return configs


def lengthwise_launch_config(plan: Plan, config: KernelConfig) -> LaunchConfig:
    """Returns the launch configuration for the kernels of `lengthwise.py` and `permuted.py`.

    A thread takes `config.tokens` adjacent tokens of one column, or of a vector of columns, through
    a few rows of the batch.
    """
    (own_outer, line, shared_outer, shared), row = plan.axes, plan.row
    along_row = arguments.THREADS_ALONG_ROW if config.transposed else 1
    slots = (row.width + row.copied) // arguments.lanes(plan.variant, config)
    others = [Axis(-(-slots // along_row), Cursor(column=along_row)), own_outer, shared_outer]
    threads = _with_digits(line.size // config.tokens * along_row, 0, BUSY_ROWS, shared, others)
    shape = Dimensions(-(-threads.total // BLOCK_THREADS), 1, 1, BLOCK_THREADS, 1)
    return LaunchConfig(config, [threads._replace(line=line.step)], shape)


def points_launch_config(plan: Plan, align: int) -> LaunchConfig:
    """Returns the launch configuration for `points.py`, in which a thread has one point.

    A hash grid's level is the grid's y, unless each thread sums over all the levels.
    """
    variant, (loop, *others) = plan.variant, plan.axes
    threads = _with_digits(1, 1, 1, loop, others)
    levels = 1 if variant.combine.reduces else plan.row.width // variant.features
    shape = Dimensions(-(-threads.total // BLOCK_THREADS), levels, 1, BLOCK_THREADS, 1)
    return LaunchConfig(KernelConfig(align, reuses=False), [threads], shape)
