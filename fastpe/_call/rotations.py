"""The shape rule of a rotation, which also works out its pairs and its norm's heads."""

from __future__ import annotations

import itertools
import math

from ..encodings import Rotary
from . import shapes, values
from .names import Array
from .request import Arrays, Layout, Options, Problem, Shape


def _rotated_channels(rotary: Rotary, name: str, shape: Shape) -> tuple[int, int]:
    """Returns the first rotated channel and the number of rotated channels, after checking both."""
    first = rotary.first + shape[-1] if rotary.first < 0 else rotary.first
    room = shape[-1] - first
    if rotary.first and (first < 0 or room <= 0):
        raise ValueError(f"the Rotary's first is {rotary.first}, outside {name} of shape {shape}")
    if rotary.dim is None and room % 2:
        raise ValueError(
            f"{name} has shape {shape}, but channels are rotated in pairs: an odd width needs "
            f"Rotary(dim={room - 1}) or less"
        )
    if rotary.dim is not None and rotary.dim > room:
        start = f" from channel {first}" if first else ""
        raise ValueError(
            f"the Rotary's dim is {rotary.dim}, wider than {name} of shape {shape}{start}"
        )
    values.check_width(rotary.dim or room)
    return first, rotary.dim or room


def of_whole_head(rotary: Rotary, x: Array) -> Rotary:
    """Returns the rotation with the `dim` that it has for this x when it states none."""
    width = values.width("the head's width", x.shape[-1])
    room = -rotary.first if rotary.first < 0 else width - rotary.first
    if rotary.dim is not None or room < 2 or room % 2:
        return rotary
    return Rotary(rotary.base, rotary.layout, room, first=rotary.first, amplitude=rotary.amplitude)


def _table_axes(
    given: Arrays, rotary: Rotary, name: str, problem: Problem, width: int
) -> tuple[int, ...] | None:
    """Checks cos and sin, and returns the token axes that theirs lie along.

    That is None if they are matrices with a row for each position.
    """
    cos, sin, shape = given.cos.shape, given.sin.shape, given.source.shape
    if cos != sin:
        raise ValueError(f"cos has shape {cos} and sin {sin}, but they must have one shape")
    axes = problem.axes.source
    # Models hold (batch, length, width) for heads on either side of the sequence.
    if len(cos) == 3 and len(shape) == 4 and problem.counted[0] != 0:
        axes = (0, *problem.counted)
    fits = len(cos) == len(axes) + 1 and all(
        n == 1 or n == shape[k] for n, k in zip(cos, axes, strict=False)
    )
    if not (cos[0] > 0 if len(cos) == 2 else fits) or cos[-1] not in (width // 2, width):
        raise ValueError(
            f"cos has shape {cos}, but to rotate {width // 2} pairs of {name} of shape {shape} it "
            f"needs (positions, {width // 2}), or {(*shape[:-1], width // 2)} with 1 on any shared "
            f"axes, or the same with {width} columns. Pass Rotary(dim=...) to rotate only some "
            "channels"
        )
    if rotary.dim is None and cos[-1] == width // 2 and cos[-1] % 2 == 0:
        raise ValueError(
            f"cos has {width // 2} columns beside {width} channels of {name}, which can mean two "
            f"things: pass Rotary(dim={width}) if it has a column for each pair, or "
            f"Rotary(dim={width // 2}) if it has one for each channel and only half of them rotate"
        )
    if len(cos) > 2 and (given.positions is not None or given.offsets is not None):
        raise ValueError(
            "cos and sin have a row for each token, so they take no positions or offset"
        )
    return axes if len(cos) > 2 else None


def _heads(options: Options, given: Arrays, problem: Problem) -> int | None:
    """Checks the norm's weight, and returns the last token axis that is not the sequence."""
    weight, shape = given.norm_weight, given.source.shape
    if options.norm is None:
        if weight is not None:
            raise ValueError("norm_weight is given, but norm is None: pass norm=fastpe.RMSNorm()")
        return None
    heads, allowed = None, [shape[-1:]]
    if others := [k for k in range(len(problem.tokens)) if k not in problem.counted]:
        heads = others[-1]
        allowed += [(shape[heads], shape[-1]), (shape[heads] * shape[-1],)]
    if weight is not None and not any(weight.shape == each for each in allowed):
        raise ValueError(
            f"norm_weight has shape {weight.shape}, but {options.name('source')} of shape {shape} "
            f"with seq_axis={options.axis} needs {' or '.join(map(str, allowed))}"
        )
    return heads


def per_head(problem: Problem, weight: Array) -> bool:
    """Whether a norm's weight, or its `Layout`, has a row for each of several heads."""
    return weight is not None and math.prod(weight.shape) != problem.shape[-1]


def spread_weight(problem: Problem, weight: Array) -> Array:
    """Returns a norm's weight in a shape that broadcasts against x."""
    if problem.heads is None or not per_head(problem, weight):
        return weight.reshape(problem.shape[-1])
    ones = [1] * (len(problem.tokens) - 1 - problem.heads)
    return weight.reshape(problem.tokens[problem.heads], *ones, problem.shape[-1])


def mean_axes(options: Options, problem: Problem) -> tuple[int, ...]:
    """Returns the axes of x that the norm takes its mean over."""
    across = options.norm is not None and options.norm.across_heads
    return (problem.heads, -1) if across and problem.heads is not None else (-1,)


def shape_rule(options: Options, given: Arrays) -> Problem:
    problem, name = shapes.sequence(options, given), options.name("source")
    rotary = options.encoding
    assert isinstance(rotary, Rotary)
    first, width = _rotated_channels(rotary, name, given.source.shape)
    along = None if given.cos is None else _table_axes(given, rotary, name, problem, width)
    axes = problem.axes._replace(cos=along, sin=along)
    problem = problem._replace(axes=axes, heads=_heads(options, given, problem))
    return problem._replace(encoded=width, copied=problem.encoded - width, first=first)


def heads_apart(options: Options, problem: Problem, weight: Array) -> int:
    """Returns the number of heads if the norm has to tell them apart, and otherwise 1."""
    apart = per_head(problem, weight) or len(mean_axes(options, problem)) > 1
    return problem.tokens[problem.heads] if apart and problem.heads is not None else 1


def gradient_of_norm(options: Options, given: Arrays) -> Problem:
    """The shape rule of `NORM_PULLBACK`."""
    problem = shape_rule(options, given)
    columns = 0 if given.norm_weight is None else problem.shape[-1]
    columns *= heads_apart(options, problem, given.norm_weight)
    partials = Layout(
        (options.partial_rows, columns), "float64" if problem.dtype == "float64" else "float32"
    )
    axes = problem.axes._replace(norm_input=problem.axes.source)
    return problem._replace(axes=axes, extra=(("partials", partials),))


def runs(rotary: Rotary, problem: Problem) -> list[tuple[int, int]]:
    """Returns the (start, stop) of each run of channels whose pairs lie within that run."""
    blocks = rotary._paired_within or [problem.encoded]
    return list(itertools.pairwise(itertools.accumulate(blocks, initial=problem.first)))
