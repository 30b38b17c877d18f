"""A checked request to the kernels' `Plan`."""

from __future__ import annotations

import math
from typing import Any

from fastpe_kernels.plan import ITEMSIZE, Axis, Cursor, Plan, Row, Variant, number

from ._request import Array, Arrays, Options
from ._shapes import Layout, Problem, grid_of, is_integer
from ._spec import Fourier, Nerf
from ._waves import Recipe, waves
from .encodings import Grid, Rotary, Sinusoidal

#: The widest points whose projection is fused, on the host and on a GPU. docs/performance.md has
#: the measurements. Wider ones are projected by the array library.
FUSED_INPUTS = {"cpu": 64, "cuda": 8}


def fuses(inputs: int, on_gpu: bool) -> bool:
    return inputs <= FUSED_INPUTS["cuda" if on_gpu else "cpu"]


def projects(options: Options, problem: Problem, on_gpu: bool) -> bool:
    """Whether the array library has to `project` the points first."""
    return isinstance(options.encoding, Fourier) and not fuses(problem.coordinates or 1, on_gpu)


def project(xp: Any, points: Array, weights: Array, phase: Array) -> Array:
    """Their angles, in float64 so as to keep the fused kernel's accuracy."""

    def double(array: Array) -> Array:
        return array.double() if hasattr(array, "double") else array.astype(xp.float64, copy=False)

    angles = double(points) @ double(weights).T
    if phase is not None:
        angles += double(phase)
    return angles


def contiguous(shape: tuple[int, ...], dtype: str, device: int | None) -> Layout:
    strides = tuple(ITEMSIZE[dtype] * math.prod(shape[k + 1 :]) for k in range(len(shape)))
    return Layout(shape, dtype, strides, device)


def amplitude(options: Options) -> float:
    encoding: Any = options.encoding
    if grid := grid_of(encoding):
        encoding = grid.axis
    if isinstance(encoding, Sinusoidal):
        return encoding.amplitude
    if isinstance(encoding, Rotary):
        return float((encoding.scaling or {}).get("attention_factor", 1.0))
    return options.scale


def start(options: Options) -> int:
    """What to add to the offset. A grid's start is in its waves."""
    return options.encoding.start if isinstance(options.encoding, Sinusoidal) else 0


def recipe(options: Options, problem: Problem, given: Arrays, code: str) -> Recipe:
    """`given` needs shapes only."""
    fourier = isinstance(options.encoding, Fourier)
    return Recipe(
        options.encoding,
        code,
        int(problem.coded),
        int(given.table.shape[0] if fourier else problem.coordinates or 1),
        options.order + (options.operation == "pullback"),
        stepped=isinstance(options.encoding, Grid) and given.positions is None,
        backwards=options.operation == "rotate" and options.scale < 0,
    )


def _code(options: Options, problem: Problem, given: Arrays, on_gpu: bool) -> str:
    if options.encoding is None:
        return "table"
    if isinstance(options.encoding, (Fourier, Nerf)):
        if not fuses(problem.coordinates or 1, on_gpu):
            return "select"
        return "weights" if isinstance(options.encoding, Fourier) else "real"
    return "integer" if given.positions is None or is_integer(given.positions.dtype) else "real"


def _fold(axes: list[Axis]) -> tuple[Axis, ...]:
    """In the output's memory order, with neighbours merged where every operand allows it."""
    folded: list[Axis] = []
    for axis in sorted((a for a in axes if a.size > 1), key=lambda a: -abs(a.step.out)):
        if folded and folded[-1].step == tuple(step * axis.size for step in axis.step):
            axis = Axis(folded.pop().size * axis.size, axis.step)
        folded.append(axis)
    return tuple(folded)


def _axes(problem: Problem, given: Arrays, out: Layout, counts: bool) -> tuple[Axis, ...]:
    steps = [{"out": stride} for stride in out.strides[:-1]]
    for field, layout, axes in zip(Arrays._fields, given, problem.axes, strict=True):
        for k, axis in enumerate(axes or ()):
            steps[axis][field] = layout.strides[k] if layout.shape[k] > 1 else 0
    for axis in problem.counted if counts else ():
        steps[axis]["index"] = math.prod(problem.tokens[k] for k in problem.counted if k > axis)
    return _fold([Axis(n, Cursor(**step)) for n, step in zip(problem.tokens, steps, strict=True)])


def plan(options: Options, problem: Problem, given: Arrays, out: Layout, target: str) -> Plan:
    """`target` is "fresh" for a new result, "source" in place, or "other"."""
    operation, encoding = options.operation, options.encoding
    code = _code(options, problem, given, out.device is not None)
    table = None if code == "table" else waves(recipe(options, problem, given, code))
    if operation == "features" and problem.copied:  # the points themselves come first
        given = given._replace(source=given.positions)
        problem = problem._replace(axes=problem.axes._replace(source=problem.axes.positions))
    if code == "select":
        given = given._replace(table=None, phase=None)

    combine = {"add": "add", "embed": "add", "pullback": "pullback"}.get(operation, "write")
    if operation == "rotate":
        combine = "halves" if encoding.layout == "halves" else "pairs"
    copied = 0 if target == "source" and operation == "rotate" else problem.copied
    prefix = encoding.prefix if isinstance(encoding, Grid) else 0
    dtypes = {k: v and v.dtype for k, v in zip(Arrays._fields[1:], given[1:], strict=True)}
    variant = Variant(
        combine,
        code,
        problem.dtype,
        coordinates=problem.coordinates or 1 if code in ("real", "weights") else 1,
        grid=bool(table and table.blocks),
        prefixed=prefix > 0,
        amplified=table is not None and amplitude(options) != 1,
        copies=copied > 0,
        **dtypes,
    )

    def step(layout: Layout | None, axis: int) -> int:
        if layout is None or not layout.shape:
            return 0
        return layout.strides[axis] if layout.shape[axis] > 1 else ITEMSIZE[layout.dtype]

    row = Row(
        width=problem.coded // 2 if variant.rotates else problem.coded,
        coded_from=0 if variant.rotates else copied,
        copied=copied,
        copied_from=problem.coded if variant.rotates and copied else 0,
        out_step=step(out, -1),
        source_step=step(given.source, -1),
        source_rows=given.source.shape[0] if given.ids else 0,
        source_row_step=given.source.strides[0] if given.ids else 0,
        table_rows=given.table.shape[0] if given.table else 0,
        table_row_step=given.table.strides[0] if given.table else 0,
        table_step=step(given.table, -1),
        coordinate_step=step(given.positions, -1) if problem.coordinates else 0,
        phase_step=step(given.phase, 0),
        prefix=prefix,
        scale=number(options.scale, variant),
        amplitude=number(amplitude(options), variant),
    )
    axes = _axes(problem, given, out, counts=given.positions is None or prefix > 0)
    return Plan(variant, row, axes, table, overwrites=target == "other")
