"""Prepares a plan's CUDA launch: the kernel's configuration, its grid and its arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..launch import Launch
from ..plan import ITEMSIZE, Addresses, Axis, Cursor, Plan, Tables, Variant
from . import compiler, constants, driver, grid
from .arguments import Alternative, Arguments, KernelConfig

#: These architectures run float64 at half the rate of float32. The others run it at 1/32 or 1/64.
FAST_FLOAT64 = (80, 90, 100)


def _multiples(words: list[int], power_of_two: int) -> bool:
    """Returns whether every word is a multiple of that number, adding only one guard to a tape."""
    bits = 0
    for word in words:
        bits |= word
    return bits % power_of_two == 0


def _alignment(plan: Plan) -> int:
    """Returns the alignment that the plan's addresses and strides allow, for `KernelConfig.align`.

    That is 16 if rows can move as 16-byte vectors, 1 if some element is misaligned, and else 0.
    """
    variant, addresses, row = plan.variant, plan.addresses, plan.row
    starts = {name: [address] for name, address in addresses._asdict().items()}
    for name in Cursor._fields:
        starts[name] += [getattr(axis.step, name) for axis in (*plan.axes, *plan.outer)]
    starts["source"].append(row.source_row_step)
    starts["table"].append(row.table_row_step)
    starts["sines"].append(row.sines_row_step)
    starts["fourier_weights"].append(row.weights_row_step)
    starts["norm_weight"].append(row.norm_weight_head_step)
    within = {"out": row.out_step, "source": row.source_step, "table": row.table_step}
    within |= {"positions": row.coordinate_step, "phase": row.phase_step}
    within |= {
        "sines": row.sines_step,
        "fourier_weights": row.weights_step,
        "norm_weight": row.norm_weight_step,
        "level_weights": row.level_weights_step,
        "variance": row.variance_step,
        "direction": row.direction_step,
    }
    dtypes = {"out": variant.dtype, "source": variant.gradient or variant.dtype} | variant._asdict()
    for name in Addresses._fields:
        dtype = dtypes.get(name)
        if dtype and not _multiples([*starts[name], within.get(name, 0)], ITEMSIZE[dtype]):
            return 1
    if variant.by_points:  # These move only the rows of a hash grid's table as vectors.
        return 16 if variant.table_stride == 1 and addresses.table % 16 == 0 else 0

    columns = [row.copied, *plan.boundaries]
    bulk = starts["source"] + [count * variant.itemsize for count in columns]
    if not variant.combine.reduces:
        bulk += starts["out"]
    bulk += starts["norm_input"] + starts["norm_weight"]
    if variant.reads_rows and variant.table_stride == 1:
        bulk += starts["table"] + starts["sines"]
    return 16 if plan.dense and _multiples(bulk, 16) else 0


def _scatters_draws(plan: Plan) -> bool:
    """Returns whether dropout must take single elements, because out is not contiguous.

    An aligned vector of a contiguous result has the draws of one counter, so it needs one call of
    the generator.
    """
    steps = [(axis.step.out, axis.step.element) for axis in (*plan.axes, *plan.outer)]
    steps.append((plan.row.out_step, plan.row.element_step))
    size = plan.variant.itemsize
    return plan.variant.drops and any(out != element * size for out, element in steps)


def _adjacent_tokens(plan: Plan) -> int:
    """Returns how many adjacent tokens one access can move, for `KernelConfig.tokens`.

    That is as many as the start and the length of every run allow, up to 16 bytes.
    """
    (own_outer, line, *shared), row, size = plan.axes, plan.row, plan.variant.itemsize
    starts = [line.size * size, plan.addresses.out, row.out_step]
    starts += [plan.addresses.source, row.source_step] * plan.reads_source
    for axis in (own_outer, *shared, *plan.outer):
        starts += [axis.step.out, axis.step.source * plan.reads_source]
    return next(width for width in (16, 8, 4, 2) if _multiples(starts, width)) // size


def _laid_out_as(name: str, plan: Plan) -> Plan:
    """Returns the plan as if both the source and out had the layout of the one that is named."""

    def moved(axis: Axis) -> Axis:
        step = getattr(axis.step, name)
        return axis._replace(step=axis.step._replace(source=step, out=step))

    step, address = getattr(plan.row, f"{name}_step"), getattr(plan.addresses, name)
    return plan._replace(
        addresses=plan.addresses._replace(source=address, out=address),
        row=plan.row._replace(source_step=step, out_step=step),
        axes=tuple(map(moved, plan.axes)),
        outer=tuple(map(moved, plan.outer)),
    )


def _along_tokens(plan: Plan) -> KernelConfig | None:
    """Returns the configuration of a kernel whose vectors lie along the tokens, if one applies.

    That lets aligned data move in vectors although its columns are not all adjacent.
    """
    if plan.lengthwise:
        return KernelConfig(0, reuses=True, tokens=_adjacent_tokens(plan))
    if not plan.variant.combine.adds:
        return None
    for transposed, straight in (("source", "out"), ("out", "source")):
        along = _laid_out_as(transposed, plan)
        if along.lengthwise and _alignment(_laid_out_as(straight, plan)) == 16:
            tokens = min(_adjacent_tokens(along), 4)  # More would not fit in the registers.
            config = KernelConfig(16, reuses=True, tokens=tokens, transposed=transposed)
            return config if tokens > 1 else None
    return None


def _all_along_tokens(plan: Plan) -> Iterator[KernelConfig]:
    """Yields all that `_along_tokens` can return for the plan, at any size and alignment."""
    counts = [count for count in (1, 2, 4, 8) if count * plan.variant.itemsize <= 16]
    if plan.lengthwise:
        yield from (KernelConfig(0, reuses=True, tokens=count) for count in counts)
    elif plan.variant.combine.adds:
        for transposed in ("source", "out"):
            if _laid_out_as(transposed, plan).lengthwise:
                for count in counts[1:3]:
                    yield KernelConfig(16, reuses=True, tokens=count, transposed=transposed)


def _choose_arithmetic(plan: Plan, architecture: int) -> Plan:
    """Returns the plan with twins and split rates chosen for this architecture.

    These choices change the result's bits, so they must not depend on token counts or strides.
    """
    variant, twins = plan.variant, plan.waves and plan.waves.twins
    # Twins in halves need a width that is a multiple of 16, so that a thread can take 16 bytes of
    # each half.
    if twins and (variant.rotates or twins.pairing == "pairs" or plan.row.width % 16 == 0):
        plan = plan.twinned()
    split = (
        architecture not in FAST_FLOAT64
        and (variant.encoding == "weights" or variant.coordinates > 1)
        and variant.positions in ("float32", "float16", "bfloat16")
        and variant.compute == "float32"
        and variant.combine.is_columnwise
        and not variant.by_points
    )
    return plan._replace(variant=plan.variant._replace(split=split))


def _upload_waves(plan: Plan, device: int) -> tuple[Tables, Alternative, constants.Constant | None]:
    """Puts the plan's waves on the device, and returns their addresses and the owning constant."""
    arrays, switch = plan.waves.arrays(plan.variant.compute) if plan.waves else {}, plan.switch
    if plan.hash_grid is not None:
        arrays["hash_grid"] = plan.hash_grid
    if not arrays:
        return Tables(), Alternative(), None
    content, starts = b"", {}
    for name, values in (arrays | ({"switch": switch.rates} if switch else {})).items():
        starts[name] = len(content)
        content += values.tobytes() + bytes(-values.nbytes % 16)
    constant, other = constants.resident(device, content), Alternative()
    tables = Tables(**{name: constant.address + starts[name] for name in arrays})
    if switch:
        other = Alternative(switch.flag, constant.address + starts["switch"], switch.amplitude)
    return tables if plan.rates is None else tables._replace(rates=plan.rates), other, constant


