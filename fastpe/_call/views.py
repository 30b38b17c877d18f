"""Brings a request into the one standard arrangement that the shape rules and formulas expect.

A caller may put the channels on any axis, pass a learned table with leading axes of size 1, or
leave a grid's sizes open. So that no rule has to handle those cases, `normalized` moves the
channels last, reduces the table to two axes and gives the grid its sizes. No data is copied. With
`channel_axis=1`, for example:

    last(x, 1)       # x of shape (2, 512, 16) is viewed as (2, 16, 512)
    back(result, 1)  # the result of shape (2, 16, 512) is viewed as (2, 512, 16)

`layouts` does the same to the inputs' `Layout`s, for code that has no arrays.
"""

from __future__ import annotations

from .names import Array
from .request import Arrays, Layout, Options, Problem, Request, Shape
from .values import is_symbolic_length


def channels_last(sizes: Shape, axis: int) -> Shape:
    """Moves the entry at `axis` of a shape, or of strides, to the end."""
    return sizes if axis == -1 else (*sizes[:axis], *sizes[axis + 1 :], sizes[axis])


def channels_at(sizes: Shape, axis: int) -> Shape:
    """Moves the last entry to `axis`, which undoes `channels_last`."""
    return sizes if axis == -1 else (*sizes[:axis], sizes[-1], *sizes[axis:-1])


def layout_last(layout: Layout, axis: int) -> Layout:
    strides = layout.strides and channels_last(layout.strides, axis)
    return layout._replace(shape=channels_last(layout.shape, axis), strides=strides)


def _has_spare_axes(table: Array) -> bool:
    """Whether a learned table, or its `Layout`, has leading axes that all have size 1."""
    return table is not None and len(table.shape) > 2 and all(n == 1 for n in table.shape[:-2])


def layouts(given: Arrays, axis: int) -> Arrays:
    """Returns the inputs' `Layout`s with the source's channels last and a table of two axes."""
    if axis != -1:
        given = given._replace(source=layout_last(given.source, axis))
    if _has_spare_axes(table := given.table):
        given = given._replace(
            table=table._replace(shape=table.shape[-2:], strides=table.strides[-2:])
        )
    return given


def _swapped(array: Array, k: int) -> Array:
    """Swaps axes k and k + 1.

    Tensors use `transpose`, because PyTorch's `swapaxes` cannot take a batch of gradients.
    """
    return (array.transpose if hasattr(array, "movedim") else array.swapaxes)(k, k + 1)


def move_channels_last(array: Array, axis: int) -> Array:
    """Returns a view of the array with `axis` moved to the end."""
    for k in range(axis, array.ndim - 1) if axis != -1 else ():
        array = _swapped(array, k)
    return array


def move_channels_back(array: Array, axis: int) -> Array:
    """Returns a view of the array with its last axis moved to `axis`."""
    for k in range(array.ndim - 1, axis, -1) if axis != -1 else ():
        array = _swapped(array, k - 1)
    return array


def options_for(problem: Problem, options: Options, sized: bool = True) -> Options:
    """Returns the options as they apply once the channels have been moved last.

    If `sized` is set, a grid that leaves its sizes open also takes them from the tokens.
    """
    grid = options.encoding._whole_grid
    if sized and grid is not None and len(grid._sizes) < len(grid.shape):
        sizes = [problem.tokens[k] or 1 for k in problem.counted]
        sizes = [n if is_symbolic_length(n) else int(n) for n in sizes]
        options = options._replace(encoding=grid._sized(sizes))
    if problem.channel_axis == -1 and options.channel_axis == -1:
        return options
    return options._replace(axis=problem.counted[-1], channel_axis=-1, usual_axis=False)


def arrays(problem: Problem, given: Arrays) -> Arrays:
    """Returns the arrays with the source's channels last and a table of two axes.

    They may be a call's inputs or their tangents, so any of them may be None.
    """
    if given.source is not None:
        given = given._replace(source=move_channels_last(given.source, problem.channel_axis))
    if _has_spare_axes(given.table):
        given = given._replace(table=given.table.reshape(given.table.shape[-2:]))
    return given


def normalized(problem: Problem, request: Request, sized: bool = True) -> Request:
    """Returns the request in the standard arrangement, without its `out`.

    Applying `move_channels_back` to the result of the new request gives the result of the original
    one.
    """
    options = options_for(problem, request.options, sized)
    return Request(options, arrays(problem, request.arrays), request.offset)
