"""Lowers a checked request to a `Plan`, which is all that the kernels see of a call.

The kernels know nothing of array libraries, shapes or encodings. `plan` reduces those to a
`Variant`, which has the choices that are compiled in, and to data: addresses, strides in bytes and
waves. Adding a sinusoidal encoding to a float32 x of shape (2, 16, 512) becomes:

    Variant(combine=add, encoding='integer', dtype='float32')
    Row(width=512, out_step=4, source_step=4, ...)
    Axis(size=2, step=Cursor(out=32768, source=32768))
    Axis(size=16, step=Cursor(out=2048, source=2048, index=1))

The `Row` describes one token's columns. Each `Axis` is a loop over tokens, and its step says how
far each array, and the token's index in the sequence, advances from one token to the next.
"""

from __future__ import annotations

import math
from typing import cast

from fastpe_kernels.plan import (
    ITEMSIZE,
    POINT_KERNELS,
    Addresses,
    Axis,
    Combination,
    Cursor,
    EncodingKind,
    Norm,
    Plan,
    Row,
    Switch,
    Target,
    Variant,
)
from fastpe_kernels.replay.tape import bits_of

from .._call import scalings, views
from .._call.request import Arrays, Layout, Options, Problem, Request
from .._call.rotations import mean_axes, per_head
from .._call.shapes import is_integer
from .projection import fuses
from .waves import Recipe, waves


def _in_kernel(field: str) -> str:
    """Returns the kernels' name for an input. To them, every array of rows is the table."""
    return {"cos": "table", "params": "table", "sin": "sines"}.get(field, field)


def contiguous(shape: tuple[int, ...], dtype: str, device: int | None) -> Layout:
    strides = tuple(ITEMSIZE[dtype] * math.prod(shape[k + 1 :]) for k in range(len(shape)))
    return Layout(shape, dtype, strides, device)


def recipe(options: Options, problem: Problem, given: Arrays, kind: EncodingKind) -> Recipe:
    """Returns the `Recipe` of a call's waves. `given` may hold arrays or their `Layout`s."""
    encoding = options.encoding
    return Recipe(
        encoding,
        kind,
        int(problem.encoded),
        int(given.fourier_weights.shape[0] if encoding._weighted else problem.coordinates or 1),
        options.order + options.operation.combine.reduces,
        stepped=encoding._grid is not None and given.positions is None,
        rotates=options.operation.rotates,
        backwards=options.backwards,
    )


def _combination(options: Options) -> Combination:
    combine = options.operation.combine
    return combine._replace(pairing="pairs") if options.encoding._interleaved else combine


def _kind(options: Options, problem: Problem, given: Arrays, on_gpu: bool) -> EncodingKind:
    """Returns how the kernel gets its encoding. `Variant.encoding` describes each kind."""
    if kind := options.encoding._point_kernel:
        return cast(EncodingKind, kind)
    if given.rows is not None:
        return "table" if problem.axes.cos is None else "given"
    if not options.encoding._computed:
        return "none"
    if options.encoding._of_points:
        if not fuses(problem.coordinates or 1, on_gpu):
            return "select"
        return "weights" if options.encoding._weighted else "real"
    return "integer" if given.positions is None or is_integer(given.positions.dtype) else "real"


def _fold(axes: list[Axis]) -> tuple[Axis, ...]:
    """Sorts the axes into the output's memory order, and drops those of size 1.

    Two neighbours are merged into one loop if every array steps evenly across both.
    """
    folded: list[Axis] = []
    for axis in sorted((a for a in axes if a.size > 1), key=lambda a: -abs(a.step.out)):
        if folded and folded[-1].step == tuple(step * axis.size for step in axis.step):
            axis = Axis(folded.pop().size * axis.size, axis.step)
        folded.append(axis)
    return tuple(folded)


