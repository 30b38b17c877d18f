"""The rules for shapes and dtypes, shared by the kernels' plans, the oracle and torch's tracing.

Every backend must accept the same calls, refuse the others with the same message, and agree on
which axes hold the tokens. `check` decides all that from the inputs' `Layout`s alone, and returns a
`Problem`. Adding an encoding to x of shape (4, 8, 512), with positions of shape (8,), gives:

    tokens = (4, 8)        # every axis of x but the channels
    counted = (1,)         # positions count along the token axis of size 8
    axes.positions = (1,)  # the one axis of `positions` lies along that axis
    encoded = 512          # the encoding's width
    shape = (4, 8, 512)    # the result's shape

Sizes may be symbolic or traced, and each comparison of one becomes a guard. So sizes are compared
only where the result depends on it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ..encodings import Grid
from . import values, views
from .inputs import INPUTS, INTEGERS, REALS, Dtypes
from .names import Array
from .request import Arrays, Layout, Options, Problem, Shape

HOST = "the host"


def is_integer(dtype: str) -> bool:
    return dtype.startswith(INTEGERS.prefixes)


def looks_up(problem: Problem, given: Arrays) -> bool:
    """Whether the positions are indices into a learned table, or into cosines and sines."""
    return given.rows is not None and problem.axes.cos is None


def check_places(options: Options, places: Mapping[str, str], like: str) -> None:
    """Refuses an array that is not on the device of the input `like`, unless it can be copied.

    Only a small input on the host can be. `places` maps each array's field, or "out", to the name
    of its device or to `HOST`.
    """
    for field, place in places.items():
        if place != places[like] and (place != HOST or field == "out" or INPUTS[field].bulky):
            raise ValueError(
                f"{options.name(field)} is on {place}, but {options.name(like)} is on "
                f"{places[like]}: move one of them"
            )


def _allowed_dtypes(options: Options, given: Arrays, field: str) -> Dtypes:
    """Returns the dtypes that an input may have in this call.

    They are the ones that it is declared with, except that positions must be integers to index a
    table, and floats to serve as points.
    """
    if field == "positions" and given.rows is not None:
        rows = "cos and sin" if given.table is None else "a learned table"
        return INTEGERS._replace(words=f"integers to look up {rows}")
    if field == "positions" and options.encoding._of_points:
        return REALS  # The features take the points' dtype.
    return INPUTS[field].dtypes


def _check_inputs(options: Options, given: Arrays) -> None:
    for field, layout in given.given():
        name, (prefixes, needed) = options.name(field), _allowed_dtypes(options, given, field)
        if not layout.dtype.startswith(prefixes):
            if name == "x" and is_integer(layout.dtype):
                needed += "; to look up token ids and add positions, use fastpe.embed"
            raise TypeError(f"{name} has dtype {layout.dtype}, but must be {needed}")
        if INPUTS[field].shape == "scalar" and layout.shape:
            raise TypeError(
                f"{name} must be a Python number or a 0-d array, not an array of shape "
                f"{layout.shape}"
            )


def check_matrix(name: str, shape: Shape, meaning: str) -> None:
    if len(shape) != 2:
        raise ValueError(f"{name} has shape {shape}, but must be a matrix: {meaning}")


def _check_encoding(options: Options, table: Layout | None, width: int) -> None:
    if table is not None:
        check_matrix("encoding", table.shape, "one row for each position")
        if table.shape[1] != width or table.shape[0] == 0:
            raise ValueError(
                f"encoding has shape {table.shape}, but a table for width {width} needs "
                f"(positions, {width}), with at least one position"
            )
    options.encoding._check_width(width)


class _Whose:
    """Formats as "x of shape (4, 8)" in an error message.

    The text is made only on demand, because printing a symbolic size would fix its value.
    """

    def __init__(self, name: str, shape: Shape) -> None:
        self.name, self.shape = name, shape

    def __format__(self, _: str) -> str:
        return f"{self.name} of shape {self.shape}"


def _ends_with_grid(tokens: Shape, grid: Grid) -> bool:
    """Whether the last token axes have the grid's shape, so that the grid is not flattened."""
    first = len(tokens) - len(grid.shape)
    if first < 0 or grid.prefix:
        return False
    return all(n is None or n == size for n, size in zip(grid.shape, tokens[first:], strict=True))