def prepare(plans: Sequence[Plan], device: int, stream: object) -> Launch:
    """Returns the launch of one plan, or two of one variant, compiling its kernel if need be."""
    properties = driver.describe(device)
    plans = [_choose_arithmetic(each, properties.architecture) for each in plans]
    tables, alternatives, uploaded = zip(
        *(_upload_waves(each, device) for each in plans), strict=True
    )
    aligns = set(map(_alignment, plans))
    if plans[0].variant.by_points:
        chosen = grid.points_launch_config(plans[0], *aligns)
    elif _scatters_draws(plans[0]):
        chosen = grid.launch_config(plans, int(aligns == {1}), properties)
    elif aligns == {0} and not plans[0].dense and (along := _along_tokens(plans[0])):
        chosen = grid.lengthwise_launch_config(plans[0], along)
    else:
        chosen = grid.launch_config(plans, 1 if 1 in aligns else min(aligns), properties)
    config, threads, shape, split = chosen
    image = compiler.image(plans[0].variant, config, properties.architecture)
    start = driver.launcher(device, image)
    used = list({id(each): each for each in uploaded if each is not None}.values())

    def run(packed: bytes, stream: int, *shape: int) -> None:
        for constant in used:
            if stream not in constant.settled:
                constant.use(stream)
        constants.release_unused(device, stream)
        start(packed, stream, *shape)

    addresses, rows = [each.addresses for each in plans], [each.row for each in plans]
    # For two plans, these words are laid out as `Both` is.
    words = (*map(Arguments, addresses, rows, tables, threads, alternatives), split)
    return Launch(run, words, (stream, *shape), image.words)


def forms(plan: Plan, architecture: int, joined: bool) -> set[tuple[Variant, KernelConfig]]:
    """Returns every kernel that `prepare` can choose for the plan, at any size and alignment.

    `joined` says whether the plan may also share its launch with a second one.
    """
    if plan.variant.by_points:
        aligns = (0, 1, 16) if plan.variant.table else (1, 16)
        return {(plan.variant, KernelConfig(align, reuses=False)) for align in aligns}
    # Rows of an odd width never divide into vectors. A rotation's `Row.width` counts pairs.
    vectors = plan.variant.rotates or plan.row.width % 2 == 0
    configs = [*grid.all_configs(plan.variant, vectors, joined), *_all_along_tokens(plan)]
    # Whether the width is a multiple of 16 may decide the arithmetic.
    resized = (plan._replace(row=plan.row._replace(width=width)) for width in (2, 16))
    variants = {_choose_arithmetic(each, architecture).variant for each in resized}
    return {(variant, config) for variant in variants for config in configs}
