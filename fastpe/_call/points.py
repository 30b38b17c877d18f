"""The shape rules of the operations whose tokens are points, with coordinates on a last axis."""

from __future__ import annotations

from .._spec import Nerf
from ..hash_grid import HashGrid
from . import values
from .request import Arrays, Options, Problem, Shape
from .shapes import check_matrix

#: These inputs have a row for each point.
_BY_POINT = ("positions", "source", "variance", "direction")


def _check_shape(given: Arrays, field: str, shape: Shape, why: str) -> None:
    if (layout := getattr(given, field)) is not None and layout.shape != shape:
        raise ValueError(f"{field} has shape {layout.shape}, but needs {shape}, {why}")


def _check_width(options: Options, given: Arrays, width: int) -> None:
    if not (shape := given.positions.shape) or shape[-1] != width:
        raise ValueError(f"{options.name('positions')} has shape {shape}, but needs (..., {width})")


def _problem(given: Arrays, encoded: int, dtype: str, copied: int = 0) -> Problem:
    tokens, inputs = given.positions.shape[:-1], given.positions.shape[-1]
    every = tuple(range(len(tokens)))
    axes = Arrays(**{field: every for field in _BY_POINT if getattr(given, field) is not None})
    return Problem(tokens, (), axes, encoded, copied, (*tokens, copied + encoded), dtype, inputs)


def features(options: Options, given: Arrays) -> Problem:
    """The shape rule of Fourier and NeRF features, whose tokens are points."""
    shape, encoding = given.positions.shape, options.encoding
    if not shape or shape[-1] == 0:
        raise ValueError(f"points has shape {shape}, but needs a last axis of coordinates")
    inputs, copied = shape[-1], 0
    if isinstance(encoding, Nerf):
        encoded = 2 * inputs * len(encoding.levels)
        if encoded > values.MAX_NERF_WIDTH:
            raise ValueError(
                f"points has shape {shape}, whose last axis of coordinates would give {encoded} "
                "columns, but at most 2**20 are supported: is it transposed?"
            )
        copied = inputs if encoding._keeps_input and options.order == 0 else 0
        _check_shape(given, "level_weights", (len(encoding.levels),), "one for each level")
        _check_shape(given, "variance", shape, "as the points have")
    else:
        weights = given.fourier_weights.shape
        check_matrix("weights", weights, "(frequencies, in_dim)")
        if weights[1] != inputs:
            raise ValueError(
                f"weights has shape {weights}, but points of shape {shape} need "
                f"(frequencies, {inputs})"
            )
        if weights[0] > values.MAX_FOURIER_ROWS:
            raise ValueError(f"weights has shape {weights}, but at most 2**24 rows are supported")
        encoded = 2 * weights[0] if options.width is None else options.width
        if not 1 <= encoded <= 2 * weights[0]:
            raise ValueError(
                f"dim is {encoded}, but weights of shape {weights} can fill 1 to "
                f"{2 * weights[0]} columns: a cosine and a sine for each row"
            )
        if given.phase is not None and given.phase.shape not in ((), weights[:1]):
            raise ValueError(
                f"phase has shape {given.phase.shape}, but weights of shape {weights} need "
                f"() or {weights[:1]}"
            )
    return _problem(given, encoded, given.positions.dtype, copied)


def gradient_of_points(options: Options, given: Arrays) -> Problem:
    return features(options, given)._replace(shape=given.positions.shape)


def harmonics(options: Options, given: Arrays) -> Problem:
    _check_width(options, given, 3)
    return _problem(given, options.encoding._features, given.positions.dtype)


def hash_features(options: Options, given: Arrays) -> Problem:
    """The shape rule of a hash grid's features, on which those of its gradients build."""
    grid, shape, params = options.encoding, given.positions.shape, given.params
    assert isinstance(grid, HashGrid)
    _check_width(options, given, grid.in_dim)
    if params is not None and params.shape != (grid.size,):
        raise ValueError(grid._misfit(params.shape))
    _check_shape(given, "level_weights", (grid.levels,), "one for each level")
    _check_shape(given, "direction", shape, "as the points have")
    _check_shape(given, "source", (*shape[:-1], grid.out_dim), "as the features have")
    return _problem(given, grid.out_dim, (params or given.source).dtype)


def gradient_in_grid(options: Options, given: Arrays) -> Problem:
    """The shape rule of the gradient of a hash grid's points."""
    if given.params is None or given.source is None:
        raise TypeError("the gradient of the points needs both params and source")
    points = given.positions
    return hash_features(options, given)._replace(shape=points.shape, dtype=points.dtype)


def gradient_of_params(options: Options, given: Arrays) -> Problem:
    """The result is `partial_rows` tables in at least float32, which add up to the gradient.

    The points are counted, so that a launch knows whether it has the first.
    """
    problem, grid = hash_features(options, given), options.encoding
    assert isinstance(grid, HashGrid)
    dtype = "float64" if problem.dtype == "float64" else "float32"
    shape = (values.integer("partial_rows", options.partial_rows, 1) * grid.size,)
    return problem._replace(counted=problem.axes.positions, shape=shape, dtype=dtype)