def _counted_axes(options: Options, tokens: Shape, rank: int, whose: _Whose) -> tuple[int, ...]:
    """Returns the token axes that positions count along: `seq_axis`, or the axes of a grid."""
    # When the positions define the tokens, the caller has no `seq_axis` to choose, and the axis
    # counts among the token axes alone.
    if options.operation.tokens_from == "positions":
        rank = len(tokens)
    if not tokens:
        counted: tuple[int, ...] = ()
    elif not -rank <= options.axis < rank or options.axis % rank >= len(tokens):
        channels = ", other than the last, which holds the channels" * (rank > len(tokens))
        raise ValueError(f"seq_axis is {options.axis}, but must be an axis of {whose}{channels}")
    else:
        counted = (options.axis % rank,)
    if (grid := options.encoding._whole_grid) is None:
        return counted
    if counted == (len(tokens) - 1,) and _ends_with_grid(tokens, grid):
        return tuple(range(len(tokens) - len(grid.shape), len(tokens)))
    if len(grid._sizes) < len(grid.shape):
        raise ValueError(
            f"a Grid of shape {grid.shape} reads its sizes from {whose}, whose last token axes "
            "must then be the grid's own: a flattened grid needs all its sizes"
        )
    length = grid.prefix + math.prod(grid._sizes)
    if counted and tokens[counted[0]] == length:
        return counted
    own_axes = f", or its last token axes to be {grid.shape}" * (not grid.prefix)
    raise ValueError(
        f"a Grid of shape {grid.shape} with prefix {grid.prefix} needs {whose} to have "
        f"{length} tokens along seq_axis{own_axes}"
    )


def _align(
    name: str, shape: Shape, tail: Shape, tokens: Shape, counted: Sequence[int], whose: _Whose
) -> tuple[int, ...]:
    """Returns the token axis that each leading axis of `positions` or `mask` lies along.

    The input has either the counted axes alone or all the token axes, followed by `tail`, which is
    the shape of one token's coordinates. Its rank decides which: nothing is guessed from sizes.
    """
    candidates = [tuple(counted), tuple(range(len(tokens)))]
    # A grid with a single row is the same as that grid flattened, so an input may also leave out
    # the grid's leading axes.
    if counted and all(tokens[k] == 1 for k in counted[:-1]):
        candidates[1:1] = [
            (counted[-1],),
            *[(0, counted[-1])] * (len(tokens) == 3 and counted[-1] != 0),
        ]
    lead = shape[: len(shape) - len(tail)]
    for axes in candidates:
        if len(axes) + len(tail) == len(shape) and shape[len(lead) :] == tail:
            sizes = zip(lead, axes, strict=True)
            if all((k not in counted and n == 1) or n == tokens[k] for n, k in sizes):
                return axes
    choices = dict.fromkeys(
        str(tuple(tokens[k] if full or k in counted else 1 for k in axes) + tail)
        for axes in candidates
        for full in (False, True)
    )
    needs = " or ".join(", ".join(choices).rsplit(", (", 1)).replace(" or ", " or (")
    raise ValueError(f"{name} has shape {shape}, but {whose} needs {needs}")


def _align_offsets(shape: Shape, tokens: Shape, seq: int, whose: _Whose) -> tuple[int, ...]:
    batch = 1 if seq == 0 else 0
    if shape == () or (len(shape) == 1 and shape[0] == 1):
        return ()
    if len(tokens) > 1 and shape == (tokens[batch],):
        return (batch,)
    rows = f" or ({tokens[batch]},), one per batch row" if len(tokens) > 1 else ""
    raise ValueError(f"offset has shape {shape}, but {whose} needs (){rows}; or pass positions")


def sequence(options: Options, given: Arrays) -> Problem:
    """The shape rule of the operations whose tokens have positions, in a sequence or a grid."""
    tokens_from = options.operation.tokens_from
    shape, grid = getattr(given, tokens_from).shape, options.encoding._grid
    whose = _Whose(options.name(tokens_from), shape)
    coordinates = options.encoding._coordinates
    tail = () if coordinates is None else (coordinates,)
    if options.channel_axis != -1:
        whose.name += ", with its channels moved last,"
    if tokens_from == "source" and len(shape) < 2:
        raise ValueError(
            f"{whose.name} has shape {shape}, but needs at least two axes: positions, channels"
        )
    if tokens_from == "ids" and not shape:
        raise ValueError("ids has shape (), but needs a sequence axis: pass [id] for one token")
    if tokens_from == "positions" and grid and shape[-1:] != tail:
        raise ValueError(f"positions has shape {shape}, but a Grid needs (..., {len(grid.shape)})")
    tokens = (
        shape[:-1] if tokens_from == "source" or (tokens_from == "positions" and grid) else shape
    )
    counted = _counted_axes(options, tokens, len(shape), whose)

    axes: dict[str, tuple[int, ...]] = {tokens_from: tuple(range(len(tokens)))}
    for field, layout in given.given():
        if field != tokens_from and INPUTS[field].shape == "tokens":
            extra = tail if field == "positions" else ()
            axes[field] = _align(options.name(field), layout.shape, extra, tokens, counted, whose)
    if given.offsets is not None:
        if grid:
            raise ValueError("offset is an array, but a Grid takes none: pass positions instead")
        axes["offsets"] = _align_offsets(given.offsets.shape, tokens, counted[0], whose)

    if tokens_from == "ids":
        check_matrix("weight", given.source.shape, "one row for each id")
        if given.source.shape[0] == 0:
            raise ValueError(f"weight has shape {given.source.shape}, but needs at least one row")
    channels = 0 if given.source is None else given.source.shape[-1]
    encoded, copied = channels, 0
    if options.width is not None:
        encoded, copied = values.integer("dim", options.width, 1), channels
    _check_encoding(options, given.table, encoded)
    dtype = options.dtype or given.source.dtype
    result = (*tokens, encoded + copied)
    return Problem(tokens, counted, Arrays(**axes), encoded, copied, result, dtype, *tail)


