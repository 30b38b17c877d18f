"""A plan to a CUDA launch: the kernel's form, its grid and its arguments."""

from __future__ import annotations

import math

from ..launch import Launch
from ..plan import ITEMSIZE, Axis, Call, Cursor, Plan, Tables, Word, pack, reciprocal, unflatten
from . import arguments, compiler, constants, driver
from .arguments import Arguments, Digit, Form, ThreadMap

BLOCK_THREADS = 128
#: Rows per thread, when memory limits it and when arithmetic does. `bench/sweep.py` times others.
ROWS = 4
BUSY_ROWS = 8
#: A thread takes fewer rows where the grid would otherwise have fewer threads than this per SM.
RESIDENT_THREADS = 1024

_ARGUMENT_BYTES = len(pack(unflatten(Arguments, int)))


def _multiples(words: list[Word], power_of_two: int) -> bool:
    bits = 0
    for word in words:
        bits |= word
    return bits % power_of_two == 0


def _alignment(plan: Plan, call: Call) -> int:
    """`Form.align`."""
    variant, row = plan.variant, plan.row
    starts = {name: [address] for name, address in call._asdict().items()}
    for name in Cursor._fields:
        starts[name] += [getattr(axis.step, name) for axis in (*plan.axes, *plan.outer)]
    starts["source"].append(row.source_row_step)
    starts["table"].append(row.table_row_step)
    within = {"out": row.out_step, "source": row.source_step, "table": row.table_step}
    within |= {"positions": row.coordinate_step, "phase": row.phase_step}
    dtypes = {"out": variant.dtype, "source": variant.dtype} | variant._asdict()
    for name in Call._fields:
        dtype = dtypes.get(name)
        if dtype and not _multiples([*starts[name], within.get(name, 0)], ITEMSIZE[dtype]):
            return 1

    columns = [row.encoded_from, row.copied, row.copied_from]
    columns.append(row.width * (2 if variant.combine == "pairs" else 1))
    columns += [block.first for block in plan.waves.blocks] if plan.waves else []
    bulk = starts["source"] + [count * variant.itemsize for count in columns]
    if variant.combine != "pullback":
        bulk += starts["out"]
    if variant.encoding == "table":
        bulk += starts["table"]
    return 16 if plan.dense and _multiples(bulk, 16) else 0


def _loop_axis(plan: Plan) -> Axis:
    """A shared axis if one is long enough to be worth it, else the one with the nearest rows."""
    enough = [axis for axis in plan.axes if axis.size >= arguments.unroll(plan.variant)]
    shared = [axis for axis in enough if axis.shared and plan.dense]
    if not enough:
        return max(plan.axes)
    return min(shared or enough, key=lambda axis: abs(axis.step.source or axis.step.out))


def _map_threads(plan: Plan, align: int, multiprocessors: int) -> tuple[Form, ThreadMap]:
    variant, row, loop = plan.variant, plan.row, _loop_axis(plan)
    form = Form(align, reuses=loop.shared and loop.size > 1 and variant.combine != "pullback")
    form = form._replace(paired=align == 16 and plan.paired)
    encoded = row.width // arguments.lanes(variant, form)
    columns = encoded + row.copied // arguments.copy_lanes(variant, form)
    others = [axis for axis in plan.axes if axis is not loop]
    around = math.prod(axis.size for axis in others)

    # Only where arithmetic is the limit do more rows pay: in 16-bit types, or with nothing to read.
    limited = not form.reuses and (variant.itemsize == 2 or variant.combine == "write")
    rows = BUSY_ROWS if limited else ROWS
    if align != 16 or variant.encoding == "weights":  # more set-up for each byte moved
        rows *= 4
    if variant.combine == "pullback":
        rows = columns = encoded = 1
    while rows > 1 and columns * around * loop.size < rows * multiprocessors * RESIDENT_THREADS:
        rows //= 2
    runs = Axis(-(-loop.size // rows), Cursor(*(step * rows for step in loop.step)))
    digits = [
        Digit(axis.size, reciprocal(axis.size), axis.step, rows if axis is runs else 0)
        for axis in sorted([runs, *others], key=lambda axis: abs(axis.step.out))
    ]
    total = columns * runs.size * around
    return form, ThreadMap(total, columns, reciprocal(columns), encoded, rows, loop, *digits)


def _lay_out(plan: Plan, device: int) -> tuple[Tables, constants.Constant | None]:
    if plan.waves is None:
        return Tables(), None
    content, starts = b"", {}
    for name, values in plan.waves.arrays(plan.variant.compute).items():
        starts[name] = len(content)
        content += values.tobytes() + bytes(-values.nbytes % 16)
    constant = constants.resident(device, content)
    return Tables(**{name: constant.address + at for name, at in starts.items()}), constant


def prepare(plan: Plan, call: Call, device: int, stream: object) -> Launch:
    about = driver.describe(device)
    tables, constant = _lay_out(plan, device)
    form, threads = _map_threads(plan, _alignment(plan, call), about.multiprocessors)
    image = compiler.image(plan.variant, form, about.architecture, about.driver_version // 1000)
    start = driver.launcher(device, image, BLOCK_THREADS, _ARGUMENT_BYTES)

    def run(packed: bytes, stream: int, blocks: int) -> None:
        if constant is not None:
            constant.use(stream)
        constants.release_unused(device, stream)
        start(stream, blocks, packed)

    blocks = -(-threads.total // BLOCK_THREADS)  # all on x, whose limit is 2**31 - 1
    return Launch(run, Arguments(call, plan.row, tables, threads), (stream, blocks))