def _axes(
    problem: Problem, given: Arrays, out: Layout, elements: Layout | None, variant: Variant
) -> tuple[Axis, ...]:
    """Returns the loops over the tokens. `elements` has the strides by which dropout counts."""
    counts = (given.positions is None and variant.encoding != "given") or variant.prefixed
    steps = [{"out": stride} for stride in out.strides[:-1]]
    if variant.combine.scatters:  # Every token adds to the same result.
        counts, steps = True, [{} for _ in problem.tokens]
    for step, stride in zip(steps, elements.strides if elements else (), strict=False):
        step["element"] = stride
    if problem.heads is not None and any(variant.norm or ()):
        steps[problem.heads]["head"] = 1
    for field, layout in given.given():
        for k, axis in enumerate(getattr(problem.axes, field) or ()):
            steps[axis][_in_kernel(field)] = layout.strides[k] if layout.shape[k] > 1 else 0
    for axis in problem.counted if counts else ():
        steps[axis]["index"] = math.prod(problem.tokens[k] for k in problem.counted if k > axis)
    return _fold([Axis(n, Cursor(**step)) for n, step in zip(problem.tokens, steps, strict=True)])


def _norm(options: Options, problem: Problem, weight: Layout | None) -> Norm | None:
    if options.norm is None:
        return None
    across = options.norm.across_heads and problem.heads is not None
    return Norm(across and problem.tokens[problem.heads or 0] > 1, per_head(problem, weight))


def _with_norm(
    row: Row, options: Options, problem: Problem, weight: Layout | None, compute: str
) -> Row:
    """Returns the row with the numbers of its norm."""
    assert options.norm is not None
    count = math.prod(int(problem.shape[axis]) for axis in mean_axes(options, problem))
    numbers = {
        "eps": options.norm.eps,
        "share": 1 / count,
        "weight_offset": options.norm.weight_offset,
    }
    row = row._replace(**{name: bits_of(number, compute) for name, number in numbers.items()})
    if weight is not None:
        apart = weight.strides[0] * (problem.shape[-1] if len(weight.shape) == 1 else 1)
        row = row._replace(norm_weight_step=weight.strides[-1], norm_weight_head_step=apart)
    if partials := dict(problem.extra).get("partials"):
        rows, columns = partials.shape
        row = row._replace(partials=rows, partial_bytes=columns * ITEMSIZE[compute])
    return row


def _table_stride(given: Arrays) -> int:
    """Returns the value of `Variant.table_stride`."""
    tables = [each for each in (given.rows, given.sin, given.params) if each and each.shape[-1] > 1]
    for stride in (1, 2):
        if all(each.strides[-1] == stride * ITEMSIZE[each.dtype] for each in tables):
            return stride
    return 0