def rows(options: Options, given: Arrays) -> Problem:
    """The shape rule of an operation on the source's rows that has no use for their positions."""
    return sequence(options._replace(axis=-2), given)


def _channel_axis(options: Options, shape: Shape) -> int:
    """Checks `channel_axis`, and returns it counted from 0, or -1 if it is the last axis."""
    rank = len(shape)
    if not -rank <= options.channel_axis < rank:
        raise ValueError(f"channel_axis is {options.channel_axis}, but x has shape {shape}")
    return -1 if options.channel_axis % rank == rank - 1 else int(options.channel_axis % rank)


def _seq_axis(options: Options, shape: Shape, channels: int) -> int:
    """Checks `seq_axis`, and returns the axis that it becomes once x has its channels last."""
    rank, grid = len(shape), options.encoding._whole_grid
    if not -rank <= options.axis < rank or (
        options.axis % rank == channels and not options.usual_axis
    ):
        raise ValueError(
            f"seq_axis is {options.axis}, but must be an axis of x of shape {shape} other than "
            f"channel_axis, {options.channel_axis}"
        )
    axis, tokens = options.axis % rank, views.channels_last(shape, channels)[:-1]
    if axis == channels or (
        options.usual_axis and grid is not None and _ends_with_grid(tokens, grid)
    ):
        return rank - 2
    return axis - (axis > channels)


def _check_numbers(options: Options, dtype: str) -> None:
    values.check_fits("scale", options.scale, dtype)
    values.check_fits("amplitude", options.full_amplitude, dtype)
    if options.norm is not None:
        values.check_fits("eps", options.norm.eps, dtype, values.LEAST_FLOAT32)
        values.check_fits("weight_offset", options.norm.weight_offset, dtype)


def check(options: Options, given: Arrays) -> Problem:
    """Checks a call's shapes and dtypes, and returns its `Problem`.

    `given` holds the `Layout` of each input in place of the array.
    """
    for field in (options.operation.tokens_from, options.like_field(given)):
        if getattr(given, field) is None:
            raise TypeError(f"{options.name(field)} is None, but must be an array")
    _check_inputs(options, given)
    axis = -1 if options.channel_axis == -1 else _channel_axis(options, given.source.shape)
    if axis != -1:
        options = options._replace(axis=_seq_axis(options, given.source.shape, axis))
    problem = options.operation.shape_rule(options, views.layouts(given, axis))
    _check_numbers(options, problem.dtype)
    if axis == -1:
        return problem
    return problem._replace(shape=views.channels_at(problem.shape, axis), channel_axis=axis)


def check_offset(options: Options, problem: Problem, offset: int) -> None:
    if problem.axes.cos is not None and offset:
        raise ValueError(f"offset is {offset}, but cos and sin have a row for each token already")
    if options.encoding._grid is not None and offset:
        raise ValueError(f"offset is {offset}, but a Grid takes none: pass positions instead")
    values.within_reach("offset", offset)


def check_out(problem: Problem | Layout, out: Layout) -> None:
    if out.shape != problem.shape or out.dtype != problem.dtype:
        raise ValueError(
            f"out has shape {out.shape} and dtype {out.dtype}, but the result has shape "
            f"{problem.shape} and dtype {problem.dtype}"
        )


def spread(problem: Problem, field: str, array: Array) -> Array:
    """Views a per-token input with an axis for each token axis, of size 1 where it is shared."""
    axes = getattr(problem.axes, field)
    if field == "offsets" and not axes:
        array = array.reshape(())
    if axes == tuple(range(len(problem.tokens))):
        return array
    index = [slice(None) if k in axes else None for k in range(len(problem.tokens))]
    return array[(*index, ...)]
