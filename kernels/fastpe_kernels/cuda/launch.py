"""A plan to a CUDA launch: the kernel's form, its grid and its packed arguments."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable

from ..plan import ITEMSIZE, Axis, Call, Cursor, Launch, Plan, Tables, pack, reciprocal
from . import arguments, compiler, constants, driver
from .arguments import Arguments, Digit, Form, Team

BLOCK_THREADS = 128
#: Rows per thread, when memory limits it and when arithmetic does. `bench/sweep.py` times others.
ROWS = 4
BUSY_ROWS = 8
#: A thread takes fewer rows where the grid would otherwise have fewer threads than this per SM.
RESIDENT_THREADS = 1024


def _alignment(plan: Plan) -> Callable[[Call], int]:
    """A function from the addresses of a call to its `Form.align`."""
    variant, row = plan.variant, plan.row
    steps = {name: [getattr(axis.step, name) for axis in plan.axes] for name in Cursor._fields}
    steps["out"].append(row.out_step)
    steps["source"] += [row.source_step, row.source_row_step]
    steps["positions"].append(row.coordinate_step)
    steps |= {"table": [row.table_step, row.table_row_step], "phase": [row.phase_step]}
    dtypes = {"out": variant.dtype, "source": variant.dtype} | variant._asdict()
    sizes = {name: ITEMSIZE[dtypes[name]] for name in Call._fields if dtypes.get(name)}
    natural = all(step % size == 0 for name, size in sizes.items() for step in steps[name])

    starts = [row.source_row_step] + [axis.step.source for axis in plan.axes]
    columns = [row.coded_from, row.copied, row.copied_from]
    columns.append(row.width * (2 if variant.combine == "pairs" else 1))
    columns += [block.first for block in plan.waves.blocks] if plan.waves else []
    starts += [count * variant.itemsize for count in columns]
    bulk = ["source"]
    if variant.combine != "pullback":
        bulk.append("out")
        starts += [axis.step.out for axis in plan.axes]
    if variant.code == "table":
        bulk.append("table")
        starts.append(row.table_row_step)
    vectors = plan.dense and not any(start % 16 for start in starts)

    def align(call: Call) -> int:
        if not natural or any(getattr(call, name) % size for name, size in sizes.items()):
            return 1
        return 16 if vectors and not any(getattr(call, name) % 16 for name in bulk) else 0

    return align


def _walked(plan: Plan) -> Axis:
    """A shared axis if one is long enough to be worth it, else the one with the nearest rows."""
    enough = [axis for axis in plan.axes if axis.size >= arguments.unroll(plan.variant)]
    shared = [axis for axis in enough if axis.shared and plan.dense]
    if not enough:
        return max(plan.axes)
    return min(shared or enough, key=lambda axis: abs(axis.step.source or axis.step.out))


def team(plan: Plan, align: int, multiprocessors: int) -> tuple[Form, Team]:
    variant, row, walk = plan.variant, plan.row, _walked(plan)
    form = Form(align, reuses=walk.shared and walk.size > 1 and variant.combine != "pullback")
    form = form._replace(paired=align == 16 and plan.paired)
    coded = row.width // arguments.lanes(variant, form)
    columns = coded + row.copied // arguments.copy_lanes(variant, form)
    others = list(plan.axes)
    others.remove(walk)
    around = math.prod(axis.size for axis in others)

    # Only where arithmetic is the limit do more rows pay: in 16-bit types, or with nothing to read.
    limited = not form.reuses and (variant.itemsize == 2 or variant.combine == "write")
    rows = BUSY_ROWS if limited else ROWS
    if align != 16 or variant.code == "weights":  # more set-up for each byte moved
        rows *= 4
    if variant.combine == "pullback":
        rows = columns = coded = 1
    while rows > 1 and columns * around * walk.size < rows * multiprocessors * RESIDENT_THREADS:
        rows //= 2
    runs = Axis(-(-walk.size // rows), Cursor(*(step * rows for step in walk.step)))
    digits = [
        Digit(axis.size, reciprocal(axis.size), axis.step, rows if axis is runs else 0)
        for axis in sorted([runs, *others], key=lambda axis: abs(axis.step.out))
    ]
    threads = columns * runs.size * around
    return form, Team(threads, columns, reciprocal(columns), coded, rows, walk, *digits)


def _lay_out(plan: Plan, device: int) -> tuple[Tables, constants.Constant | None]:
    if plan.waves is None:
        return Tables(), None
    content, starts = b"", {}
    for name, values in plan.waves.arrays(plan.variant.compute).items():
        starts[name] = len(content)
        content += values.tobytes() + bytes(-values.nbytes % 16)
    constant = constants.resident(device, content)
    return Tables(**{name: constant.address + at for name, at in starts.items()}), constant


def bind(plan: Plan, device: int) -> Launch:
    about = driver.describe(device)
    tables, constant = _lay_out(plan, device)
    alignment = _alignment(plan)
    pack_call = struct.Struct(f"{len(Call._fields)}q").pack

    @functools.cache
    def kernel(align: int) -> tuple[Callable[..., None], bytes]:
        form, crew = team(plan, align, about.multiprocessors)
        image = compiler.image(plan.variant, form, about.architecture, about.driver_version // 1000)
        packed = pack(Arguments(Call(), plan.row, tables, crew))
        blocks = -(-crew.threads // BLOCK_THREADS)  # all on x, whose limit is 2**31 - 1
        start = driver.launcher(device, image, blocks, BLOCK_THREADS, len(packed))
        return start, packed[8 * len(Call._fields) :]

    best = alignment(Call())

    def launch(
        stream: int,
        offset: int,
        out: int,
        source: int = 0,
        table: int = 0,
        positions: int = 0,
        ids: int = 0,
        mask: int = 0,
        offsets: int = 0,
        phase: int = 0,
        index: int = 0,
    ) -> None:
        call = (offset, out, source, table, positions, ids, mask, offsets, phase, index)
        odd = (out | source | table) & 15 or (positions | ids | mask | offsets | phase) & 7
        start, fixed = kernel(alignment(Call(*call)) if odd else best)
        if constant is not None:
            constant.use(stream)
        constants.release_unused(stream)
        start(stream, pack_call(*call) + fixed)

    return launch
