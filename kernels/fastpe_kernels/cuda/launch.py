"""A plan to a CUDA launch: the kernel's form, its grid and its arguments."""

from __future__ import annotations

from collections.abc import Sequence

from ..launch import Launch, Task
from ..plan import ITEMSIZE, Axis, Call, Cursor, Plan, Tables, Word
from . import compiler, constants, driver, grid
from .arguments import Alternative, Arguments, Form

#: The architectures that run float64 at half the rate of float32. The others have 1/32 or 1/64.
FAST_FLOAT64 = (80, 90, 100)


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
    starts["phase"].append(row.phase_row_step)
    within = {"out": row.out_step, "source": row.source_step, "table": row.table_step}
    within |= {"positions": row.coordinate_step, "phase": row.phase_step}
    dtypes = {"out": variant.dtype, "source": variant.dtype} | variant._asdict()
    for name in Call._fields:
        dtype = dtypes.get(name)
        if dtype and not _multiples([*starts[name], within.get(name, 0)], ITEMSIZE[dtype]):
            return 1

    columns = [row.copied, *plan.boundaries]
    bulk = starts["source"] + [count * variant.itemsize for count in columns]
    if variant.combine != "pullback":
        bulk += starts["out"]
    if variant.reads_rows:
        bulk += starts["table"] + starts["phase"]
    return 16 if plan.dense and _multiples(bulk, 16) else 0


def _adjacent_tokens(plan: Plan, call: Call) -> int:
    """`Form.tokens`: as many as every run's start and length allow, up to 16 bytes."""
    (own_outer, line, *shared), row, size = plan.axes, plan.row, plan.variant.itemsize
    starts = [line.size * size, call.out, row.out_step]
    starts += [call.source, row.source_step] * plan.reads_source
    for axis in (own_outer, *shared, *plan.outer):
        starts += [axis.step.out, axis.step.source * plan.reads_source]
    return next(width for width in (16, 8, 4, 2) if _multiples(starts, width)) // size


def _laid_out_as(name: str, plan: Plan, call: Call) -> Task:
    """As if the source and out both lay where that one of them does."""

    def moved(axis: Axis) -> Axis:
        step = getattr(axis.step, name)
        return axis._replace(step=axis.step._replace(source=step, out=step))

    step, address = getattr(plan.row, f"{name}_step"), getattr(call, name)
    plan = plan._replace(
        row=plan.row._replace(source_step=step, out_step=step),
        axes=tuple(map(moved, plan.axes)),
        outer=tuple(map(moved, plan.outer)),
    )
    return Task(plan, call._replace(source=address, out=address))


def _along_tokens(plan: Plan, call: Call) -> Form | None:
    """For aligned data whose columns are not all adjacent, a form that has vectors anyway."""
    if plan.lengthwise:
        return Form(0, reuses=True, tokens=_adjacent_tokens(plan, call))
    if plan.variant.combine != "add":
        return None
    for turned, straight in (("source", "out"), ("out", "source")):
        along = _laid_out_as(turned, plan, call)
        if along.plan.lengthwise and _alignment(*_laid_out_as(straight, plan, call)) == 16:
            tokens = min(_adjacent_tokens(*along), 4)  # more would not fit the registers
            return Form(16, reuses=True, tokens=tokens, turned=turned) if tokens > 1 else None
    return None


def _arithmetic(plan: Plan, architecture: int) -> Plan:
    """The choices that change bits, which therefore must not depend on sizes or strides."""
    variant, twins = plan.variant, plan.waves and plan.waves.twins
    # A thread takes 16 bytes of each half, which shorter halves would not give it.
    if twins and (variant.rotates or twins.pairing == "pairs" or plan.row.width % 16 == 0):
        plan = plan.twinned()
    split = (
        architecture not in FAST_FLOAT64
        and (variant.encoding == "weights" or variant.coordinates > 1)
        and variant.positions in ("float32", "float16", "bfloat16")
        and variant.compute == "float32"
        and variant.combine in ("add", "write")
    )
    return plan._replace(variant=plan.variant._replace(split=split))


def _lay_out(plan: Plan, device: int) -> tuple[Tables, Alternative, constants.Constant | None]:
    if plan.waves is None:
        return Tables(), Alternative(), None
    arrays, switch = plan.waves.arrays(plan.variant.compute), plan.switch
    content, starts = b"", {}
    for name, values in (arrays | ({"switch": switch.rates} if switch else {})).items():
        starts[name] = len(content)
        content += values.tobytes() + bytes(-values.nbytes % 16)
    constant, other = constants.resident(device, content), Alternative()
    tables = Tables(**{name: constant.address + starts[name] for name in arrays})
    if switch:
        other = Alternative(switch.flag, constant.address + starts["switch"], switch.amplitude)
    return tables if plan.rates is None else tables._replace(rates=plan.rates), other, constant


def prepare(tasks: Sequence[Task], device: int, stream: object) -> Launch:
    about = driver.describe(device)
    plans = [_arithmetic(each.plan, about.architecture) for each in tasks]
    calls = [each.call for each in tasks]
    tables, alternatives, uploaded = zip(*(_lay_out(each, device) for each in plans), strict=True)
    aligns = set(map(_alignment, plans, calls))
    if aligns == {0} and not plans[0].dense and (along := _along_tokens(plans[0], calls[0])):
        dealt = grid.deal_lengthwise(plans[0], along)
    else:
        dealt = grid.deal(plans, 1 if 1 in aligns else min(aligns), about)
    form, threads, shape, split = dealt
    image = compiler.image(plans[0].variant, form, about.architecture, about.driver_version // 1000)
    start = driver.launcher(device, image)
    used = list({id(each): each for each in uploaded if each is not None}.values())

    def run(packed: bytes, stream: int, *shape: int) -> None:
        for constant in used:
            if stream not in constant.settled:
                constant.use(stream)
        constants.release_unused(device, stream)
        start(packed, stream, *shape)

    rows = [each.row for each in plans]
    # For two tasks, these words are laid out as `Both` is.
    words = (*map(Arguments, calls, rows, tables, threads, alternatives), split)
    return Launch(run, words, (stream, *shape), image.words)
