"""A plan to a CUDA launch: the kernel's form, its grid and its arguments."""

from __future__ import annotations

from ..launch import Launch
from ..plan import ITEMSIZE, Call, Cursor, Plan, Tables, Word
from . import compiler, constants, driver, grid
from .arguments import Arguments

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
    within = {"out": row.out_step, "source": row.source_step, "table": row.table_step}
    within |= {"positions": row.coordinate_step, "phase": row.phase_step}
    dtypes = {"out": variant.dtype, "source": variant.dtype} | variant._asdict()
    for name in Call._fields:
        dtype = dtypes.get(name)
        if dtype and not _multiples([*starts[name], within.get(name, 0)], ITEMSIZE[dtype]):
            return 1

    columns = [row.encoded_from, row.copied, row.copied_from]
    columns.append(row.width * (2 if variant.pairing == "pairs" else 1))
    columns += [block.first * variant.span for block in plan.waves.blocks] if plan.waves else []
    bulk = starts["source"] + [count * variant.itemsize for count in columns]
    if variant.combine != "pullback":
        bulk += starts["out"]
    if variant.encoding == "table":
        bulk += starts["table"]
    return 16 if plan.dense and _multiples(bulk, 16) else 0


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
        and variant.combine != "pullback"
    )
    return plan._replace(variant=plan.variant._replace(split=split))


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
    plan = _arithmetic(plan, about.architecture)
    tables, constant = _lay_out(plan, device)
    form, threads, shape = grid.deal(plan, _alignment(plan, call), about.multiprocessors)
    image = compiler.image(plan.variant, form, about.architecture, about.driver_version // 1000)
    start = driver.launcher(device, image)

    def run(packed: bytes, stream: int, *shape: int) -> None:
        if constant is not None:
            constant.use(stream)
        constants.release_unused(device, stream)
        start(packed, stream, *shape)

    return Launch(run, Arguments(call, plan.row, tables, threads), (stream, *shape), image.words)
