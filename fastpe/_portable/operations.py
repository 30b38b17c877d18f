"""The portable backend's operations, which add the encoding, write it, or rotate by it."""

from __future__ import annotations

import numpy as np

from fastpe_kernels import plan

from .._call import shapes, views
from .._call.names import FLOATS, Array
from .._call.request import Arrays, Layout, Problem, Request
from ..encodings import Rotary
from . import channels, dropout, encoding, fields, hashing, norm, phases
from .encoding import Tokens, scaled
from .space import Space, cast, name_of


def layouts(arrays: Arrays) -> Arrays:
    return Arrays(*(a if a is None else Layout(tuple(a.shape), name_of(a)) for a in arrays))


def problem_of(request: Request) -> Problem:
    """Apply the shape rules to a request, whose arrays need only a shape and a dtype."""
    return shapes.check(request.options, layouts(request.arrays))


def check(request: Request) -> Problem:
    problem = problem_of(request)
    shapes.check_offset(request.options, problem, request.offset)
    return problem


def _embedded(tokens: Tokens) -> Array:
    """Return each id's row of the embedding matrix. The row `padding_idx` gets no gradient."""
    space, weight, ids = tokens.space, tokens.request.arrays.source, tokens.request.arrays.ids
    if space.plain_angles:
        return cast(encoding.gathered(space, weight, cast(ids, "int64")), tokens.compute)
    where = phases.of_integers(ids[..., None]).map(space.put)
    x, frozen = (
        encoding.rows(space, weight, where, tokens.compute),
        tokens.request.options.padding_idx,
    )
    return (
        x
        if frozen is None
        else space.xp.where(space.put(ids == frozen)[..., None], space.detach(x), x)
    )


def _add(tokens: Tokens) -> Array:
    space, problem, (options, arrays, *_) = tokens
    x = space.real(arrays.source, tokens.compute) if arrays.ids is None else _embedded(tokens)
    x = scaled(space, x, options.scale if arrays.factor is None else arrays.factor)
    if arrays.table is not None or options.encoding._computed:
        x = x + encoding.of(tokens)
    if options.drop_below:
        kept = dropout.draws(space, arrays.seed, problem.shape) >= options.drop_below
        kept = views.move_channels_last(kept, problem.channel_axis)
        x = space.xp.where(kept, scaled(space, x, options.gain), 0.0)
    return cast(x, problem.dtype)


#: The columns of an encoding, by the name of its own kernel if it has one.
_COLUMNS = {None: fields.faded, "hashing": hashing.features, "harmonics": fields.harmonics}


def _write(tokens: Tokens) -> Array:
    space, problem, request = tokens
    spec = request.options.encoding
    found = cast(_COLUMNS[spec._point_kernel](tokens), problem.dtype)
    found = space.xp.broadcast_to(found, (*problem.tokens, problem.encoded))
    copied = [space.put(request.like())] if problem.copied else []
    return channels.join_columns(
        space.xp, [found, *copied] if spec._input_last else [*copied, found]
    )


def _rotate(tokens: Tokens) -> Array:
    space, problem, (options, arrays, *_) = tokens
    rotary, x, half = options.encoding, space.put(arrays.source), problem.encoded // 2
    assert isinstance(rotary, Rotary)
    wide = cast(x, tokens.compute)
    if options.norm is not None:
        weight = arrays.norm_weight
        weight = None if weight is None else space.real(weight, tokens.compute)
        wide = norm.weighted(options, problem, wide * norm.inverse(options, problem, wide), weight)
        x = cast(wide, problem.dtype)
    if arrays.cos is None:
        both = encoding.of(tokens)
        cosine, sine = both[..., :half], both[..., half:]
    else:
        factors = rotary.amplitude, -rotary.amplitude if options.backwards else rotary.amplitude
        found = (encoding.looked_up(tokens, each) for each in (arrays.cos, arrays.sin))
        cosine, sine = (scaled(space, *each) for each in zip(found, factors, strict=True))
    a, b = channels.split(space.xp, wide, rotary, problem)
    cosines, sines = (channels.split_table(space.xp, t, rotary, problem) for t in (cosine, sine))
    sines = sines[::-1] if options.backwards else sines
    rotated = a * cosines[0] - b * sines[0], b * cosines[1] + a * sines[1]
    first, second = (cast(each, problem.dtype) for each in rotated)
    return channels.join(space.xp, first, second, x, rotary, problem)


def _empty(space: Space, problem: Problem, arrays: Arrays) -> Array:
    """Return a result with no elements.

    It is made to depend on each floating-point input, so that their gradients are zeros.
    """
    total = cast(space.count(1), problem.dtype)
    for each in arrays:
        if each is not None and name_of(each) in FLOATS:
            total = total + space.real(each[None][:0].sum(), problem.dtype)
    return space.xp.broadcast_to(total, problem.shape)


_COMBINES = {plan.ADD: _add, plan.WRITE: _write, plan.ROTATE: _rotate}


@np.errstate(invalid="ignore", over="ignore")
def evaluate(space: Space, problem: Problem, request: Request) -> Array:
    """Return the result of a request, with any strides.

    The request must have been checked, and a scaling that follows the length must have been fixed.
    """
    request = views.normalized(problem, request, sized=encoding.rates_need_sizes(space, request))
    if 0 in (problem.encoded, *problem.tokens):
        return _empty(space, problem, request.arrays)
    result = _COMBINES[request.options.operation.combine](Tokens(space, problem, request))
    return views.move_channels_back(result, problem.channel_axis)
