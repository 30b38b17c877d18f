"""A request as every rule takes it: channels last, a table of two axes, a grid with its sizes."""

from __future__ import annotations

from ..encodings import Grid
from .names import Array
from .request import Arrays, Layout, Options, Problem, Request, Shape
from .values import is_symbolic_length


def channels_last(sizes: Shape, axis: int) -> Shape:
    return sizes if axis == -1 else (*sizes[:axis], *sizes[axis + 1 :], sizes[axis])


def channels_at(sizes: Shape, axis: int) -> Shape:
    return sizes if axis == -1 else (*sizes[:axis], sizes[-1], *sizes[axis:-1])


def layout_last(layout: Layout, axis: int) -> Layout:
    strides = layout.strides and channels_last(layout.strides, axis)
    return layout._replace(shape=channels_last(layout.shape, axis), strides=strides)


def _has_spare_axes(table: Array) -> bool:
    return table is not None and len(table.shape) > 2 and all(n == 1 for n in table.shape[:-2])


def layouts(given: Arrays, axis: int) -> Arrays:
    if axis != -1:
        given = given._replace(source=layout_last(given.source, axis))
    if _has_spare_axes(table := given.table):
        given = given._replace(
            table=table._replace(shape=table.shape[-2:], strides=table.strides[-2:])
        )
    return given


def _swapped(array: Array, k: int) -> Array:
    """PyTorch's `swapaxes` cannot take a batch of gradients."""
    return (array.transpose if hasattr(array, "movedim") else array.swapaxes)(k, k + 1)


def last(array: Array, axis: int) -> Array:
    for k in range(axis, array.ndim - 1) if axis != -1 else ():
        array = _swapped(array, k)
    return array


def back(array: Array, axis: int) -> Array:
    for k in range(array.ndim - 1, axis, -1) if axis != -1 else ():
        array = _swapped(array, k - 1)
    return array


def options_for(problem: Problem, options: Options, sized: bool = True) -> Options:
    """`sized` gives a grid the sizes that it leaves open."""
    encoding = options.encoding
    if sized and isinstance(encoding, Grid) and len(encoding._sizes) < len(encoding.shape):
        sizes = [problem.tokens[k] or 1 for k in problem.counted]
        sizes = [n if is_symbolic_length(n) else int(n) for n in sizes]
        options = options._replace(encoding=encoding._sized(sizes))
    if problem.channel_axis == -1 and options.channel_axis == -1:
        return options
    return options._replace(axis=problem.counted[-1], channel_axis=-1, usual_axis=False)


def arrays(problem: Problem, given: Arrays) -> Arrays:
    """For inputs or their tangents, any of which may be None."""
    if given.source is not None:
        given = given._replace(source=last(given.source, problem.channel_axis))
    if _has_spare_axes(given.table):
        given = given._replace(table=given.table.reshape(given.table.shape[-2:]))
    return given


def plain(problem: Problem, request: Request, sized: bool = True) -> Request:
    """Its result is the request's own once `back` has been applied."""
    options = options_for(problem, request.options, sized)
    return Request(options, arrays(problem, request.arrays), request.offset)