def plan(
    request: Request,
    problem: Problem,
    layouts: dict[str, Layout],
    addresses: dict[str, int],
    target: Target,
) -> Plan:
    """Returns the `Plan` of a checked request.

    `layouts` and `addresses` describe each array that the kernel uses, by its field or as "out".
    """
    options, out = request.options, layouts["out"]
    given = Arrays(**{field: each for field, each in layouts.items() if field != "out"})
    given = views.layouts(given, problem.channel_axis)
    options, out = views.options_for(problem, options), views.layout_last(out, problem.channel_axis)
    kind, encoding = _kind(options, problem, given, out.device is not None), options.encoding
    table = waves(recipe(options, problem, given, kind)) if encoding._computed else None
    if encoding._of_points and problem.copied > 0 and not options.operation.combine.reduces:
        # The result has the points themselves, which are then the source too.
        given = given._replace(source=given.positions)
        addresses = addresses | {"source": addresses["positions"]}
        problem = problem._replace(axes=problem.axes._replace(source=problem.axes.positions))
    if kind == "select":
        given = given._replace(fourier_weights=None, phase=None)

    copied = 0 if target is Target.IN_PLACE and options.norm is None else problem.copied
    dtypes = {_in_kernel(field): each.dtype for field, each in given.given() if field != "source"}
    if kind == "hashing" and given.source is not None:
        dtypes["gradient"] = given.source.dtype
    reads_coordinates = options.operation.rotates or kind in ("real", "weights", *POINT_KERNELS)
    amplified_on_device = given.factor is not None and encoding._weighted
    variant = Variant(
        _combination(options),
        kind,
        problem.dtype,
        coordinates=int(problem.coordinates or 1) if reads_coordinates else 1,
        features=encoding._features,
        grid=bool(table and table.blocks),
        prefixed=encoding._prefix > 0,
        amplified=table is not None and (options.full_amplitude != 1 or amplified_on_device),
        copies=copied > 0,
        per_channel=given.cos is not None and given.cos.shape[-1] == problem.encoded,
        table_stride=_table_stride(given),
        norm=_norm(options, problem, given.norm_weight),
        drops=options.drop_below > 0,
        transient_rates=scalings.is_dynamic_and_extended(encoding._scaling),
        **dtypes,
    )

    def step(layout: Layout | None, axis: int) -> int:
        if layout is None or not layout.shape:
            return 0
        return layout.strides[axis] if layout.shape[axis] > 1 else ITEMSIZE[layout.dtype]

    row = Row(
        width=problem.encoded // 2 if variant.rotates else problem.encoded,
        encoded_from=problem.first if variant.rotates or encoding._input_last else copied,
        copied=copied,
        copied_to=problem.encoded if encoding._input_last else 0,
        out_step=step(out, -1),
        source_step=step(given.source, -1),
        source_rows=given.source.shape[0] if given.ids else 0,
        source_row_step=given.source.strides[0] if given.ids else 0,
        table_rows=given.rows.shape[0] if kind == "table" else 0,
        table_row_step=given.rows.strides[0] if kind == "table" else 0,
        table_step=step(given.rows or given.params, -1),
        coordinate_step=step(given.positions, -1) if problem.coordinates else 0,
        sines_row_step=given.sin.strides[0] if given.sin and kind == "table" else 0,
        sines_step=step(given.sin, -1),
        weights_row_step=given.fourier_weights.strides[0] if given.fourier_weights else 0,
        weights_step=step(given.fourier_weights, -1),
        phase_step=step(given.phase, -1),
        level_weights_step=step(given.level_weights, -1),
        variance_step=step(given.variance, -1),
        direction_step=step(given.direction, -1),
        prefix=encoding._prefix,
        scale=bits_of(-1.0 if options.backwards else options.scale, variant.compute),
        amplitude=bits_of(options.full_amplitude, variant.compute),
    )
    elements = None
    if variant.drops:
        # The strides of a contiguous array of bytes count its elements in row-major order.
        elements = views.layout_last(contiguous(problem.shape, "int8", None), problem.channel_axis)
        gain = bits_of(options.gain, variant.compute)
        row = row._replace(
            element_step=step(elements, -1), drop_below=options.drop_below, gain=gain
        )
    if options.norm is not None:
        row = _with_norm(row, options, problem, given.norm_weight, variant.compute)
    if variant.combine.scatters:
        size = out.shape[0] * variant.itemsize // options.partial_rows
        row = row._replace(partials=options.partial_rows, partial_bytes=size)
    axes = _axes(problem, given, out, elements, variant)
    first = {_in_kernel(field): address for field, address in addresses.items()}
    offset = request.offset + encoding._start
    addressed = Addresses(offset, **first)
    return Plan(variant, addressed, row, axes, table, target, hash_grid=encoding._for_kernels)


def switched(usual: Plan, other: Plan, flag: int) -> Plan:
    """Merges two plans of a rotation into one that chooses between them on the GPU.

    The kernel takes the rates and the amplitude of `other` if the bool at the address `flag` is
    set, and those of `usual` if not.
    """
    assert other.waves is not None and other.waves.cosines.rates is not None
    amplified = usual.variant.amplified or other.variant.amplified
    return usual._replace(
        variant=usual.variant._replace(switched=True, amplified=amplified),
        switch=Switch(flag, other.waves.cosines.rates, other.row.amplitude),
    )
